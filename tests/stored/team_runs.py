"""Small runs of many agents. It uses the public surface alone.

Usage: team_runs.py FOLDER

That writes each run into a new folder, with the weights that it had after going on for a while.
"""

import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import hookrl

STEPS, MORE = 26, 18
SMALL = {"seed": 0, "execution": "eager", "model.fcnet_hiddens": [4], "adam_epsilon": 1e-3}
REPLAY = {"train_batch_size": 8, "num_steps_sampled_before_learning_starts": 4, "num_envs": 2}
ROLLOUTS = {"num_envs": 2, "rollout_fragment_length": 4, "num_epochs": 1, "minibatch_size": 4}
SIGHT, CHOICE = spaces.Box(0, 2, (2,)), spaces.Discrete(2)


class Meeting(ParallelEnv):
    """Each agent is paid for every other that makes its choice. An episode has five steps."""

    possible_agents = ("left", "middle", "right")
    render_mode = None

    def __init__(self):
        self.metadata = {"name": "meeting"}

    def observation_space(self, agent):
        return SIGHT

    def action_space(self, agent):
        return CHOICE

    def observe(self):
        return {agent: 2 * self.np_random.random(2, np.float32) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        rewards = {agent: [*actions.values()].count(own) - 1.0 for agent, own in actions.items()}
        ends, cuts = dict.fromkeys(actions, self.t == 5), dict.fromkeys(actions, False)
        self.agents = [] if self.t == 5 else self.agents
        return self.observe(), rewards, ends, cuts, {agent: {} for agent in actions}


def policy_for(env, algorithm, config, hooks=()):
    agents = hookrl.describe_agents(env)
    policy_class = hookrl.get_policy(algorithm)
    return policy_class(SIGHT, CHOICE, {**SMALL, **config}, hooks=hooks, agents=agents)


def mixed_team(env):
    memory = {"model.use_lstm": True, "model.lstm_cell_size": 2, "model.max_seq_len": 2}
    policies = {
        "replays": policy_for(env, "sac", REPLAY, ["central_critic"]),
        "remembers": policy_for(env, "ppo", {**ROLLOUTS, **memory}, ["central_critic"]),
        "frozen": policy_for(env, "a2c", {**ROLLOUTS, "observation_filter": "MeanStdFilter"}),
    }
    mapping = dict(zip(Meeting.possible_agents, policies, strict=True))
    return hookrl.Team(policies, lambda agent: mapping[agent], ["replays", "remembers"])


def self_playing_policy(env):
    pool = {"pool_size": 2, "save_every": 2, "swap_every": 1}
    config = {**REPLAY, "rollout_fragment_length": 1, "extensions": {"self_play": pool}}
    config["replay_buffer_config.prioritized_replay"] = True
    return policy_for(env, "dqn", config, ["agent_id", "self_play"])


def in_turns():
    return parallel_to_aec(Meeting())


# What makes the policy or the team, and its environment.
RUNS = {"team": (mixed_team, Meeting), "turns": (self_playing_policy, in_turns)}


def weights_of(trained):
    policies = trained.policies.values() if isinstance(trained, hookrl.Team) else [trained]
    return np.concatenate([policy.get_weights(flat=True) for policy in policies])


def write(folder):
    for name, (make, env) in RUNS.items():
        trained, out = make(env), folder / name
        hookrl.train(trained, env, STEPS, out=out / "run", eval_every=STEPS, report_every=STEPS)
        np.save(out / "weights.npy", weights_of(trained))
        hookrl.train(trained, env, MORE)
        np.save(out / "later_weights.npy", weights_of(trained))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
