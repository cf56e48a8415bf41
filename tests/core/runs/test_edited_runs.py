"""A run goes on, loses nothing and says what it ignores, whatever has happened to its folder."""

import csv
import errno
import fcntl
import functools
import json
import os
import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl._plots import runs as plotted
from hookrl.core.base.archive import read_manifest
from hookrl.core.base.env_ids.ids import EnvId
from hookrl.core.base.metrics_file import read_metrics
from support import AT_ONCE, EAGER, make, plugin, told
from support.envs import Bandit

QUICK = {**AT_ONCE, **EAGER}
SETTINGS = {"report_every": 2, "eval_every": 0}


def cartpole(config=(), hooks=()):
    return make({**QUICK, **dict(config)}, hooks, env=gym.make("CartPole-v1"))


def timesteps(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return [int(row["timestep"]) for row in csv.DictReader(file)]


def curves_of(folder, metric):
    return plotted.curves([plotted.Run(str(folder), read_metrics(folder))], metric)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    hookrl.train(cartpole(), "CartPole-v1", 6, out=folder, **SETTINGS)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_steps_at_a_rate_of_zero_are_told_beforehand(tmp_path):
    policy = cartpole({"lr_schedule": [[0, 1e-3], [4, 0]]})
    hookrl.train(policy, "CartPole-v1", 4, out=tmp_path, **SETTINGS)
    with pytest.raises(RuntimeWarning, match="0 from step 4 on, so 6 of the steps up to 10"):
        hookrl.resume(tmp_path, 10)  # The tests turn warnings into errors.
    assert timesteps(tmp_path) == [2, 4]


def paying(reward):
    return lambda: Paying(reward)


class Paying(Bandit):
    def __init__(self, reward):
        super().__init__(gym.spaces.Discrete(2), lambda action: reward)

    def step(self, action):
        return self.observation_space.low, *super().step(action)[1:]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, super().reset(seed=seed)[1]


def best(folder, name="best"):
    return read_manifest(folder / name)["eval_return_mean"]


def test_best_never_mixes_two_environments(tmp_path):
    settings = {"out": tmp_path, "eval_every": 2, "eval_episodes": 1}
    hookrl.train(make(QUICK, env=Paying(1)), paying(9), 2, eval_env=paying(5), **settings)
    with told(r"was evaluated in .*reward=5.*without evaluations"):
        hookrl.resume(tmp_path, 4, env=paying(9))
    assert best(tmp_path) == 5
    hookrl.resume(tmp_path, 6, env=paying(9), eval_env=paying(5))
    assert hookrl.load(tmp_path, best=True).global_timestep == 6
    with told(r"now evaluated in .*reward=1.*kept as .*best-1"):
        hookrl.resume(tmp_path, 8, env=paying(9), eval_env=paying(1))
    assert (best(tmp_path), best(tmp_path, "best-1")) == (1, 5)


def test_resuming_in_another_environment_is_told_and_keeps_the_old_best(tmp_path):
    hookrl.train(make(QUICK, env=Paying(1)), paying(9), 2, out=tmp_path, eval_episodes=1)
    with told(r"trained in .*reward=9.* goes on in .*reward=2", "kept as"):
        hookrl.resume(tmp_path, 4, env=paying(2))
    assert (best(tmp_path), best(tmp_path, "best-1")) == (2, 9)


def test_an_evaluation_environment_with_an_id_comes_back(tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Paying-v0", paying(5))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    hookrl.train(make(QUICK, env=Paying(1)), paying(9), 2, out=tmp_path, eval_env=spec.id)
    assert hookrl.resume(tmp_path, 4, env=paying(9)).metrics[-1]["eval_return_mean"] == 5


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "a hook fails"])
def test_no_row_is_lost_between_a_checkpoint_and_its_report(tmp_path, killed):
    def on_train_result(result):
        if result["timestep"] == 4 and not (tmp_path / "copy").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "copy")  # What a kill would leave.
            raise ZeroDivisionError

    hooks = [plugin(on_train_result=on_train_result)]
    with pytest.raises(ZeroDivisionError):
        settings = {"out": tmp_path / "run", "checkpoint_seconds": 0, **SETTINGS}
        hookrl.train(cartpole(hooks=hooks), "CartPole-v1", 6, **settings)
    folder = tmp_path / ("copy" if killed else "run")
    hookrl.resume(folder, hooks=hooks)
    assert timesteps(folder) == [2, 4, 6]


def resave(folder, change, encoding="utf-8"):
    lines = (folder / "metrics.csv").read_text().splitlines()
    (folder / "metrics.csv").write_bytes(change(lines).encode(encoding))


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: "\n".join(lines),
        lambda lines: "\r\n".join([lines[0], *lines[:0:-1], ",,,", ""]),
        lambda lines: "\n".join(
            [lines[0], *(line.replace(",", ".0,", 1) for line in lines[1:]), ""]
        ),
    ],
    ids=["no last newline", "sorted", "floats"],
)
def test_metrics_that_a_spreadsheet_saved_give_the_same_plot_and_resume(run, finished, change):
    resave(run, change)
    for ours, theirs in zip(*(curves_of(x, "loss") for x in (run, finished)), strict=True):
        assert ours.tolist() == theirs.tolist()
    hookrl.resume(run, 8)
    assert timesteps(run) == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("change", "encoding", "cause"),
    [
        (lambda lines: "\n".join(lines).replace(",", ";"), "utf-8", "separated by semicolons"),
        (lambda lines: "\n".join(lines), "utf-16", "UTF-16"),
        (lambda lines: "\n".join(["My run", *lines]), "utf-8", "begins 'My run'"),
        (lambda lines: "\n".join([*lines, "mean,1\n"]), "utf-8", "'mean' as its timestep"),
    ],
)
def test_metrics_that_cannot_be_read_are_named_and_kept_and_block_nothing(
    run, change, encoding, cause
):
    resave(run, change, encoding)
    saved = (run / "metrics.csv").read_bytes()
    with pytest.raises(HookRLError, match=cause):
        curves_of(run, "loss")
    with told(f"{cause}.*It is kept as metrics-"):
        assert hookrl.resume(run, 8).steps == 2
    assert [path.read_bytes() for path in run.glob("metrics-*.csv")] == [saved]


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["config", "lr"], 0.5, "config.lr is 0.5, and the run has 0.001"),
        (["lr"], 0.5, "lr is no setting of a run"),
        (["hooks"], 3, "hooks is 3"),
        (["report_every"], "often", "report_every must be a whole number, got 'often'"),
        (["checkpoint_seconds"], [], "checkpoint_seconds must be a number"),
    ],
)
def test_an_edit_to_run_json_is_told(run, keys, value, message):
    content = json.loads((run / "run.json").read_text())
    functools.reduce(dict.get, keys[:-1], content)[keys[-1]] = value
    (run / "run.json").write_text(json.dumps(content))
    with told(message):
        assert hookrl.resume(run, 8).policy.config.lr == 1e-3


def test_names_stay_text(tmp_path):
    names, folder = ["a\rb", "-logp", "'=x", "=x"], tmp_path / "my run"
    hooks = [plugin(stats_fn=lambda: {name: float(i) for i, name in enumerate(names)})]
    hookrl.train(cartpole(hooks=hooks), "CartPole-v1", 2, out=folder, **SETTINGS)
    hookrl.resume(folder, 4, hooks=hooks)
    for value, name in enumerate(names):
        assert curves_of(folder, name)[1].tolist() == [[value, value]]
    assert main(["plot", str(folder), "--metric", "-logp", "--out", str(tmp_path / "a.png")]) == 0
    assert len(hookrl.plot(folder, "'-logp").axes[0].lines) == 1  # As metrics.csv heads it.
    with pytest.raises(HookRLError) as error:
        hookrl.train(cartpole(), "CartPole-v1", 2, out=folder)
    assert shlex.split(str(error.value).partition("hookrl resume ")[2]) == [str(folder)]


def test_runs_in_different_environments_are_plotted_apart(tmp_path):
    envs = [paying(1), paying(1), paying(2), lambda: Paying(3), functools.partial(Paying, 4)]
    envs += [EnvId("CartPole-v1", {}), EnvId("CartPole-v1", {"sutton_barto_reward": True})]
    for seed, env in enumerate(envs):
        policy = make({**QUICK, "seed": seed}, env=env())
        hookrl.train(policy, env, 1, out=tmp_path / str(seed), eval_every=0)
    panels = plotted.group_runs([tmp_path])
    assert [len(runs) for panel in panels.values() for runs in panel.values()] == [2] + [1] * 5
    assert list(panels)[-2:] == ["CartPole-v1", "CartPole-v1(sutton_barto_reward=True)"]


def test_nothing_is_renamed_while_a_file_in_it_is_open_as_windows_demands(tmp_path, monkeypatch):
    def strictly(move):
        def checked(source, target, **options):
            for file in psutil.Process().open_files():
                if any(Path(file.path).is_relative_to(each) for each in (source, target)):
                    raise PermissionError(errno.EACCES, "Access is denied")
            move(source, target, **options)

        return checked

    monkeypatch.setattr(os, "rename", strictly(os.rename))
    monkeypatch.setattr(os, "replace", strictly(os.replace))
    hookrl.train(
        cartpole(), "CartPole-v1", 4, out=tmp_path / "new", checkpoint_seconds=0, **SETTINGS
    )
    hookrl.resume(tmp_path / "new", 6)
    assert timesteps(tmp_path / "new") == [2, 4, 6]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_works(run, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert hookrl.resume(run, 8).steps == 2
