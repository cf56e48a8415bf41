import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError, ReplayConfig
from hookrl.core.ops.transforms import schedule_value
from support import close, make


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gama": 0.9}, "no config key gama. Did you mean gamma"),
        ({"model": {"fcnet_hidden": [1]}}, "model.fcnet_hidden. Did you mean fcnet_hiddens"),
        ({"use_lstm": True}, "Did you mean model.use_lstm"),
        ({"learning_rate": 1}, "Stable-Baselines3's learning_rate, write lr"),
        ({"framework": "tf2"}, "always runs on TensorFlow"),
        ({"gamma": 1.1}, "gamma must be at most 1"),
        ({"lr": "fast"}, "lr must be a number, got 'fast'"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"n_step": 1.5}, "n_step must be a whole number"),
        ({"n_step": True}, "n_step must be a whole number"),
        ({"model.fcnet_hiddens": [8, 0]}, "fcnet_hiddens must be at least 1"),
        ({"execution": "fuse"}, "Did you mean fused"),
        ({"model": 3}, "model must be a mapping"),
        ({"lr_schedule": [[5, 1], [5, 0]]}, "rising timesteps"),
        ({"exploration_config.temperature": 2}, "no effect with the type StochasticSampling"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(HookRLError, match=message):
        ReplayConfig(values)


@pytest.mark.parametrize(
    ("key", "switch"),
    [
        ("model.lstm_cell_size", "model.use_lstm"),
        ("model.max_seq_len", "a recurrent model"),
        ("replay_buffer_config.prioritized_replay_beta", "replay_buffer_config.prioritized_replay"),
        ("v_max", "num_atoms"),
    ],
)
def test_a_key_whose_switch_is_off_gives_a_warning(key, switch):
    with pytest.warns(RuntimeWarning, match=f"{key} has no effect without {switch}"):
        make({key: 1}, algorithm="dqn")


def test_a_key_that_another_overrides_gives_a_warning():
    with pytest.warns(RuntimeWarning) as caught:
        make({"lr": 1, "lr_schedule": 2, "grad_clip": None, "grad_clip_by": "value"})
    assert [str(each.message) for each in caught if each.category is hookrl.HookRLWarning] == [
        "lr has no effect beside lr_schedule.",
        "grad_clip_by has no effect without grad_clip.",
    ]


def test_numbers_are_what_the_user_meant():
    config = ReplayConfig(
        {"lr": "1e-3", "train_batch_size": "1e2", "gamma": 1, "seed": np.int64(3)}
    )
    assert (config.lr, config.train_batch_size, config["gamma"], config.seed) == (1e-3, 100, 1, 3)
    assert config.replace({"replay_buffer_config.capacity": "100_000"}) == config


def test_is_immutable_and_compares_by_value():
    config = ReplayConfig(model={"fcnet_hiddens": [4]})
    with pytest.raises(HookRLError, match="immutable"):
        config.lr = 1
    assert config.model.fcnet_hiddens == (4,)
    assert config == ReplayConfig({"model.fcnet_hiddens": (4,)}) != ReplayConfig()
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_subclass_changes_a_default_and_keeps_its_range():
    class Mine(ReplayConfig):
        gamma = 0.5
        coef: float = hookrl.option(2, "Scale.", minimum=0)

    assert (Mine().gamma, Mine().coef, ReplayConfig().gamma) == (0.5, 2.0, 0.99)
    with pytest.raises(HookRLError, match="at most 1"):
        Mine(gamma=2)


@given(st.floats(0, 1), st.lists(st.integers(1, 9)), st.integers(1, 10**9), st.booleans())
def test_round_trips_through_plain_values(gamma, hiddens, end, exponential):
    kind = "exponential" if exponential else "linear"
    schedule = {"type": kind, "initial": 1, "final": 0.1, "timesteps": end}
    config = ReplayConfig(gamma=gamma, model={"fcnet_hiddens": hiddens}, lr_schedule=schedule)
    assert ReplayConfig(config.to_dict()).lr_schedule == config.lr_schedule
    assert ReplayConfig(config.to_dict()) == config


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (0.3, [0.3, 0.3, 0.3, 0.3, 0.3]),
        ({"type": "linear", "initial": 1, "final": 0, "timesteps": 20}, [1, 0.75, 0.5, 0, 0]),
        ([[5, 2], [10, 4], [30, 0]], [2, 2, 4, 2, 0]),
        ({"type": "exponential", "initial": 16, "final": 1, "timesteps": 20}, [16, 8, 4, 1, 1]),
    ],
)
def test_schedules(written, expected):
    schedule = ReplayConfig(lr_schedule=written).lr_schedule
    close([schedule_value(schedule, t) for t in (0, 5, 10, 20, 10**10)], expected)
