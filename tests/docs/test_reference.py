"""The reference is committed, and must say what the source says."""

import runpy

import pytest

from support import ROOT
from support.surface import public_objects


@pytest.fixture(scope="module")
def pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "docs")
        return runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()


def test_it_is_not_stale(pages):
    assert set((ROOT / "docs/reference").iterdir()) == set(pages)
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "Run: make reference"


def test_it_names_everything_that_is_public(pages):
    text = "".join(text for path, text in pages.items() if path.name.startswith("python-"))
    names = {path.rpartition(".")[2] for path, _ in public_objects()}
    assert not [name for name in names if name not in text]
    assert (
        "hookrl.train(\n    policy: Policy | Team,\n    env: Any,\n    steps: int,\n    *," in text
    )
    assert "- `report_every`: steps between reports" in text
