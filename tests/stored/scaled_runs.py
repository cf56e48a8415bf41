"""Runs of format 2 whose normalisers lay outside their networks. It uses the public surface alone.

Usage: scaled_runs.py FOLDER

That writes a team whose policies share a model, of which only the second filters its observations,
and a run that was interrupted among the updates of a rollout.
"""

import contextlib
import signal
import sys
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np

import hookrl
from stored.team_runs import CHOICE, ROLLOUTS, SIGHT, SMALL, Meeting

OBS = np.float32([[0, 2], [1.5, 0.5]])
ROLLOUT = 16


class OwnModel:
    @hookrl.hookimpl
    def make_model(self):
        return keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])


class Interrupter:
    def __init__(self, at=None):
        self.at = at

    @hookrl.hookimpl
    def after_update(self, policy):
        if self.at is not None and int(policy.num_grad_updates) == self.at:
            signal.raise_signal(signal.SIGINT)


def logits_of(team):
    extras = [each.compute_actions(OBS)[2] for each in team.policies.values()]
    return np.array([extra["action_dist_inputs"] for extra in extras])


def write_team(folder, hooks):
    a2c = hookrl.get_policy("a2c")
    config = {key: value for key, value in (SMALL | ROLLOUTS).items() if "model" not in key}
    raw = a2c(SIGHT, CHOICE, config, hooks=hooks)
    config["observation_filter"] = "MeanStdFilter"
    policies = {"raw": raw, "filtered": a2c(SIGHT, CHOICE, config, existing_model=raw.model)}
    team = hookrl.Team(policies, lambda agent: "raw" if agent == "left" else "filtered")
    hookrl.train(team, Meeting, 16)
    team.save(folder / "team")
    np.save(folder / "logits.npy", logits_of(team))


def write_interrupted(folder):
    config = {**SMALL, "normalize_rewards": True, "lr": 0.01, "num_epochs": 3, "num_envs": 1}
    config |= {"rollout_fragment_length": ROLLOUT, "minibatch_size": 4}
    policy_class, env = hookrl.get_policy("ppo"), gym.make("CartPole-v1")
    policy = policy_class(env.observation_space, env.action_space, config, hooks=[Interrupter(2)])
    with contextlib.suppress(KeyboardInterrupt):
        hookrl.train(policy, "CartPole-v1", ROLLOUT, out=folder / "run", eval_every=0)
    assert 0 < policy.num_grad_updates < 12
    whole = policy_class(env.observation_space, env.action_space, config)
    hookrl.train(whole, "CartPole-v1", ROLLOUT)
    np.save(folder / "later_weights.npy", np.concatenate(whole.model.get_weights(), axis=None))


if __name__ == "__main__":
    write_team(Path(sys.argv[1], "built_in_model"), [])
    write_team(Path(sys.argv[1], "own_model"), [OwnModel()])
    write_interrupted(Path(sys.argv[1], "interrupted"))
