"""The README and the pages beside the guides, and the links between them all."""

import re

import pytest

from support import ROOT
from support.code_blocks import blocks_of
from support.reader import GUIDES, PAGES, follow

WITH_CODE = [page for page in PAGES if page not in GUIDES and blocks_of(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_the_code_of_a_page_runs_without_a_warning(page, tmp_path):
    follow(page, tmp_path)


def test_every_block_is_of_a_kind_that_is_run():
    for page in PAGES:
        blocks = blocks_of(page)
        assert page.read_text("utf-8").count("```") == 2 * len(blocks), page
        assert all(each.file or each.language in ("sh", "python") for each in blocks), page


def test_the_files_that_the_readme_and_the_source_point_at_exist():
    """`make docs` checks the links inside the manual."""
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]:
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8")):
            assert (ROOT / link).exists(), (page, link)
    for page in PAGES:
        named = r"`((?:examples|benchmarks|tests|plugins|core)/[\w/.]+)`"
        for path in re.findall(named, page.read_text("utf-8")):
            assert (ROOT / path).exists(), (page, path)
