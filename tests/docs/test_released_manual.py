"""A program that follows the manual of a release keeps working."""

import pytest

from support import ROOT
from support.code_blocks import blocks_of
from support.reader import PAGES, follow

RELEASED = ROOT / "tests/released_manual"
# The other tests run these.
CURRENT = [blocks_of(page) for page in PAGES]
CHANGED = [page for page in sorted(RELEASED.glob("*/**/*.md")) if blocks_of(page) not in CURRENT]


@pytest.mark.slow
@pytest.mark.parametrize("page", CHANGED, ids=lambda page: str(page.relative_to(RELEASED)))
def test_the_code_of_a_released_page_runs(page, tmp_path):
    follow(page, tmp_path)
