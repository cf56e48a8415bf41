"""Runs for other processes to start, and to be killed in."""

import gymnasium as gym

import hookrl
from support import make
from support.agent_envs import team_for


class NoteStart:
    def __init__(self, shared):
        self.shared = shared

    @hookrl.hookimpl
    def on_train_start(self, policy):
        self.shared.value = policy.global_timestep


def train_or_resume(folder, started, steps=10**9):
    hooks = [NoteStart(started)]
    if folder.exists():
        return hookrl.resume(folder, steps, hooks=hooks)
    policy = make(
        {"num_steps_sampled_before_learning_starts": 40}, hooks, env=gym.make("CartPole-v1")
    )
    settings = {"report_every": 30, "eval_every": 0, "checkpoint_seconds": 0.02}
    return hookrl.train(policy, "CartPole-v1", steps, out=folder, **settings)


def train_team(folder, steps=10**9):
    env = "mpe2:mpe/simple_speaker_listener-v4"
    team = team_for(env, {"num_steps_sampled_before_learning_starts": 40})
    settings = {"out": folder, "checkpoint_seconds": 0.0} if folder else {}
    return hookrl.train(team, env, steps, report_every=30, eval_every=0, **settings).policy
