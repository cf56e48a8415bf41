"""mypy checks a plugin against hookrl's own types."""

import subprocess
import sys

import pytest

from hookrl.core.hooks.checks import read_specs
from hookrl.registry.hook_specs import EngineHooks
from support import ROOT


@pytest.mark.slow
def test_mypy_passes_an_example_and_reports_a_misspelt_method_in_it(tmp_path):
    (package := tmp_path / "hookrl").mkdir()
    for part in [*(ROOT / "api").iterdir(), ROOT / "core", ROOT / "plugins", ROOT / "registry"]:
        (package / part.name).symlink_to(part)
    source = (ROOT / "examples/custom_loss.py").read_text()
    (tmp_path / "right.py").write_text(source)
    (tmp_path / "wrong.py").write_text(source.replace("train_batch.mean(", "train_batch.maen("))
    command = [sys.executable, "-m", "mypy", "--ignore-missing-imports", "right.py", "wrong.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    (error,) = [line for line in output.splitlines() if ": error:" in line]
    assert error.startswith("wrong.py") and '"SampleBatch" has no attribute "maen"' in error


def test_each_argument_of_each_spec_has_a_type():
    for name, spec in read_specs(EngineHooks).items():
        annotations = getattr(EngineHooks, name).__annotations__
        assert set(annotations) == {*spec.arguments, "return"}
        # An observation has the structure of its space, whatever that is.
        observations = {"obs", "return"} if name == "transform_observation" else {"obs_batch"}
        assert {key for key, value in annotations.items() if value == "Any"} <= observations
