"""Secrets are planted wherever a user may have one, and searched for in all that is written."""

import json
import shlex
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl._experiments.tuning import study
from hookrl.core.storage.archive import read_arrays, read_manifest, write_archive
from support import EAGER, make, without_updates

pytestmark = without_updates
MARK = "planted"
API_KEY = f"{MARK}-global-1"
SMALL = ["--set", "execution=eager", "--set", "model.fcnet_hiddens=[4]"]
WRAPPERS = """
import gymnasium as gym


class Signed(gym.Wrapper):
    def __init__(self, env, password, colour, token):
        super().__init__(env)
"""


class Broker(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, api_key, fee=1, feed=None):
        assert MARK in api_key
        self.api_key, self.fee, self.feed = api_key, fee, feed

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.fee, True, False, {}


def make_broker():
    return Broker(API_KEY)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Broker-v0", f"{__name__}:Broker")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        found = main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        assert MARK not in printed.out + printed.err
        return printed.err if status else printed.out + printed.err

    yield run
    sys.modules.pop("signing", None)


def leaks(*folders):
    """The files that have a secret, also within an archive or as NumPy's text."""
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    found = []
    for path in files:
        content = path.read_bytes()
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        if any(MARK.encode(each) in content for each in ("utf-8", "utf-32-le")):
            found.append(path)
    return found


def titles(folders):
    return [axes.get_title() for axes in hookrl.plot(folders).axes]


def test_a_factorys_global_is_never_written_and_a_new_one_is_no_new_environment(
    tmp_path, monkeypatch
):
    settings = {"eval_env": make_broker, "eval_episodes": 1, "eval_every": 2}
    for name in "ab":
        hookrl.train(
            make(EAGER, env=make_broker()), make_broker, 2, out=tmp_path / name, **settings
        )
    monkeypatch.setitem(globals(), "API_KEY", f"{MARK}-global-2")
    hookrl.resume(tmp_path / "a", 4, env=make_broker, eval_env=make_broker)
    assert not leaks(tmp_path) and not list(tmp_path.glob("*/best-*"))
    assert titles(tmp_path) == ["make_broker"]


def test_keywords_and_wrappers_arguments_are_asked_for_again(command):
    Path("signing.py").write_text(WRAPPERS)
    feed = {"url": f"wss://me:{MARK}@feed.test/?apikey={MARK}", "depth": 2}
    secrets = ["--env-kwargs", f"api_key={MARK}", "--env-kwargs", json.dumps({"feed": feed})]
    secrets += ["--wrapper", f"signing.py:Signed('{MARK}', 'Dark-red 2', token='{MARK}')"]
    flags = ["--env-kwargs", "fee=3", "--eval-env-kwargs", "fee=5", "--eval-episodes", 1, *SMALL]
    command("train", "dqn", "Broker-v0", *secrets, *flags, "--steps", 2, "--out", "out/run")

    asked = shlex.split(command("eval", "out/run", status=2).splitlines()[-1])
    assert asked[1::2] == [
        "api_key=<secret>",
        'feed={"url": "wss://me:<secret>@feed.test/?apikey=<secret>", "depth": 2}',
        f"{Path.cwd()}/signing.py:Signed('<secret>', 'Dark-red 2', token='<secret>')",
    ]
    assert "in place of <secret>" in command("eval", "out/run", *asked, status=2)
    assert "api_key=<secret>" in command("resume", "out/run", *secrets[2:], status=2)
    with pytest.raises(HookRLError, match="secrets are never stored"):
        hookrl.resume("out/run")

    renewed = [each.replace(MARK, f"{MARK}-2") for each in secrets]
    last = json.loads(command("resume", "out/run", *renewed, "--steps", 4, "--json"))
    assert (last["episode_return_mean"], last["eval_return_mean"]) == (3, 5)
    command("plot", "out/run", "--out", "out/plot.svg")
    assert (
        "fee=3" in titles("out/run")[0] and not leaks("out") and not Path("out/run/best-1").exists()
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--env-kwargs", f"api_key={MARK}", "--env-kwargs", "fees=1"],
        ["--env-kwargs", f'{{"api_key": "{MARK}"'],
        ["--env-kwargs", "fee=1", f"api_key={MARK}"],
        ["--env-kwargs", f"api_key={MARK}", "--wrapper", f"a:B(token='{MARK}'"],
    ],
)
def test_a_mistake_does_not_show_the_secret_beside_it(command, flags):
    assert "<secret>" in command("train", "dqn", "Broker-v0", *flags, *SMALL, status=2)


@pytest.mark.parametrize(
    "out", ["out/steps.npz", pytest.param("out/steps", marks=pytest.mark.slow)]
)
def test_a_dataset_keeps_its_environment_without_the_secrets(command, out):
    make(EAGER, env=make_broker()).save("policy")
    flags = ["--env", "Broker-v0", "--env-kwargs", f"api_key={MARK}", "--env-kwargs", "fee=3"]
    command("collect", "policy", *flags, "--episodes", 2, "--out", out)
    assert not leaks("out")
    assert hookrl.read_dataset(out).env["keywords"] == {"api_key": "<secret>", "fee": 3}


class NotifyConfig(hookrl.Config):
    api_key: str = hookrl.option("", "The service's key.")
    obs_key: str = hookrl.option("Price1", "No secret.")


class Notify(hookrl.Extension):
    name, Config = "notify", NotifyConfig

    @hookrl.hookimpl
    def on_train_result(self):
        return {"has_key": MARK in self.config.api_key and self.config.obs_key == "Price1"}


def test_a_secret_in_the_config_is_passed_again_to_train_but_not_to_act(tmp_path):
    policy = make(EAGER, [Notify(api_key=MARK)], env=make_broker())
    hookrl.train(policy, make_broker, 1, out=tmp_path, eval_every=0)
    loaded = hookrl.load(tmp_path, [Notify()])
    assert hookrl.evaluate(loaded, make_broker, 1).mean_return == 1
    with pytest.raises(HookRLError, match=r"--set extensions\.notify\.api_key="):
        hookrl.train(loaded, make_broker, 1)
    ways = [{"hooks": [Notify(api_key=MARK)]}]
    ways += [{"hooks": [Notify()], "config": {"extensions.notify.api_key": MARK}}]
    for steps, way in enumerate(ways, 2):
        assert hookrl.resume(tmp_path, steps, env=make_broker, **way).metrics[-1]["has_key"]
    assert not leaks(tmp_path)


def store_as_released(folder, name, record):
    """A run's files as they were written when names and records spelt out everything."""
    run = json.loads((folder / "run.json").read_text())
    del run["env_traits"], run["eval_env_traits"]
    (folder / "run.json").write_text(json.dumps({**run, "env": record, "env_name": name}))
    for path in [*folder.glob("checkpoints/*"), folder / "best"]:
        manifest = read_manifest(path)
        arrays = {group: read_arrays(path, each) for group, each in manifest.pop("arrays").items()}
        manifest.pop("until", None)
        if manifest.pop("eval_env_traits", None):
            manifest["evaluated_in"] = name
        write_archive(path, {**manifest, "env": record}, arrays)


@pytest.mark.parametrize("has_id", [True, False], ids=["an id", "a factory"])
def test_a_stored_run_with_a_secret_goes_on_and_passes_it_to_nothing(command, has_id):
    run, record = Path("run"), {"id": "Broker-v0", "keywords": {"api_key": API_KEY, "fee": 3}}
    name = f"Broker-v0(api_key='{API_KEY}', fee=3)" if has_id else f"make_broker(K='{API_KEY}')"
    hookrl.train(make(EAGER, env=make_broker()), lambda: Broker(MARK, 3), 2, out=run)
    store_as_released(run, name, record if has_id else None)
    (title,) = titles(run)
    assert title == "Broker-v0(fee=3)" if has_id else title.startswith("make_broker #")
    if has_id:
        assert "mix the two" in command("resume", run, "--env-kwargs", "fee=4", status=2)
    old = set(leaks(run)) - {run / "run.json", run / "best/checkpoint.json"}
    result = hookrl.resume(run, 4, env=None if has_id else lambda: Broker(MARK, 3))
    assert result.metrics[-1]["eval_return_mean"] == 3
    assert set(leaks(run)) <= old and not (run / "best-1").exists()


def test_a_study_keeps_no_secret_and_a_stored_one_goes_on(tmp_path):
    import optuna

    def settings(env, password):
        return {"env": env, "config": {"uri": f"mysql://me:{password}@db"}}

    study.open_study(tmp_path, settings("Broker-v0(fee=3)", MARK), minimizes=False)
    study.open_study(tmp_path, settings("Broker-v0(fee=3)", f"{MARK}-2"), minimizes=False)
    assert not leaks(tmp_path)
    (tmp_path / "old").mkdir()
    stored = optuna.create_study(storage=f"sqlite:///{tmp_path}/old/study.db", study_name="hookrl")
    stored.set_user_attr("settings", settings(f"Broker-v0(api_key='{MARK}', fee=3)", MARK))
    for other in ("Broker-v0(fee=4)", "Broker-v0"):
        with pytest.raises(HookRLError, match="cannot be compared") as error:
            study.open_study(tmp_path / "old", settings(other, MARK), minimizes=True)
        assert MARK not in str(error.value)
    opened = study.open_study(tmp_path / "old", settings("Broker-v0(fee=3)", MARK), minimizes=True)
    assert MARK not in str(opened.user_attrs)


@pytest.mark.slow
def test_a_trackers_store_has_no_secret(command, monkeypatch):
    import mlflow

    # A database on this disk stands in for the server.
    address, client = f"postgresql://me:{MARK}@db.test/runs", mlflow.MlflowClient
    stores = {address: f"sqlite:///{Path.cwd()}/store.db"}
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri: client(stores[uri]))
    key, uri = ["--env-kwargs", f"api_key={MARK}"], f"extensions.mlflow.tracking_uri={address}"
    flags = [*key, "--hook", "mlflow", "--set", uri, *SMALL]
    command("explain", "dqn", "Broker-v0", *flags)
    command("train", "dqn", "Broker-v0", *flags, "--steps", 2, "--out", "run")
    with warnings.catch_warnings(action="default"):
        assert "me:<secret>@db.test" in command("resume", shutil.copytree("run", "copy"), *key)
    assert "Pass the key again" in command("resume", "run", *key, "--hook", "mlflow", status=2)
    command("resume", "run", *key, "--set", uri, "--steps", 4)
    command("eval", "run", *key)
    store = client(stores[address])
    (run,) = store.search_runs([store.get_experiment_by_name("hookrl").experiment_id])
    assert max(x.step for x in store.get_metric_history(run.info.run_id, "episode_len_mean")) == 4
    assert not leaks(".")
