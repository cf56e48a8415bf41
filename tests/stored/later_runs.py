"""Small runs with what format 3 has added. It uses the public surface alone.

Usage: later_runs.py FOLDER

That writes each run with the weights that it had after going on for a while, and the folder of a
live system as a kill would leave it.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import hookrl
from stored.small_runs import MORE, NESTED, REPLAY, SMALL, STEPS, Mixed, dataset

UNIT = spaces.Box(0, 1, (1,))


class Varying(Mixed):
    observation_space = spaces.Dict(
        graph=spaces.Graph(UNIT, None), jobs=spaces.Sequence(UNIT, stack=True), word=spaces.Text(2)
    )

    def observe(self):
        nodes = self.np_random.random((2 + self.t % 2, 1), np.float32)
        graph = spaces.GraphInstance(nodes, None, np.array([[0, 1]]))
        return {"graph": graph, "jobs": nodes[1:], "word": "ab"[self.t % 2 :]}


ELEMENTS = {"model.element_size": 2, "model.element_layers": 1, "model.max_items": 3}
MEMORY = {"model.lstm_cell_size": 4, "model.max_seq_len": 2}
PLANNER = {"hiddens": [4], "latent_size": 8, "num_bins": 5, "iterations": 1, "horizon": 2}
# The algorithm and its extensions, its config, and its environment.
RUNS = {
    "demonstrations": (["dqn"], {}, lambda: gym.make("CartPole-v1")),
    "varying": (["ppo"], ELEMENTS, lambda: Varying(NESTED)),
    "gru": (["td3", "gru"], MEMORY, lambda: gym.make("Pendulum-v1")),
    "transformer": (
        ["simple_q", "transformer"],
        {**MEMORY, "extensions.transformer": {"window": 3, "heads": 1}},
        lambda: gym.make("CartPole-v1"),
    ),
    "simba": (
        ["simba"],
        {"actor_width": 4, "critic_width": 4, "num_atoms": 11},
        lambda: gym.make("Pendulum-v1"),
    ),
    "tdmpc2": (["tdmpc2"], PLANNER, lambda: gym.make("Pendulum-v1")),
}
ROLLOUTS = {"num_envs": 1, "rollout_fragment_length": 8, "num_epochs": 1, "minibatch_size": 4}


def compared_weights(policy):
    """As one vector, without the scales of targets, which a checkpoint may lack."""
    weights = (x for name, x in policy.get_weights().items() if "target_scales/" not in name)
    return np.concatenate([x.ravel() for x in weights if x.dtype.kind == "f"], dtype=float)


def write_runs(folder):
    for name, ((algorithm, *hooks), config, make_env) in RUNS.items():
        env, config = make_env(), SMALL | (ROLLOUTS if algorithm == "ppo" else REPLAY) | config
        policy_class = hookrl.get_policy(algorithm)
        policy = policy_class(env.observation_space, env.action_space, config, hooks=hooks)
        shown = {"demonstrations": dataset()} if name == "demonstrations" else {}
        run = folder / name / "run"
        hookrl.train(policy, make_env, STEPS, out=run, eval_every=0, report_every=STEPS, **shown)
        hookrl.train(policy, make_env, MORE)
        np.save(folder / name / "later_weights.npy", compared_weights(policy))


def write_live(folder):
    """An episode that paid 1 and 2, and an open one whose first decision waits for its reward."""
    policy = hookrl.get_policy("simple_q")(UNIT, spaces.Discrete(2), SMALL | REPLAY)
    with tempfile.TemporaryDirectory() as out, hookrl.Live(policy, out) as live:
        for reward in (1, 2):
            live.report(live.act([0.1 * reward], episode="ended").id, reward)
        live.end("ended", [0.3])
        waiting = live.act([0.4], episode="open")
        live.report(live.act([0.5], episode="open").id, 20)
        time.sleep(1)
        shutil.copytree(out, folder / "run")
    (folder / "waiting_id.txt").write_text(str(waiting.id))


if __name__ == "__main__":
    write_runs(Path(sys.argv[1], "format_3"))
    write_live(Path(sys.argv[1], "format_3_live"))
