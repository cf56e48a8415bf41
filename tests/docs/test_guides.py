"""Every code block of the guides runs without a warning, and does what its page says."""

import re

import pytest

from support.reader import GUIDES, follow

# What a page promises: the least value of the last figure that it prints in each pattern.
PROMISES = {
    "goals": {r"success rate: (\S+)": 0.9},
    "images": {r"mean return (\S+)": 0.9},
    "environments": {r"mean return: (\S+)": 1.35},
    "offline": {r"mean return (\S+) ±": 400},
    "many-agents": {r"wins \d+ \((\d+)%\)": 80, r"chance of the prize: (\S+)": 0.9},
    "live": {r"95% interval (\S+) to": 1},
    "baseline": {r"at least: (\S+)": 1},
    "not-learning": {r"steps  return (\S+)": -300},
}


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide(page, tmp_path):
    printed = follow(page, tmp_path)
    for pattern, least in PROMISES.get(page.stem, {}).items():
        assert float(re.findall(pattern, printed)[-1]) >= least
