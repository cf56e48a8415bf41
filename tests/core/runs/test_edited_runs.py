"""A run goes on, loses nothing and ignores nothing, whatever has happened to its folder."""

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
from hookrl.core.envs.ids import EnvId
from hookrl.core.storage.archive import read_manifest
from hookrl.core.storage.metrics_file import read_metrics
from support import AT_ONCE, EAGER, make, plugin, told
from support.agent_envs import Twin, policy_for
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


FALLING = {"lr_schedule": [[0, 1e-3], [4, 0]]}


@pytest.mark.slow
def test_a_longer_run_stretches_the_schedules_that_fall_to_zero_together(tmp_path):
    keys = {**FALLING, "clip_param": [[0, 0.2], [4, 0]], "entropy_coeff": [[0, 0.1], [4, 0.05]]}
    keys |= {"num_envs": 1, "rollout_fragment_length": 2, "num_epochs": 1, "minibatch_size": 2}
    policy = make({**EAGER, **keys}, algorithm="ppo", env=gym.make("CartPole-v1"))
    hookrl.train(policy, "CartPole-v1", 4, out=tmp_path, **SETTINGS)
    result = hookrl.resume(tmp_path, 10)
    assert [row["cur_lr"] for row in result.metrics] == pytest.approx([4e-4, 2e-4, 0])
    config = hookrl.load(tmp_path).config.to_dict()
    assert (config["clip_param"], config["entropy_coeff"]) == (
        [[0, 0.2], [10, 0]],
        keys["entropy_coeff"],
    )
    config = hookrl.resume(tmp_path, 12, config={"lr": 0.01}).policy.config.to_dict()
    assert (config["lr_schedule"], config["clip_param"]) == (None, [[0, 0.2], [12, 0]])


def test_a_length_that_is_edited_stretches_the_schedule_too(tmp_path):
    hookrl.train(cartpole(FALLING), "CartPole-v1", 4, out=tmp_path, **SETTINGS)
    edit(tmp_path, ["until"], 8)
    assert hookrl.resume(tmp_path).policy.config.to_dict()["lr_schedule"] == [[0, 1e-3], [8, 0]]


def test_more_training_at_a_rate_of_zero_is_refused(tmp_path):
    policy = cartpole(FALLING)
    with told("0 from step 4 on, so 6 of the steps up to 10 will"):
        hookrl.train(policy, "CartPole-v1", 10, out=tmp_path, **SETTINGS)
    with pytest.raises(HookRLError, match="so 2 of the steps up to 12 would change no weight"):
        hookrl.train(policy, "CartPole-v1", 2, out=tmp_path, **SETTINGS)
    with pytest.raises(HookRLError, match=r"would change no weight.*--set lr="):
        hookrl.resume(tmp_path, 12)
    assert timesteps(tmp_path)[-1] == hookrl.load(tmp_path).global_timestep == 10


def test_the_schedule_of_a_teams_policy_is_stretched_too(tmp_path):
    keys = {**QUICK, "lr_schedule": [[0, 1e-3], [4, 0]]}
    team = hookrl.Team({"one": policy_for(twin(), config=keys)})
    hookrl.train(team, twin, 4, out=tmp_path, **SETTINGS)
    with pytest.raises(HookRLError, match="would change no weight"):
        hookrl.train(team, twin, 4)
    resumed = hookrl.resume(tmp_path, 8, env=twin).policy.policies["one"]
    assert resumed.config.to_dict()["lr_schedule"] == [[0, 1e-3], [8, 0]]


def twin():
    return Twin("CartPole-v1")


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
    with pytest.raises(HookRLError, match=r"is evaluated in lambda.*eval_env=.*eval_every=0"):
        hookrl.resume(tmp_path, 4, env=paying(9))
    hookrl.resume(tmp_path, 4, env=paying(9), eval_every=0)
    assert best(tmp_path) == 5
    hookrl.resume(tmp_path, 6, env=paying(9), eval_env=paying(5), eval_every=2)
    assert hookrl.load(tmp_path, best=True).global_timestep == 6
    with told(r"now evaluated in lambda.*kept as .*best-1"):
        hookrl.resume(tmp_path, 8, env=paying(9), eval_env=paying(1))
    assert (best(tmp_path), best(tmp_path, "best-1")) == (1, 5)


def test_resuming_in_another_environment_must_be_asked_for_and_keeps_the_old_best(tmp_path):
    hookrl.train(make(QUICK, env=Paying(1)), paying(9), 2, out=tmp_path, eval_episodes=1)
    before = (tmp_path / "run.json").read_bytes()
    with pytest.raises(HookRLError, match=r"would mix the two.*change_env=True"):
        hookrl.resume(tmp_path, 4, env=paying(2))
    assert (tmp_path / "run.json").read_bytes() == before
    with told("kept as"):
        hookrl.resume(tmp_path, 4, env=paying(2), change_env=True)
    assert (best(tmp_path), best(tmp_path, "best-1")) == (2, 9)


def test_another_id_or_keyword_must_be_asked_for_on_the_command_line(run, capsys):
    flags = ["resume", str(run), "--steps", "8", "--env-kwargs", "sutton_barto_reward=true"]
    assert main(flags) == 2 and "--change-env" in capsys.readouterr().err
    assert main([*flags, "--change-env"]) == 0 and timesteps(run) == [2, 4, 6, 8]


def test_an_object_in_place_of_the_id_keeps_the_evaluations(run):
    result = hookrl.resume(run, 8, env=gym.make("CartPole-v1"), eval_every=8)
    assert result.metrics[-1]["eval_return_mean"] > 0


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
        lambda lines: "\n".join(["My run", *lines]).replace(",", ";").replace(".", ","),
    ],
    ids=["no last newline", "sorted", "floats", "a title and decimal commas"],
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
        (lambda lines: "\n".join(lines[1:]), "utf-8", "no heading timestep"),
        (lambda lines: "\n".join([*lines, "later,1\n"]), "utf-16", "'later' as its timestep"),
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
def test_an_edit_to_run_json_that_cannot_apply_is_refused(run, keys, value, message):
    edit(run, keys, value)
    edited = (run / "run.json").read_bytes()
    with pytest.raises(HookRLError, match=message):
        hookrl.resume(run, 8)
    assert (run / "run.json").read_bytes() == edited


def edit(run, keys, value):
    content = json.loads((run / "run.json").read_text())
    functools.reduce(dict.get, keys[:-1], content)[keys[-1]] = value
    (run / "run.json").write_text(json.dumps(content))


def test_a_run_json_that_a_kill_or_damage_left_out_of_step_is_no_edit(run):
    first = shutil.copytree(max((run / "checkpoints").iterdir()), run.parent / "first")
    hookrl.resume(run, config={"lr": 0.5})
    older, newer = sorted((run / "checkpoints").iterdir())
    shutil.rmtree(older)
    first.rename(older)
    damaged = shutil.copytree(run, run.parent / "damaged")
    edit(run, ["config", "lr"], 1e-3)
    assert hookrl.resume(run).policy.config.lr == 0.5
    (damaged / "checkpoints" / newer.name / "checkpoint.json").write_text("{")
    with told("Trying the one before", "config.lr is 0.5, and the run has 0.001"):
        assert hookrl.resume(damaged).policy.config.lr == 1e-3


def test_saving_replaces_no_file_of_the_users_or_of_a_run(run, tmp_path):
    policy, own = cartpole(), tmp_path / "own"
    own.mkdir()
    (own / "checkpoint.json").write_text('{"epoch": 3}')
    (own / "data-0123456789abcdef.npz").touch()
    for folder in (own, run / "best", max((run / "checkpoints").iterdir())):
        with pytest.raises(HookRLError, match="Choose another folder"):
            policy.save(folder)
    assert len(list(own.iterdir())) == 2 and (own / "checkpoint.json").read_text() == '{"epoch": 3}'
    (own / "checkpoint.json").unlink()
    policy.save(own)
    (own / "checkpoint.json").write_text("{")  # One of ours that is damaged may be replaced.
    policy.save(own)
    assert (own / "data-0123456789abcdef.npz").exists() and hookrl.load(own)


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
