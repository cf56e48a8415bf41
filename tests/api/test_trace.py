import csv

import numpy as np
import pytest

import hookrl
from hookrl._cli.main import main
from support import EAGER, close, make
from support.inside import dataset_columns

PLANT = """
import gymnasium as gym
import numpy as np


class Plant(gym.Env):
    observation_space = gym.spaces.Dict(
        price=gym.spaces.Box(0, 99, (1,)),
        rooms=gym.spaces.Box(0, 99, (2,)),
        pump2=gym.spaces.Discrete(4),
    )

    def __init__(self, box=False):
        self.action_space = gym.spaces.Box(0, 10, ()) if box else gym.spaces.Discrete(2, start=5)

    def observe(self):
        t = self.t
        return {"price": np.float32([t / 3]), "rooms": np.float32([20, t]), "pump2": t}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), False, self.t == 3, {}


def rule(obs):
    return 6
"""


@pytest.fixture
def traced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plant.py").write_text(PLANT)
    exec(PLANT, names := {})

    def trace(algorithm, *flags, box=False, **keys):
        policy = make(EAGER | keys, env=names["Plant"](box), algorithm=algorithm)
        policy.save("saved")
        command = [
            "eval",
            "saved",
            "--env=plant.py:Plant",
            f"--env-kwargs=box={box}",
            "--episodes=2",
        ]
        assert main([*command, "--trace=trace.csv", *flags]) == 0
        with open("trace.csv") as file:
            return (
                policy,
                list(csv.DictReader(file)),
                hookrl.collect(policy, names["Plant"](box), 2),
            )

    return trace


def test_a_trace_is_a_dataset_with_the_values_that_the_policy_acted_on(traced):
    policy, rows, steps = traced("dqn", **{"model.framestack": 2})
    np.testing.assert_equal(
        *(dataset_columns(policy, hookrl.read_dataset(x)) for x in ("trace.csv", steps))
    )
    state = None
    for t in range(3):
        obs = {name: column[t] for name, column in steps["obs"].items()}
        _, state, extra = policy.compute_single_action(obs, state, explore=False)
        close(float(rows[t]["value"]), extra["q_values"].max())


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "has_value"), [("ppo", True), ("sac", True), ("bc", False)])
def test_the_baseline_is_drawn_beside_the_policy_under_the_names_of_the_parts(
    traced, algorithm, has_value
):
    _, rows, _ = traced(algorithm, "--baseline=plant.py:rule", box=algorithm != "sac")
    assert [(x["player"], bool(x["value"])) for x in rows[::6]] == [
        ("policy", has_value),
        ("baseline", False),
    ]
    panels = {axes.get_title("left"): axes for axes in hookrl.plot("trace.csv").axes}
    assert {"obs/price", "obs/rooms_0", "obs/rooms_1", "actions"} <= panels.keys()
    assert ("value" in panels) == has_value
    assert panels["return so far"].lines[1].get_ydata().tolist() == [6, 12, 18]
    assert main(["plot", "trace.csv", "--out=trace.png"]) == 0
