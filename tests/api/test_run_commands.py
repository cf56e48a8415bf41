import json
import xml.etree.ElementTree as ElementTree

import imageio.v2 as imageio
import numpy as np
import pytest

from hookrl._cli.main import main
from hookrl._plots.runs import curves, group_runs
from support import close, without_updates

pytestmark = without_updates


def command(capsys, *arguments):
    assert main([*map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    (root / "c.yaml").write_text("execution: eager\nlr: 1e-2\nmodel: {fcnet_hiddens: [4]}")
    common = ["train", "dqn", "CartPole-v1", "--steps", "12", "--config", str(root / "c.yaml")]
    common += ["--env-kwargs", "max_episode_steps=5", "--eval-every", "12", "--eval-episodes", "1"]
    assert main([*common, "--seeds", "3-4", "--out", str(root / "two")]) == 0
    assert main([*common, "--set", "lr=0.5", "--out", str(root / "$a<b>$")]) == 0
    return root


@pytest.mark.slow
def test_seeds_config_file_and_env_kwargs(runs, capsys):
    configs = [
        json.loads((runs / n / "run.json").read_text())["config"] for n in ("two/seed-4", "$a<b>$")
    ]
    assert (configs[0]["seed"], configs[0]["lr"], configs[1]["lr"]) == (4, 1e-2, 0.5)
    assert (
        json.loads(command(capsys, "eval", runs / "two/seed-3", "--best", "--json"))["mean_return"]
        == 5
    )
    changed = command(
        capsys, "eval", runs / "two/seed-3", "--env-kwargs", '{"max_episode_steps": 2}'
    )
    assert "mean return 2.0" in changed
    assert main(["eval", str(runs / "two")]) == 2
    assert "holds the runs seed-3, seed-4" in capsys.readouterr().err


@pytest.mark.slow
def test_plot(runs, capsys):
    folders = [runs / "two", runs / "$a<b>$"]
    seeds, single = group_runs(folders)["CartPole-v1(max_episode_steps=5)"].values()
    assert (len(seeds), len(single)) == (2, 1)
    steps, values = curves(seeds, "episodes")
    close([steps, *values], [range(1, 13), *[np.arange(1, 13) // 5] * 2])
    for name in ("curves.png", "curves.svg"):
        command(capsys, "plot", *folders, "--out", runs / name)
    assert imageio.imread(runs / "curves.png").std() > 10
    assert ElementTree.parse(runs / "curves.svg").getroot().tag.endswith("svg")
    assert "mean and range of 2 runs" in (runs / "curves.svg").read_text()
    assert main(["plot", str(runs / "two"), "--metric", "los", "--out", str(runs / "x.png")]) == 2
    assert "Did you mean loss" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_video(name, runs, capsys):
    command(capsys, "eval", runs / "two/seed-3", "--episodes", "2", "--video", runs / name)
    frames = imageio.mimread(runs / name)
    assert frames[0].shape[:2] == (400, 600) and (frames[0] != frames[-1]).any()
    if name.endswith("mp4"):  # A GIF merges frames that are alike.
        assert len(frames) == 2 * (5 + 1)


@pytest.mark.slow
def test_export(runs, capsys):
    output = command(
        capsys, "export", runs / "two/seed-3", "--format", "onnx", "--out", runs / "p.onnx"
    )
    assert "obs  float32  [batch, 4]" in output and (runs / "p.onnx").stat().st_size


def test_a_module_registers_the_environment_only_when_the_user_names_it(
    tmp_path, monkeypatch, capsys
):
    source = "import gymnasium\ngymnasium.register('Own-v0', 'support.envs:Recall')"
    (tmp_path / "own_envs.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    out = tmp_path / "run"
    command(
        capsys,
        "train",
        "dqn",
        "own_envs:Own-v0",
        "--steps",
        2,
        "--set",
        "execution=eager",
        "--out",
        out,
    )
    assert main(["resume", str(out), "--steps", "3"]) == 2
    assert "--env" in capsys.readouterr().err
    output = command(capsys, "resume", out, "--steps", 3, "--env", "own_envs:Own-v0", "--json")
    assert json.loads(output)["timestep"] == 3
