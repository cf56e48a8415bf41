"""What plain-Python hooks see of a run, and how they steer it."""

import csv
import math

import numpy as np
import optuna
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import hookrl
from hookrl import HookRLError, hookimpl
from support import AT_ONCE, EAGER, MODES, close, make, plugin, told, without_updates
from support.agent_envs import SIGHT, THREE, Drifters
from support.envs import Counter

pytestmark = without_updates


class Shop(Counter):
    """Episodes last 3, 1 and 5 steps in turn. It writes each step's info into the same dict."""

    level = 0

    def __init__(self):
        super().__init__()
        self.info = {"stock": np.zeros(1)}

    def reset(self, **arguments):
        self.info["fill_rate"] = self.info["stock"][0] = -1
        return super().reset(**arguments)[0], self.info

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        self.info["stock"][0] = self.t
        self.info.update(fill_rate=self.t / 10, is_success=self.t > 2, name="shop")
        return obs, reward + 100 * self.level, terminated, truncated, self.info


def episodes_into(seen):
    return plugin("Episodes", on_episode_end=lambda episode: seen.append(episode))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_an_episode_has_its_own_last_info_and_the_means_are_logged(mode, tmp_path):
    seen = []
    policy = make({"execution": mode, "num_envs": 2}, [episodes_into(seen)], env=Shop())
    settings = {"report_every": 8, "eval_every": 18, "eval_episodes": 2, "out": tmp_path}
    last = hookrl.train(policy, Shop, 18, info_keys=["fill_rate"], **settings).metrics[-1]
    assert [each.length for each in seen] == [3, 3, 1, 1, 5, 5]
    assert [each.info["stock"][0] for each in seen] == [3, 3, 1, 1, 5, 5]
    close(last["episode_fill_rate_mean"], (0.3 + 0.1 + 0.5) / 3)
    close(last["episode_is_success_mean"], 2 / 3)
    # Each of the two copies plays its first episode.
    close([last["eval_fill_rate_mean"], last["eval_is_success_mean"]], [0.3, 1])
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["eval_fill_rate_mean"] for row in rows] == ["", "", "0.3"]
    assert len({*seen}) == 6  # Episodes could always be put into sets.


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_last_info_of_a_vector_environment(mode):
    class Fresh(Shop):
        def step(self, action):
            *others, info = super().step(action)
            return *others, {"fill_rate": info["fill_rate"], "nested": {"t": self.t}}

    seen = []
    policy = make(EAGER, [episodes_into(seen)], env=Shop())
    hookrl.train(policy, SyncVectorEnv([Fresh] * 2, autoreset_mode=mode), 18)
    assert len(seen) == 6
    for each in seen:
        assert each.info == {"fill_rate": each.length / 10, "nested": {"t": each.length}}


def test_evaluation_gives_the_last_info_also_of_an_episode_that_is_cut():
    policy = make(EAGER, env=Shop())
    assert [x["fill_rate"] for x in hookrl.evaluate(policy, Shop(), 3).infos] == [0.3, 0.1, 0.5]
    with told("was cut"):
        assert hookrl.evaluate(policy, Shop(), 1, max_episode_steps=2).infos[0]["stock"] == 2


def test_each_agent_has_its_own_last_info():
    class Telling(Drifters):
        def step(self, actions):
            *others, infos = super().step(actions)
            return *others, {x: {"place": self.possible_agents.index(x)} for x in infos}

    seen = []
    policy = make({**EAGER, "num_envs": 2}, [episodes_into(seen)], SIGHT, THREE)
    last = hookrl.train(policy, Telling, 40, info_keys=["place"], eval_every=40).metrics[-1]
    places = ["abcd".index(each.agent) for each in seen]
    assert len(set(places)) > 1 and [each.info for each in seen] == [{"place": x} for x in places]
    close(last["episode_place_mean"], np.mean(places))
    infos = hookrl.evaluate(policy, Telling, 5, seed=10**9).infos
    assert all(info == {"place": "abcd".index(x)} for each in infos for x, info in each.items())
    close(last["eval_place_mean"], np.mean([x["place"] for each in infos for x in each.values()]))


def test_a_key_that_is_not_logged_is_told():
    policy = make({**EAGER, **AT_ONCE}, env=Shop())
    with told("'fil_rate'.*no episode.*Did you mean fill_rate", "'name'.*not one number"):
        last = hookrl.train(policy, Shop, 4, info_keys=["fil_rate", "name"]).metrics[-1]
    assert math.isnan(last["episode_name_mean"])
    for wrong in ("fill_rate", ["return"]):
        with pytest.raises(HookRLError, match="info_keys"):
            hookrl.train(policy, Shop, 4, info_keys=wrong)


def test_a_resumed_run_goes_on_with_its_keys_and_their_means(tmp_path):
    policy = make({**EAGER, **AT_ONCE}, env=Shop())
    hookrl.train(policy, Shop, 3, info_keys=["fill_rate"], out=tmp_path, eval_every=0)
    with told("New episodes start"):
        resumed = hookrl.resume(tmp_path, 4, env=Shop)
    close(resumed.metrics[-1]["episode_fill_rate_mean"], (0.3 + 0.1) / 2)


def test_epsilon_is_reported():
    keys = {"final_epsilon": 0.2, "epsilon_timesteps": 8, "random_timesteps": 3}
    policy = make({**EAGER, "exploration_config": keys}, env=Shop())
    rows = hookrl.train(policy, Shop, 10, report_every=2).metrics
    close([row["cur_epsilon"] for row in rows], [1, 0.6, 0.4, 0.2, 0.2])


class Curriculum:
    """Raises the level at each evaluation, and stops once training returns are high."""

    def __init__(self):
        self.scores = []

    @hookimpl
    def on_evaluation(self, result, envs):
        self.scores.append(result.mean_return)
        envs.set_attr("level", len(self.scores))

    @hookimpl
    def on_train_result(self, policy, result):
        if result["episode_return_mean"] > 200:
            policy.request_stop()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_curriculum_and_a_threshold_and_the_run_ends_with_a_checkpoint(mode, tmp_path):
    hook, settings = Curriculum(), {"report_every": 9, "eval_every": 9, "eval_episodes": 1}
    policy = make({**AT_ONCE, "execution": mode}, [hook], env=Shop())
    rows = hookrl.train(policy, Shop, 900, out=tmp_path, **settings).metrics
    # Nine steps are three episodes, which pay 6, 1 and 15, and 100 a step for each level.
    close([row["episode_return_mean"] - 22 / 3 for row in rows], [0, 150, 300], atol=1e-3)
    assert hook.scores == [6, 6, 6]  # Evaluation has copies of its own.
    assert hookrl.load(tmp_path).global_timestep == 27  # A callback is not needed for that.
    with pytest.raises(HookRLError, match=r"hook Curriculum.*Pass it again"):
        hookrl.resume(tmp_path, env=Shop)


def test_a_hook_that_changes_the_policy_must_still_be_passed_to_load(tmp_path):
    hook = plugin(on_train_start=lambda: None, stats_fn=lambda: {"one": 1.0})
    make(EAGER, [hook]).save(tmp_path)
    with pytest.raises(HookRLError, match=r"hook Mine.*Pass it again"):
        hookrl.load(tmp_path)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_optuna_prunes_a_run_which_ends_with_a_checkpoint(mode, tmp_path):
    def objective(trial):
        def report(policy, result):
            trial.report(-policy.global_timestep, policy.global_timestep)
            if trial.should_prune():
                raise optuna.TrialPruned

        policy = make({"execution": mode}, [plugin(on_evaluation=report)], env=Shop())
        hookrl.train(policy, Shop, 100, out=tmp_path, eval_every=10, eval_episodes=1)
        return 0

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=-25))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].state is optuna.trial.TrialState.PRUNED
    assert hookrl.load(tmp_path).global_timestep == 30
