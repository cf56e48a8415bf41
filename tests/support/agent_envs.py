"""Small PettingZoo environments, and policies for them."""

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import hookrl
from support import EAGER, constant_outputs, make, plugin

# An observation of the drifters: the agent's place, the copy's seed, its steps so far, and noise.
SIGHT = spaces.Box(-np.inf, np.inf, (4,), np.float32)
THREE = spaces.Discrete(3)


class _Drifting:
    """Agents join, terminate and truncate at random. Those in `never` stay away.

    `seeds` collects those of all copies, and `acted` each `(seed, step, agent)` of an action.
    """

    possible_agents = ("a", "b", "c", "d")

    def __init__(self, join=0.3, end=0.2, never=(), seeds=None, acted=None):
        self.join, self.end, self.never = join, end, never
        self.seeds = [] if seeds is None else seeds
        self.acted = set() if acted is None else acted

    def observation_space(self, agent):
        return SIGHT

    def action_space(self, agent):
        return THREE

    def begin(self, seed):
        if seed is not None:
            self.seeds.append(seed)
            self.np_random, self.label, self.steps = np.random.default_rng(seed), seed % 10_000, 0
        self.waiting = [each for each in self.possible_agents if each not in self.never]
        self.agents = [self.waiting.pop(self.np_random.integers(len(self.waiting)))]
        self.agents += self.joiners()

    def joiners(self):
        joining = [each for each in self.waiting if self.np_random.random() < self.join]
        self.waiting = [each for each in self.waiting if each not in joining]
        self.noise = self.np_random.random()
        return joining

    def observe(self, agent):
        place = self.possible_agents.index(agent)
        return np.array([place, self.label, self.steps, self.noise], np.float32)

    def ends(self):
        draw = self.np_random.random()
        return draw < self.end / 2, self.end / 2 <= draw < self.end


class Drifters(_Drifting, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {each: self.observe(each) for each in self.agents}, {x: {} for x in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.acted.update((self.label, self.steps, agent) for agent in actions)
        self.steps += 1
        rewards = {x: float(actions[x] + self.np_random.integers(4)) for x in self.agents}
        ends = {agent: self.ends() for agent in self.agents}
        joining = self.joiners()
        ends |= dict.fromkeys(joining, (False, False))
        self.agents = [agent for agent in ends if not any(ends[agent])]
        return (
            {agent: self.observe(agent) for agent in ends},
            rewards | dict.fromkeys(joining, 0.0),
            {agent: ends[agent][0] for agent in ends},
            {agent: ends[agent][1] for agent in ends},
            {agent: {} for agent in ends},
        )


class DriftersInTurn(_Drifting, AECEnv):
    """Any agent may be next, the same one too, and every move pays or ends anyone."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        self.enrol(self.agents)
        self.agent_selection = self.agents[0]

    def enrol(self, agents):
        for agent in agents:
            self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
            self.terminations[agent] = self.truncations[agent] = False
            self.infos[agent] = {}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.steps += 1
        self._cumulative_rewards[mover] = 0.0
        for agent in self.agents:
            self.rewards[agent] = float(action + self.np_random.integers(4))
            self.terminations[agent], self.truncations[agent] = self.ends()
        self._accumulate_rewards()
        self.enrol(joining := self.joiners())
        self.agents += joining
        alive = [x for x in self.agents if not (self.terminations[x] or self.truncations[x])]
        self.agent_selection = (alive or self.agents)[self.np_random.integers(len(alive) or 1)]
        self._deads_step_first()
        return None


class Twin(ParallelEnv):
    """A gymnasium environment as one agent."""

    possible_agents = ("only",)

    def __init__(self, env_id="CartPole-v1"):
        self.env = gym.make(env_id)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["only"])
        self.agents = [] if result[2] or result[3] else ["only"]
        return tuple({"only": part} for part in result)


class Signal(ParallelEnv):
    """`speaker` sees a bit and talks. One step later `listener` is paid for naming the bit."""

    possible_agents = ("speaker", "listener")

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker" else spaces.Box(0, 1, (3,), np.float32)

    def action_space(self, agent):
        return THREE if agent == "speaker" else spaces.Discrete(2)

    def seen(self):
        return {"speaker": self.bit, "listener": self.heard}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents, self.bit = list(self.possible_agents), int(self.np_random.integers(2))
        self.heard = np.zeros(3, np.float32)
        return self.seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        is_over = bool(self.heard.any())
        reward = float(is_over and actions["listener"] == self.bit)
        self.heard = np.eye(3, dtype=np.float32)[actions["speaker"]]
        self.agents = [] if is_over else self.agents
        both = (dict.fromkeys(self.possible_agents, x) for x in (reward, is_over, False, {}))
        return self.seen(), *both


class Shifts(ParallelEnv):
    """Each agent acts at the steps of its range, sees the step, and is paid 1."""

    state_space = spaces.Box(0, 9, (1,))

    def __init__(self, truncated="", **shifts):
        self.shifts, self.possible_agents, self.truncated = shifts, list(shifts), truncated

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([self.t])

    def arrive(self, t, before):
        self.t, self.agents = t, [x for x in self.shifts if t in self.shifts[x]]
        return dict.fromkeys([*before, *self.agents], np.float32([t]))

    def reset(self, seed=None, options=None):
        return self.arrive(0, []), {}

    def step(self, actions):
        obs = self.arrive(self.t + 1, self.agents)
        left = [x for x in obs if x not in self.agents]
        terminated = {x: [x in left and x not in self.truncated] for x in obs}
        truncated = {x: x in left and x in self.truncated for x in obs}
        return obs, dict.fromkeys(actions, 1.0), terminated, truncated, {}


def policy_for(env, agent=None, config=None, hooks=(), algorithm="simple_q", told=True):
    """A small policy with the spaces of an agent, by default the first."""
    agents = hookrl.describe_agents(env)
    agent = agents.ids[0] if agent is None else agent
    both = agents.observation_spaces[agent], agents.action_spaces[agent]
    return make(config, hooks, *both, algorithm, agents=agents if told else None)


def team_for(env, config=None, hooks=(), algorithm="simple_q", **more):
    """A policy for each agent."""
    agents = hookrl.describe_agents(env)
    return hookrl.Team({x: policy_for(env, x, config, hooks, algorithm) for x in agents}, **more)


def team_weights(team):
    policies = getattr(team, "policies", {"": team})
    return {f"{n}/{k}": x for n, each in policies.items() for k, x in each.get_weights().items()}


def team_targets(env, config, algorithm="dqn", steps=24, data=None):
    """VDN's targets at each step of `Shifts`. Each agent's value is 8, and γ is a half."""
    targets = {}

    def keep(obs, values, valid):
        for step, value in zip(obs[valid, 0].tolist(), values[valid].tolist(), strict=True):
            targets.setdefault(step, set()).add(round(value, 4))
        return 0.0

    def stats_fn(policy, train_batch, outputs):
        rows = [train_batch["obs"], outputs["q_values"] - outputs["td_error"], train_batch["valid"]]
        return {"kept": policy.call_python(keep, rows, tf.TensorSpec([]))}

    hooks = ["qmix", constant_outputs([8, 8]), plugin(stats_fn=stats_fn)]
    vdn = {**EAGER, "extensions.qmix.mixer": "vdn", "gamma": 0.5, "lr": 0.0}
    hookrl.train(policy_for(env, None, {**vdn, **config}, hooks, algorithm), data or env, steps)
    return [targets[step] for step in sorted(targets)]
