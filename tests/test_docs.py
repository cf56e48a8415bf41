"""The code of the how-to pages. `.ci/run` runs that of the README and the tutorial."""

import pytest

from support import ROOT
from support.code_blocks import run_page


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["customise", "debugging", "environments", "many-agents", "rllib", "steering", "tuning"]
)
def test_the_code_of_a_page_runs_and_learns(page):
    assert run_page(ROOT / "docs" / f"{page}.md")["policy"].num_grad_updates > 0
