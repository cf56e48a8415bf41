"""Measures MAPPO's rate on simple_spread, as a share of the rate of the environment alone."""

import statistics
import time

import numpy as np

import hookrl
from hookrl.core.config.presets import find_preset
from hookrl.core.envs.ids import EnvId

SPREAD = "mpe/simple_spread-v4"
# Short rounds, as the machine's speed drifts. Each is one iteration of the preset, and one report.
ROUNDS, STEPS = 31, 3200


def rate_alone(make: EnvId) -> float:
    """With random actions that are drawn beforehand."""
    env = make()
    agents = env.possible_agents
    choices = env.action_space(agents[0]).n
    drawn = np.random.default_rng(0).integers(choices, size=(STEPS, len(agents)))
    actions = [dict(zip(agents, row, strict=True)) for row in drawn.tolist()]
    env.reset(seed=0)
    started = time.perf_counter()
    for joint in actions:
        env.step(joint)
        if not env.agents:
            env.reset()
    return STEPS / (time.perf_counter() - started)


def main() -> None:
    make, ppo = EnvId(f"mpe2:{SPREAD}", {}), hookrl.get_policy("ppo")
    env, preset = make(), find_preset(ppo.algorithm.presets, SPREAD)
    first = env.possible_agents[0]
    policy = ppo(
        env.observation_space(first),
        env.action_space(first),
        preset.config,
        hooks=["central_critic"],
        agents=hookrl.describe_agents(env),
    )
    start = hookrl.train(policy, make, STEPS)
    alone, training = [], []
    for _ in range(ROUNDS):
        alone.append(rate_alone(make))
        result = hookrl.train(policy, make, STEPS, report_every=STEPS)
        training.append(STEPS / result.seconds)
    share = statistics.median(np.divide(training, alone))
    print(f"Compiling takes {start.compile_seconds:.1f} s, and the mode is {start.execution}.")
    print(f"The environment alone takes {statistics.median(alone):,.0f} steps a second.")
    print(f"Training takes {statistics.median(training):,.0f}.")
    print(f"In the median round, training has {share:.0%} of the environment's rate.")


if __name__ == "__main__":
    main()
