"""Runs for other processes to start, and to be killed in."""

import gymnasium as gym

import hookrl
from support import make
from support.agent_envs import team_for

# Nothing follows the run's length, as the run that is killed was planned to be longer.
CONFIG = {
    "num_steps_sampled_before_learning_starts": 40,
    "lr_decay": 0,
    "exploration_config.epsilon_timesteps": 10_000,
    "replay_buffer_config.capacity": 100_000,
}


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
    policy = make(CONFIG, hooks, env=gym.make("CartPole-v1"))
    settings = {"report_every": 30, "eval_every": 0, "checkpoint_seconds": 0.02}
    return hookrl.train(policy, "CartPole-v1", steps, out=folder, **settings)


def train_team(folder, steps=10**9):
    env = "mpe2:mpe/simple_speaker_listener-v4"
    team = team_for(env, CONFIG)
    settings = {"out": folder, "checkpoint_seconds": 0.0} if folder else {}
    return hookrl.train(team, env, steps, report_every=30, eval_every=0, **settings).policy
