from typing import ClassVar

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl.core.policy.assembly import resolve_config
from hookrl.testing._task import Follow, Task, demonstrations
from support import (
    AT_ONCE,
    BOX,
    BUILT_IN,
    EXTENSIONS,
    RAW,
    TWO,
    close,
    constant_outputs,
    make,
    plugin,
    random_batch,
    slow,
)
from support.envs import Counter

ALGORITHMS = BUILT_IN["hookrl.algorithms"]
ON_A_BOX = ("crossq", "ddpg", "td3", "tdmpc2", "tqc")
OBSERVATION_TYPES = {"drq": "image", "her": "goal"}
REFUSED = {
    ("action_mask", "crossq ddpg td3 tdmpc2 tqc"): "needs actions with a discrete part",
    ("munchausen", "a2c bc impala ppo"): "Munchausen.td_target .* has no such hook",
    (
        "munchausen",
        "crossq ddpg iql pqn sac simba td3 tdmpc2 tqc",
    ): "and a target network of Q-values",
    ("cql", "a2c bc impala ppo"): "needs an algorithm that learns Q-values",
    ("droq", "a2c bc dqn impala ppo pqn simple_q tdmpc2"): "DroQ.make_critic .* has no such hook",
    ("droq", "crossq simba"): "droq replaces plain dense critics",
    ("gru", "tdmpc2"): "for models without memory",
    ("transformer", "tdmpc2"): "for models without memory",
    ("drq", "a2c impala ppo"): "drq would make a policy gradient wrong",
    ("her", "a2c bc impala ppo pqn"): "her needs an algorithm that replays",
    ("rnd", "bc"): "sets 'rewards', which nothing reads",
    ("lagrangian", "bc"): "lagrangian needs an algorithm that learns from rewards",
}


def at_once(algorithm, **more):
    keys = hookrl.get_policy(algorithm).algorithm.Config()
    quick = {**AT_ONCE, "num_envs": 1, "num_epochs": 1, "rollout_fragment_length": 2}
    quick["updates_per_iteration"] = 1
    return {**{key: value for key, value in quick.items() if key in keys}, **more}


@pytest.mark.parametrize(
    "algorithm", [x if x in ("simple_q", "ppo") else slow(x) for x in ALGORITHMS]
)
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_pair_trains_or_is_refused_with_the_reason(extension, algorithm):
    space = spaces.Box(0, 1, (1,)) if algorithm in ON_A_BOX else spaces.Discrete(2)
    task = space, OBSERVATION_TYPES.get(extension, "vector")
    env, config = Follow(*task), at_once(algorithm, execution="eager")
    if extension == "droq":
        config["extensions.droq.update_multiplier"] = 1
    for (refusing, algorithms), reason in REFUSED.items():
        if refusing == extension and algorithm in algorithms.split():
            with pytest.raises(HookRLError, match=reason):
                make(config, [extension], algorithm=algorithm, env=env)
            return
    policy = make(config, [extension], algorithm=algorithm, env=env)
    lessons = (demonstrations(Task(*task)), 1) if policy.algorithm.needs_dataset else (env, 2)
    stats = hookrl.train(policy, *lessons).metrics[-1]
    assert (stats["num_grad_updates"], stats["skipped_updates"]) == (1, 0)
    assert stats["grad_gnorm"] > 0


@pytest.mark.slow
def test_they_all_combine_in_one_program_and_come_back_by_name(tmp_path):
    env = Follow(spaces.Discrete(3), "goal")
    config = at_once("dqn", extensions={"rnd": {"coef": 0.5}, "reset": {"every": 2}})
    policy = make(config, sorted(set(EXTENSIONS) - {"droq", "drq"}), algorithm="dqn", env=env)
    result = hookrl.train(policy, env, 8)
    assert result.execution == "fused" and {"rnd_loss", "cql_gap"} <= set(result.metrics[-1])
    policy.save(tmp_path)
    loaded = hookrl.load(tmp_path)
    assert loaded.config.extensions["rnd"]["coef"] == 0.5
    close(loaded.get_weights(flat=True), policy.get_weights(flat=True), atol=0)


@pytest.mark.slow
def test_droq_drops_out_in_every_critic_and_updates_more_often():
    env = Follow(spaces.Box(0, 1, (1,)))
    keys = {"dropout": 0.5, "update_multiplier": 3}
    config = at_once("tqc", execution="eager", num_critics=3, extensions={"droq": keys})
    policy = make(config, ["droq"], algorithm="tqc", env=env)
    hookrl.train(policy, env, 4)
    assert policy.num_grad_updates == 2 * 3
    obs = {"sign": np.ones((50, 1), np.float32), "t": np.zeros(50, np.int32)}
    for name in ("critic", "target_critic"):
        outputs = policy.tracked[name]({"obs": obs, "actions": obs["sign"]})
        assert [each.shape for each in outputs.values()] == [(50, 25)] * 3
        assert all(np.std(each[:, 0]) > 0.01 for each in outputs.values())


class Forbidding(Counter):
    """Allows the two actions other than `t % 3`, and says so in one of three ways."""

    action_space = spaces.Discrete(3)

    def __init__(self, way="info", blocked_at=None):
        super().__init__((4,))
        self.way, self.blocked_at = way, blocked_at
        if way == "obs":
            parts = {"x": Counter.observation_space, "action_mask": spaces.Box(0, 1, (3,))}
            self.observation_space = spaces.Dict(parts)
        if way == "method":
            self.action_masks = self.legal

    def legal(self):
        return (np.arange(3) != self.t % 3) & (self.t != self.blocked_at)

    def dress(self, obs):
        if self.way == "obs":
            return {"x": obs, "action_mask": self.legal().astype(np.float32)}, {}
        return obs, {"action_mask": self.legal()} if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        return self.dress(super().reset(seed=seed)[0])

    def step(self, action):
        assert self.legal()[action]
        obs, *rest, _ = super().step(action)
        obs, info = self.dress(obs)
        return obs, *rest, info


@pytest.mark.parametrize(
    ("algorithm", "way", "config"),
    [
        ("dqn", "method", {"exploration_config.random_timesteps": 50}),
        slow("ppo", "obs", {"model.use_lstm": True, "observation_filter": "MeanStdFilter"}),
        slow("sac", "method", {"exploration_config.random_timesteps": 50}),
        pytest.param("pqn", "method", {"model.use_lstm": True}, marks=pytest.mark.slow),
        pytest.param("simple_q", "info", {"model.use_lstm": True}, marks=pytest.mark.slow),
    ],
)
def test_an_illegal_action_is_never_taken(algorithm, way, config):
    env = Forbidding(way)  # It checks each action.
    policy = make(at_once(algorithm, **config), ["action_mask"], algorithm=algorithm, env=env)
    stats = hookrl.train(policy, env, 200).metrics[-1]
    hookrl.evaluate(policy, env, 2)
    assert set(env.actions) == {0, 1, 2} and stats["skipped_updates"] == 0
    if algorithm in ("ppo", "sac"):
        assert 0 < stats["entropy"] <= np.log(2) + 1e-6
    if algorithm == "ppo":
        close(stats["kl"], 0)  # With one update a rollout, the ratio is 1 only if both are masked.


def test_a_masked_action_is_not_bootstrapped_from():
    hooks = [constant_outputs([1, 2, 100]), "action_mask"]
    policy = make({"gamma": 0.5}, hooks, actions=spaces.Discrete(3))
    batch = {"obs": [[0, 0]], "new_obs": [[0, 0]], "actions": [0], "rewards": [0]}
    batch.update(terminateds=[False], action_mask=[[1, 1, 1]], new_action_mask=[[1, 1, 0]])
    info = policy.compute_gradients(batch)[1]
    close([*info["td_error"], info["learner_stats"]["mean_q"]], [1 - 0.5 * 2, 103 / 3])
    with pytest.raises(HookRLError, match="no legal action"):
        policy.learn_on_batch({**batch, "new_action_mask": [[0, 0, 0]]})
    close(policy.model.get_weights()[1], [1, 2, 100], atol=0)


@pytest.mark.slow
def test_no_legal_action_is_an_error_but_after_a_termination():
    policy = make(AT_ONCE, ["action_mask"], env=Forbidding())
    # The first episode terminates at its fourth step.
    assert hookrl.train(policy, Forbidding(blocked_at=4), 6).metrics[-1]["skipped_updates"] == 0
    with pytest.raises(HookRLError, match=r"At step 9: .*no legal action"):
        hookrl.train(policy, Forbidding(blocked_at=2), 6)
    with pytest.raises(HookRLError, match="no legal action"):
        policy.compute_single_action([0, 0], info={"action_mask": [0, 0, 0]})


class Legal(gym.Wrapper):
    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        self.mask = info["action_mask"]
        return obs, info

    def step(self, action):
        assert self.mask[action]
        *result, info = self.env.step(action)
        self.mask = info["action_mask"]
        return *result, info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config", "steps"),
    [
        ("dqn", {"gamma": 0.95, "train_batch_size": 64, "target_network_update_freq": 250}, 60_000),
        (
            "ppo",
            {
                "gamma": 0.95,
                "lr": 2e-3,
                "entropy_coeff": 0.02,
                "num_epochs": 4,
                "minibatch_size": 256,
                "normalize_rewards": True,
            },
            300_000,
        ),
    ],
)
def test_masked_taxi(algorithm, config, steps):
    def env():
        return Legal(gym.make(max(name for name in gym.registry if name.startswith("Taxi-"))))

    config = {**config, "model.fcnet_hiddens": [64]}
    policy = make(config, ["action_mask"], algorithm=algorithm, env=env())
    hookrl.train(policy, env, steps)
    assert hookrl.evaluate(policy, env, 50).mean_return > 0


def test_munchausen_against_numpy():
    config = {**RAW, "gamma": 0.5, "extensions.munchausen": {"temperature": 2, "clip": 1.5}}
    policy = make(config, [constant_outputs([0, 2]), "munchausen"])
    batch = {**random_batch(policy), "actions": np.arange(6) % 2}
    soft = 2 * np.log(1 + np.e)  # τ · logsumexp(q / τ)
    bonus = 0.9 * np.array([-1.5, 2 - soft] * 3)  # τ · log π is q − soft, and −soft is clipped.
    target = batch["rewards"] + bonus + 0.5 * ~batch["terminateds"] * soft
    close(policy.learn_on_batch(batch)["td_error"], [0, 2] * 3 - target)


def test_cql_against_numpy():
    policies = [make(RAW, [constant_outputs([0, 2]), *more]) for more in ([], ["cql"])]
    batch = {**random_batch(policies[0]), "actions": [0, 0, 0, 0, 1, 1]}
    plain, penalised = (each.learn_on_batch(batch)["learner_stats"]["loss"] for each in policies)
    close(penalised - plain, np.log(1 + np.e**2) - 2 * 2 / 6)


@pytest.mark.slow
def test_cql_on_a_box_counts_its_samples():
    def critic_values(policy, train_batch, critic):
        values = policy.forward(train_batch, critic)
        return 0 * (values["q1"] + values["q2"]) + [[3.0, 4.0]]

    flat = plugin(critic_values=critic_values)
    policy = make(RAW, ["cql", flat], algorithm="sac", actions=spaces.Box(0, 1, (1,)))
    # Two critics that value all 1 + 2 · 4 actions alike.
    close(policy.learn_on_batch(random_batch(policy))["learner_stats"]["cql_gap"], 2 * np.log(9))


def test_reset_shrinks_and_perturbs_at_its_period():
    def make_model():
        wide = keras.layers.Dense(2000, kernel_initializer=keras.initializers.RandomNormal(0, 3))
        return keras.Sequential([wide, keras.layers.Dense(2)])

    config = {"lr": 0, "extensions.reset": {"every": 2, "shrink": 0.5, "perturb": 0.1}}
    policy = make(config, [plugin(make_model=make_model), "reset"])
    kernels = [policy.model.get_weights()[0]]
    for _ in range(2):
        policy.learn_on_batch(random_batch(policy))
        kernels.append(policy.model.get_weights()[0])
    close(kernels[1], kernels[0], atol=0)
    close(np.std(kernels[2] - 0.5 * kernels[0]), 0.3, atol=0.015)


class Lock(gym.Env):
    """Pays only for 20 right guesses in a row. A wrong one ends the episode."""

    code = np.random.default_rng(0).integers(2, size=20)
    observation_space, action_space = spaces.Discrete(22), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.code[self.place] else 21
        return self.place, float(self.place == 20), self.place >= 20, False, {}


def test_the_rnd_bonus_fades_for_what_was_seen_and_reaches_the_advantages():
    policy = make({"lr": 0.02, "lambda_": 0}, ["rnd"], algorithm="a2c", env=Lock())
    seen = {"obs": [0], "actions": [0], "rewards": [0], "new_obs": [1], "terminateds": [True]}
    for _ in range(60):
        policy.learn_on_batch(policy.postprocess_trajectory(seen))
    old, new = (policy.postprocess_trajectory({**seen, "new_obs": [place]}) for place in (1, 2))
    assert new["intrinsic_rewards"] > 10 * old["intrinsic_rewards"]
    close(new["value_targets"], new["intrinsic_rewards"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("hooks", "expected"), [(["rnd"], 1), ([], 0)], ids=["rnd", "plain"])
def test_only_rnd_opens_the_lock(hooks, expected, seed):
    config = {**AT_ONCE, "seed": seed, "model.fcnet_hiddens": [64], "gamma": 0.9}
    config.update({"target_network_update_freq": 50, "exploration_config.epsilon_timesteps": 100})
    policy = make(config, hooks, algorithm="dqn", env=Lock())
    hookrl.train(policy, Lock, 20_000)
    assert hookrl.evaluate(policy, Lock, 1).mean_return == expected


def test_a_users_dist_class_is_masked_and_a_careless_sampler_is_stopped():
    def loss(model, dist_class, train_batch):
        return -train_batch.mean(dist_class(model(train_batch["obs"])).logp(train_batch["actions"]))

    hooks = [constant_outputs([0, 0, 0]), "action_mask", plugin(loss=loss)]
    policy = make({"execution": "eager"}, hooks, algorithm="bc", env=Forbidding())
    batch = {"obs": [[0, 0]], "actions": [1], "action_mask": [[False, True, True]]}
    close(policy.learn_on_batch(batch)["learner_stats"]["loss"], np.log(2))
    first = plugin(action_sampler_fn=lambda obs_batch: (0 * obs_batch[:, 0], None, None, []))
    policy = make(None, ["action_mask", first], env=(env := Forbidding()))
    with pytest.raises(HookRLError, match="chose an action that the mask forbids"):
        hookrl.train(policy, env, 1)
    assert env.actions == []


class Patient(hookrl.Extension):
    name = "patient"
    algorithm_defaults: ClassVar = {"n_step": 2, "num_epochs": 7, "model.fcnet_hiddens": [3]}


@pytest.mark.parametrize(
    ("given", "n_step", "hiddens"),
    [({}, 2, (3,)), ({"n_step": 3, "model": {"fcnet_hiddens": [4]}}, 3, (4,))],
)
def test_an_extensions_defaults_lie_between_the_algorithms_and_the_users(given, n_step, hiddens):
    config = resolve_config(hookrl.get_policy("dqn").algorithm, given, [Patient()], (BOX, TWO))
    assert (config.n_step, config.model.fcnet_hiddens) == (n_step, hiddens)
    assert config.model.fcnet_use_layernorm and "num_epochs" not in config
