"""Shows that a change leaves training as it was, bit for bit, on this machine.

Run `record FOLDER` before the change and `compare FOLDER` after it. Each case trains briefly, fused
and stepwise, and is evaluated. `compare` also resumes the runs that `record` saved, and those in
`tests/stored/`.
"""

import argparse
import dataclasses
import importlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import hookrl

TESTS = Path(__file__).parents[1] / "tests"
STORED = TESTS / "stored"
STEPS = 96
# Each is used where the algorithm has the key.
SMALL = {
    "seed": 0,
    "model": {"fcnet_hiddens": [16]},
    "num_envs": 2,
    "rollout_fragment_length": 5,
    "num_epochs": 2,
    "minibatch_size": 4,
    "train_batch_size": 8,
    "num_steps_sampled_before_learning_starts": 20,
}
Weights = dict[str, Any]


class Masked(gym.Env[Any, Any]):
    """Random nested observations, and a mask."""

    observation_space: Any = gym.spaces.Dict(x=gym.spaces.Box(0, 9, (2,)), n=gym.spaces.Discrete(3))
    action_space = gym.spaces.Discrete(3)

    def observe(self) -> Any:
        return {"x": self.np_random.random(2, np.float32), "n": self.np_random.integers(3)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.observe(), {"action_mask": np.array([True, False, True])}

    def step(self, action: Any) -> Any:
        info = {"action_mask": np.arange(3) != self.np_random.integers(3)}
        return self.observe(), float(action), bool(self.np_random.random() < 0.1), False, info


class Frames(Masked):
    """So large that replay keeps each frame once."""

    observation_space = gym.spaces.Box(0, 255, (36, 36), np.uint8)

    def observe(self) -> Any:
        return self.np_random.integers(256, size=(36, 36), dtype=np.uint8)


def game(name: str) -> Any:
    """One of the tests' PettingZoo environments, with no count that outlasts an episode."""
    sys.path.append(str(TESTS))
    base: Any = getattr(importlib.import_module("support.agent_envs"), name)

    class Replayable(base):
        def begin(self, seed: int | None) -> None:
            super().begin(seed)
            self.label = self.steps = 0

    return Replayable


def logged_steps() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(61, 4))
    return {
        "obs": obs[:-1],
        "new_obs": obs[1:],
        "actions": rng.integers(2, size=60),
        "rewards": rng.normal(size=60),
        "terminateds": np.arange(60) % 7 == 6,
    }


@dataclasses.dataclass
class Case:
    algorithm: str
    env: Any = "CartPole-v1"
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    hooks: tuple[str, ...] = ()
    on_dataset: bool = False
    is_team: bool = False

    def policy(self, execution: str) -> Any:
        policy_class = hookrl.get_policy(self.algorithm)
        env = self.env() if callable(self.env) else gym.make(self.env.removeprefix("tensor/"))
        keys = policy_class.algorithm.Config()
        config = {key: value for key, value in SMALL.items() if key in keys}
        config |= {**self.config, "execution": execution}
        if not hasattr(env, "possible_agents"):
            return policy_class(env.observation_space, env.action_space, config, hooks=self.hooks)
        agents = hookrl.describe_agents(env)

        def policy_for(agent: str) -> Any:
            spaces = env.observation_space(agent), env.action_space(agent)
            return policy_class(*spaces, config, hooks=self.hooks, agents=agents)

        if self.is_team:
            return hookrl.Team({agent: policy_for(agent) for agent in agents})
        return policy_for(agents.ids[0])

    def data(self) -> Any:
        return logged_steps() if self.on_dataset else self.env


FILTERS = {"observation_filter": "MeanStdFilter", "normalize_rewards": True}
LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 4}
RAINBOW = {"noisy": True, "num_atoms": 5, "n_step": 3}
WRAPPING = {"replay_buffer_config": {"capacity": 50, "prioritized_replay": True}}
CASES = {
    "simple_q": Case("simple_q", config={"target_network_update_freq": 30}),
    "dqn": Case("dqn", config=RAINBOW | WRAPPING | FILTERS),
    "pqn": Case("pqn"),
    "a2c": Case("a2c", "tensor/CartPole-v1"),
    "ppo": Case("ppo", "Pendulum-v1", FILTERS),
    "impala": Case("impala"),
    "sac": Case("sac", "Pendulum-v1"),
    "td3": Case("td3", "Pendulum-v1"),
    "ddpg": Case("ddpg", "Pendulum-v1", {"exploration_config.type": "OrnsteinUhlenbeckNoise"}),
    "bc": Case("bc", on_dataset=True),
    "cql": Case("dqn", config=FILTERS, hooks=("cql",), on_dataset=True),
    "action_mask": Case("ppo", Masked, hooks=("action_mask",)),
    "munchausen": Case("simple_q", hooks=("munchausen",)),
    "reset": Case("simple_q", config={"extensions.reset.every": 3}, hooks=("reset",)),
    "rnd": Case("a2c", hooks=("rnd",)),
    "recurrent": Case("simple_q", config={**LSTM, "model.lstm_use_prev_action": True}),
    "frames": Case("simple_q", Frames, {"model.framestack": 2}),
    "turns": Case("dqn", game("DriftersInTurn"), LSTM),
    "qmix": Case("dqn", game("Drifters"), {"n_step": 2}, hooks=("qmix",)),
    "qmix_rollouts": Case("pqn", game("Drifters"), hooks=("qmix",)),
    "mappo": Case("ppo", game("Signal"), hooks=("central_critic",), is_team=True),
    "masac": Case("sac", game("Drifters"), hooks=("central_critic",)),
}


def weights_of(trained: Any) -> Weights:
    if not isinstance(trained, hookrl.Team):
        return dict(trained.get_weights())
    policies = trained.policies.items()
    return {f"{name}/{key}": x for name, each in policies for key, x in each.get_weights().items()}


def resumed(run: Path, env: Any = None) -> Weights:
    """The weights after some more steps of a copy of a run."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(run, Path(scratch) / "run")
        newest = max((copy / "checkpoints").glob("0*")) / "checkpoint.json"
        total = json.loads(newest.read_text())["session"]["timestep"] + STEPS
        return weights_of(hookrl.resume(copy, total, env=env).policy)


def results(name: str, folder: Path, records: bool) -> Iterator[tuple[str, Weights]]:
    if name == "stored":
        for run in sorted(STORED.glob("b0e1805/*/run")):
            yield f"stored {run.parent.name}", resumed(run)
        yield "stored format_1", resumed(STORED / "format_1/run")
        return
    case = CASES[name]
    for execution in ("stepwise", "fused"):
        policy = case.policy(execution)
        out = folder / name if records and execution == "fused" else None
        hookrl.train(policy, case.data(), STEPS, out=out, eval_every=0)
        yield f"{name} {execution}", weights_of(policy)
    for label, explore in (("evaluated", True), ("greedy", False)):
        played = hookrl.evaluate(policy, case.env, 5, explore=explore, max_episode_steps=500)
        yield f"{name} {label}", {"returns": np.float32(played.returns)}
    if records:
        hookrl.train(policy, case.data(), STEPS)
        yield f"{name} resumed", weights_of(policy)
    else:
        yield f"{name} resumed", resumed(folder / name, case.data())


def differing(weights: Weights, path: Path) -> list[str]:
    with np.load(path) as recorded:
        if list(recorded) != list(weights):
            return ["the names"]
        return [name for name in weights if weights[name].tobytes() != recorded[name].tobytes()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, "stored"], help="default: all")
    arguments = parser.parse_args()
    records, failures = arguments.action == "record", 0
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.cases:
        for label, weights in results(name, arguments.folder, records):
            path = arguments.folder / f"{label}.npz"
            if records:
                np.savez(path, **weights)
                print(f"{label}: recorded", flush=True)
            elif wrong := differing(weights, path):
                failures += 1
                print(f"{label}: DIFFERENT in {', '.join(wrong)}", flush=True)
            else:
                print(f"{label}: the same", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
