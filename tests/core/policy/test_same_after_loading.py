"""A saved policy opens as the same policy, or not at all."""

import tempfile

import keras
import numpy as np
import pytest
import tree
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, BOX, BUILT_IN, EAGER, TWO, close, make, plugin, random_batch, told
from support.envs import Bandit


def outputs(policy, steps=3):
    """All that acting gives, along one episode."""
    policy.observation_space.seed(0)
    state, seen = None, []
    for explore in [False, True] * steps:
        obs = policy.observation_space.sample()
        info = {"action_mask": np.ones(policy.num_outputs, bool)}
        action, state, extra = policy.compute_single_action(obs, state, explore=explore, info=info)
        seen += tree.flatten([action, state, extra])
    return np.concatenate([np.ravel(each) for each in seen])


def assert_same_after_loading(policy, folder, **options):
    policy.save(folder)
    close(outputs(hookrl.load(folder, **options)), outputs(policy), atol=0)


@pytest.mark.parametrize(
    ("donor", "taker", "actions"),
    [("simple_q", "simple_q", TWO), ("bc", "ppo", TWO), ("bc", "ppo", spaces.Box(-1, 1, (1,)))],
)
def test_a_model_from_another_policy_is_made_again(tmp_path, donor, taker, actions):
    model = make(
        {**EAGER, "model.fcnet_activation": "relu"}, actions=actions, algorithm=donor
    ).model
    config = {**EAGER, "model.fcnet_activation": "tanh"}
    policy = make(config, actions=actions, algorithm=taker, existing_model=model)
    assert_same_after_loading(policy, tmp_path / "once")
    assert_same_after_loading(hookrl.load(tmp_path / "once"), tmp_path / "twice")


def own_model(activation="tanh", width=8):
    layers = keras.layers.Dense(width, activation), keras.layers.Dense(2)
    return keras.Sequential([keras.Input([2]), *layers])


@pytest.mark.parametrize("width", [8, 5], ids=["shaped like the config's", "another shape"])
def test_a_model_that_cannot_be_made_again_must_be_passed(tmp_path, width):
    policy = make({**EAGER, **AT_ONCE}, existing_model=own_model(width=width))
    env = Bandit(TWO, float, BOX)
    hookrl.train(policy, env, 2, out=tmp_path / "run")
    with pytest.raises(HookRLError, match=r"not the code that makes it.*existing_model=model"):
        hookrl.load(tmp_path / "run")
    with pytest.raises(HookRLError, match="would be another policy"):
        hookrl.load(tmp_path / "run", existing_model=own_model("relu", width))
    assert_same_after_loading(policy, tmp_path / "saved", existing_model=own_model(width=width))
    with told("New episodes start"):
        resumed = hookrl.resume(tmp_path / "run", 3, env=env, existing_model=own_model(width=width))
    assert resumed.steps == 1


def test_a_hook_that_now_makes_another_model_is_refused(tmp_path):
    policy = make(EAGER, [plugin(make_model=lambda: own_model())])
    assert_same_after_loading(policy, tmp_path, hooks=[plugin(make_model=lambda: own_model())])
    for keys in (None, {"lr": 0.5}):
        with pytest.raises(HookRLError, match="gives other outputs than the one that was saved"):
            hookrl.load(tmp_path, [plugin(make_model=lambda: own_model("relu"))], config=keys)


def test_a_key_may_change_the_model_that_a_hook_makes(tmp_path):
    hooks = [plugin(make_model=lambda policy: own_model(policy.config.model.fcnet_activation))]
    make({**EAGER, "model.fcnet_activation": "tanh"}, hooks).save(tmp_path)
    loaded = hookrl.load(tmp_path, hooks, config={"model.fcnet_activation": "relu"})
    assert loaded.model.layers[0].activation is keras.activations.relu


def test_a_shared_model_brings_the_statistics_of_its_inputs(tmp_path):
    filtered = {**EAGER, **AT_ONCE, "observation_filter": "MeanStdFilter"}
    donor, obs = make(filtered), np.float32([3, -4])
    hookrl.train(donor, Bandit(TWO, float, BOX), 4)
    taker = make(filtered, existing_model=donor.model)
    close(*(each.compute_single_action(obs)[2]["action_dist_inputs"] for each in (donor, taker)))
    make(EAGER, existing_model=make(EAGER).model).save(tmp_path)
    assert hookrl.load(tmp_path, existing_model=donor.model).model is donor.model


def test_a_team_is_not_saved_without_its_mapping(tmp_path):
    team = hookrl.Team({"x": make(EAGER), "y": make(EAGER)}, lambda agent: "y")
    with pytest.raises(HookRLError, match="Give the mapping as a dict"):
        team.save(tmp_path / "two")
    assert not (tmp_path / "two").exists()
    hookrl.Team({"y": team.policies["y"]}, lambda agent: "y").save(tmp_path / "one")
    assert list(hookrl.load(tmp_path / "one").compute_actions({"a": np.zeros(2)})) == ["a"]


OBSERVATIONS = [
    spaces.Box(-3, 9, (3,), np.float64),
    spaces.Box(0, 1000, (2,), np.int64),
    spaces.Box(0, 255, (2, 6, 6, 3), np.uint8),
    spaces.Box(0, 255, (1, 7, 6), np.uint8),
    spaces.Dict(z=spaces.Discrete(3, start=-1), a=spaces.Tuple([BOX, spaces.MultiBinary(2)])),
    spaces.Dict(some=spaces.Sequence(BOX), word=spaces.Text(3), one=spaces.OneOf([TWO])),
]
ACTIONS = [
    spaces.Discrete(3, start=1),
    spaces.Box(2, 10, (2,)),
    spaces.MultiDiscrete([2, 3]),
    spaces.Dict(pick=TWO, aim=spaces.Box(-1, 1, (1,))),
]
KEYS = {
    "model.fcnet_activation": ["relu", "gelu"],
    "model.fcnet_hiddens": [[4], [5, 3]],
    "model.fcnet_use_layernorm": [False, True],
    "model.framestack": [1, 2],
    "model.lstm_use_prev_action": [False, True],
    "normalize_rewards": [False, True],
    "noisy": [False, True],
    "num_atoms": [1, 3],
    "vf_share_layers": [False, True],
}
SHORT = {
    **AT_ONCE,
    "num_envs": 1,
    "rollout_fragment_length": 2,
    "num_epochs": 1,
    "train_batch_size": 4,
}


class Masked(Bandit):
    def action_masks(self):
        return np.ones(spaces.flatdim(self.action_space), bool)


@st.composite
def policies(draw, algorithm):
    kind = hookrl.get_policy(algorithm).algorithm
    obs = draw(st.sampled_from(OBSERVATIONS))
    actions = draw(
        st.sampled_from([x for x in ACTIONS if isinstance(x, kind.action_spaces or spaces.Space)])
    )
    keys = {key: draw(st.sampled_from(values)) for key, values in KEYS.items()} | SHORT
    config = {key: value for key, value in keys.items() if key.split(".")[0] in kind.Config()}
    if obs.dtype != np.uint8 and draw(st.booleans()):
        config["observation_filter"] = "MeanStdFilter"
    if "horizon" not in kind.Config() and draw(st.booleans()):
        config["model"] = {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 2}
    if algorithm == "crossq":
        config |= {"model.fcnet_use_layernorm": False, "critic_hiddens": [4]}
    if algorithm == "simba":
        config |= {"num_atoms": 3, "v_max": 8, "critic_width": 4}
    has_targets, is_discrete = "tau" in kind.Config(), isinstance(actions, spaces.Discrete)
    fitting = {
        "reset": True,
        "rnd": not kind.needs_dataset,
        "cql": has_targets,
        "munchausen": kind.target_network and is_discrete,
        "action_mask": is_discrete and not kind.needs_dataset,
    }
    hooks = [name for name, fits in fitting.items() if fits and draw(st.booleans())]
    return make({**config, **EAGER}, hooks, obs, actions, algorithm)


def check_round_trip(policy):
    env = Masked(policy.action_space, lambda action: 1.0, policy.observation_space)
    before = policy.get_weights(flat=True)
    hookrl.train(policy, random_batch(policy) if policy.algorithm.needs_dataset else env, 4)
    assert (policy.get_weights(flat=True) != before).any()
    with tempfile.TemporaryDirectory() as folder:
        assert_same_after_loading(policy, folder)


ALGORITHMS = sorted(BUILT_IN["hookrl.algorithms"])


@pytest.mark.slow
@settings(max_examples=4)
@given(st.sampled_from(ALGORITHMS).flatmap(policies))
def test_any_policy_gives_the_same_outputs_after_loading(policy):
    check_round_trip(policy)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=8)
@given(data=st.data())
def test_many_more_policies_give_the_same_outputs_after_loading(algorithm, data):
    check_round_trip(data.draw(policies(algorithm)))
