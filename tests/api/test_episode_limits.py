"""The flags that say where an evaluation's episodes are cut."""

import json

import pytest

from hookrl._cli.main import main
from support import without_updates


@pytest.mark.slow
@without_updates
@pytest.mark.filterwarnings("ignore:.*and was cut")
def test_a_runs_limit_holds_for_eval_unless_another_is_given(tmp_path, capsys):
    def report(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    flags = ["--steps", 2, "--set", "execution=eager", "--eval-episodes", 1, "--out", tmp_path]
    trained = report("train", "simple_q", "CartPole-v1", *flags, "--eval-max-episode-steps", 3)
    assert trained["eval_return_mean"] == 3
    assert report("eval", tmp_path, "--episodes", 1)["returns"] == [3]
    assert report("eval", tmp_path, "--episodes", 1, "--max-episode-steps", 4)["returns"] == [4]
