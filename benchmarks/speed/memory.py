"""Shows that memory stays flat: while dqn trains on Pong, and over a million single actions."""

import argparse
import resource
from pathlib import Path

import gymnasium as gym

import hookrl
from hookrl.core.config.presets import find_preset
from hookrl.core.envs.ids import make_env


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def pong() -> None:
    env, dqn = make_env("ALE/Pong-v5"), hookrl.get_policy("dqn")
    config = find_preset(dqn.algorithm.presets, "ALE/Pong-v5").config
    config.update(seed=0, num_steps_sampled_before_learning_starts=1000)
    policy = dqn(env.observation_space, env.action_space, config)
    for _ in range(5):
        hookrl.train(policy, "ALE/Pong-v5", 4000)
        steps, updates = policy.global_timestep, policy.num_grad_updates
        print(f"{steps:,} steps, {updates:,} updates: {resident_mb():,.0f} MB", flush=True)


def acting() -> None:
    env = gym.make("CartPole-v1")
    policy = hookrl.get_policy("simple_q")(env.observation_space, env.action_space)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        for _ in range(200_000):
            policy.compute_single_action(obs)
        print(f"{policy.global_timestep:,} calls: {resident_mb():,.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pong", "acting"])
    {"pong": pong, "acting": acting}[parser.parse_args().what]()
