"""What a built-in plugin learns does not depend on the units of observations and rewards."""

import functools
import itertools
import runpy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

import hookrl
from support import BUILT_IN, ROOT, close, constant_outputs, make, plugin

OTHER = runpy.run_path(str(ROOT / "benchmarks/learning/other_units.py"))
STEPS, VECTOR = 24, spaces.Box(-4, 4, (3,))
# Each is used where the algorithm has the key. With a small ε, Adam would blow up the rounding.
QUICK = {
    **{"execution": "eager", "lr": 1e-2, "adam_epsilon": 1e-4, "critic_hiddens": [8]},
    **{"num_envs": 1, "rollout_fragment_length": 8, "num_epochs": 1, "minibatch_size": 8},
    **{"train_batch_size": 16, "num_steps_sampled_before_learning_starts": 0},
}


class Wander(gym.Env):
    """Three numbers that drift, of which the last never changes."""

    observation_space = VECTOR

    def __init__(self, action_space):
        self.action_space = action_space

    def observe(self):
        self.place = np.append(self.np_random.uniform(-2, 2, 2), 1).astype(np.float32)
        return self.place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = float(self.place[0] * np.sum(action) + 1)
        ends = self.t == 5
        return self.observe(), reward, ends, False, {"cost": 20.0}


class Reach(Wander):
    """It never pays, but in hindsight."""

    observation_space = spaces.Dict(achieved_goal=VECTOR, desired_goal=VECTOR)

    def observe(self):
        return {"achieved_goal": super().observe(), "desired_goal": np.float32([3, 3, 3])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal).max(-1) < 0.01) * 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.zeros(np.shape(achieved_goal)[:-1], bool)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 0.0, *rest


class Pair(ParallelEnv):
    """Two of those, with one reward."""

    possible_agents, state_space = ("a", "b"), spaces.Box(-4, 4, (6,))

    def __init__(self, action_space):
        self.own = {agent: Wander(action_space) for agent in self.possible_agents}

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return self.own[agent].action_space

    def state(self):
        return np.concatenate([each.place for each in self.own.values()])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = {"a": seed, "b": seed and seed + 1 if seed != 0 else 1}
        return {x: self.own[x].reset(seed=seeds[x])[0] for x in self.agents}, {"a": {}, "b": {}}

    def step(self, actions):
        steps = {agent: self.own[agent].step(actions[agent]) for agent in self.agents}
        obs, rewards, ends, *rest = ({x: steps[x][i] for x in steps} for i in range(5))
        self.agents = [] if ends["a"] else self.agents
        return obs, dict.fromkeys(steps, sum(rewards.values())), ends, *rest


def logs_of(env):
    env.action_space.seed(0)
    rows, (obs, _) = [], env.reset(seed=0)
    for _ in range(STEPS):
        row = {"obs": obs, "actions": env.action_space.sample()}
        obs, reward, ended, *_ = env.step(row["actions"])
        rows.append({**row, "new_obs": obs, "rewards": reward, "terminateds": ended})
        obs = env.reset()[0] if ended else obs
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@functools.cache
def learnt(algorithm, hooks, keys, kind, seed, way):
    """The change of each trained weight in the first updates, in the units of a seed or none."""
    own = hookrl.get_policy(algorithm).algorithm
    is_discrete = own.acts_on_q_values or algorithm == "a2c"
    env = kind(spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (2,)))
    if seed is not None:
        env = OTHER["in_other_units"](env, OTHER["Units"](seed))
    config = {key: value for key, value in QUICK.items() if key in own.Config()} | dict(keys)
    both, more = (env.observation_space, env.action_space), {}
    if kind is Pair:
        both, more = [space("a") for space in both], {"agents": hookrl.describe_agents(env)}
    policy = make(config, hooks, *both, algorithm, **more)
    before = policy.get_weights()
    if way == "learn_on_batch":
        for _ in range(2):
            policy.learn_on_batch(logs_of(env))
    elif own.needs_dataset or way == "dataset":
        hookrl.train(policy, logs_of(env), 3)
    else:
        hookrl.train(policy, env, STEPS)
    after = policy.get_weights()
    return np.concatenate(
        [np.ravel(after[n] - before[n]) for n in after if n.startswith(("model", "tracked"))]
    )


def case(algorithm, *hooks, kind=Wander, way="train", quick=False, **keys):
    label = "-".join([algorithm, *hooks, *keys, way])
    keys = tuple((key.replace("__", "."), value) for key, value in keys.items())
    marks = () if quick else pytest.mark.slow
    return pytest.param((algorithm, hooks, keys, kind), way, id=label, marks=marks)


CASES = [
    *(case(x, quick=x == "ppo") for x in BUILT_IN["hookrl.algorithms"]),
    case("dqn", num_atoms=11, replay_buffer_config__prioritized_replay=True),
    case("dqn", model__framestack=3, model__lstm_use_prev_reward=True),
    case("simple_q", exploration_config__type="SoftQ"),
    case("simple_q", way="learn_on_batch", quick=True),
    case("sac", way="learn_on_batch"),
    case("ppo", model__use_lstm=True, vf_clip_param=0.01, normalize_advantages=False),
    case("dqn", "cql", way="dataset"),
    case("sac", "cql", way="dataset"),
    case("dqn", "munchausen"),
    case("dqn", "rnd"),
    case("ppo", "rnd"),
    case("ppo", "lagrangian"),
    case("sac", "lagrangian"),
    case("sac", "droq", extensions__droq__update_multiplier=1),
    case("dqn", "her", kind=Reach),
    case("ppo", "central_critic", kind=Pair),
    case("td3", "central_critic", kind=Pair),
    case("dqn", "qmix", kind=Pair),
]


@pytest.mark.parametrize(("policy", "way"), CASES)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**31))
def test_a_change_of_units_leaves_the_first_updates_the_same(policy, way, seed):
    plain, other = learnt(*policy, None, way), learnt(*policy, seed, way)
    assert np.abs(plain).max() > 5e-3
    np.testing.assert_allclose(other, plain, rtol=1e-3, atol=2e-4)


def test_a_term_of_ones_own_is_weighed_against_a_loss_in_the_environments_units():
    def extra_loss(outputs):
        return 0.25 * outputs["q_values"][0, 0] ** 2

    hooks = [constant_outputs([10, 0]), plugin(extra_loss=extra_loss)]
    policy, obs = make({"execution": "eager", "grad_clip": None}, hooks), np.zeros((1, 2))
    batch = {"obs": obs, "new_obs": obs, "actions": [0], "rewards": [80], "terminateds": [True]}
    grads, info = policy.compute_gradients(batch)
    # The scale is 80 / 4, and the loss 70² / 2, with the slope −70. The term's slope is 5.
    close([info["learner_stats"]["loss"], grads[1][0]], [2450 + 25, (-70 + 5) / 20**2])


@pytest.mark.slow
def test_without_the_scaling_they_differ():
    for key in [("observation_filter", "NoFilter"), ("normalize_rewards", False)]:
        plain, other = (learnt("simple_q", (), (key,), Wander, x, "train") for x in (None, 3))
        assert np.abs(plain - other).max() > 5e-3


class Building(gym.Env):
    """A room in kelvin, with a meter in watts. Heat costs less than cold does."""

    observation_space = spaces.Box(np.float32([230, 230, 0]), np.float32([320, 320, 13_500]))
    action_space = spaces.Box(0, 6000, (1,))

    def observe(self):
        return np.float32([self.inside, self.outside, self.np_random.uniform(0, 13_500)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([291, 270], [297, 285])
        return self.observe(), {}

    def step(self, action):
        self.inside += 0.1 * (self.outside - self.inside) + float(action[0]) / 2000
        return self.observe(), -abs(self.inside - 294) - 0.1, False, False, {}


@pytest.mark.slow
def test_bc_earns_what_the_rule_in_a_buildings_logs_does():
    env, rows = gym.wrappers.TimeLimit(Building(), 48), []
    for seed in range(50):
        (obs, _), is_over = env.reset(seed=seed), False
        while not is_over:
            heat = np.clip([200 * (obs[0] - obs[1]) + 1000 * (294 - obs[0])], 0, 6000)
            new_obs, reward, _, is_over, _ = env.step(heat)
            rows.append((obs, heat, reward, new_obs, False, is_over))
            obs = new_obs
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    logs = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    policy = hookrl.get_policy("bc")(env.observation_space, env.action_space, {"seed": 0})
    hookrl.train(policy, logs, 12_000)
    assert hookrl.evaluate(policy, env, 50).mean_return > 1.15 * logs["rewards"].sum() / 50


@pytest.mark.slow
def test_one_wild_observation_late_in_a_run_changes_little():
    steps = itertools.count()

    def with_a_glitch():
        def shown(obs):
            return np.full_like(obs, 1e30) if next(steps) == 80_000 else obs

        space = spaces.Box(-np.inf, np.inf, (4,))
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), shown, space)

    env = with_a_glitch()
    policy = hookrl.get_policy("ppo")(env.observation_space, env.action_space, {"seed": 0})
    hookrl.train(policy, with_a_glitch, 100_000)
    assert next(steps) > 100_000
    assert hookrl.evaluate(policy, with_a_glitch, 20).mean_return >= 475


@pytest.mark.slow
def test_a_central_critic_in_other_units_explains_more_than_one_that_sees_its_own_agent():
    def env():
        return OTHER["in_other_units"](Pair(spaces.Discrete(3)), OTHER["Units"](0))

    explained, both = [], (env().observation_space("a"), spaces.Discrete(3))
    for hooks in ([], ["central_critic"]):
        config, agents = {"seed": 0, "gamma": 0.5}, hookrl.describe_agents(env())
        policy = hookrl.get_policy("ppo")(*both, config, hooks=hooks, agents=agents)
        explained.append(hookrl.train(policy, env, 20_480).metrics[-1]["vf_explained_var"])
    assert explained[1] > explained[0] + 0.1 > 0.2
