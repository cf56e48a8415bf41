"""`central_critic`, `qmix`, `self_play` and `agent_id`; and every other plugin among agents."""

import runpy

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import ParallelEnv

import hookrl
from hookrl.plugins.qmix import Mixer
from support import (
    AMONG_AGENTS,
    EAGER,
    ROOT,
    Seen,
    assert_same_weights,
    close,
    constant_outputs,
    make,
    plugin,
)
from support.agent_envs import Drifters, DriftersInTurn, Signal, policy_for, team_for, team_weights

ONE_UPDATE = {**EAGER, "num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 1}
TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"


class Pair(ParallelEnv):
    """Episodes of three steps, in which `x` is paid 1 and `y` 3. Only the state shows the step."""

    possible_agents = ("x", "y")
    state_space = spaces.Box(0, 3, (1,))

    def __init__(self, actions=None):
        self.actions = actions or spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return self.actions

    def state(self):
        return np.array([self.steps])

    def both(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["x", "y"], 0
        return self.both(np.ones(1, np.float32)), self.both({})

    def rewards(self, actions):
        return {"x": 1.0, "y": 3.0}

    def step(self, actions):
        self.steps += 1
        self.agents = self.agents if self.steps < 3 else []
        obs, ended = self.both(np.ones(1, np.float32)), self.both(not self.agents)
        return obs, self.rewards(actions), ended, self.both(False), self.both({})


def continuous_pair():
    return Pair(spaces.Box(0, 4, (1,), np.float32))


def always(action):
    def action_sampler_fn(obs_batch):
        return tf.fill(tf.shape(obs_batch)[:1], action), None, None, None

    return plugin("Always", action_sampler_fn=action_sampler_fn)


def test_the_loss_of_vdn_is_that_of_the_summed_values():
    def member(values, action):
        config = {**ONE_UPDATE, "gamma": 0.5, "lr": 0.0, "extensions.qmix.mixer": "vdn"}
        return policy_for(Pair, None, config, ["qmix", constant_outputs(values), always(action)])

    team = hookrl.Team({"x": member([1, 2], 0), "y": member([10, 30], 1)})
    last = hookrl.train(team, Pair, 1).metrics[-1]
    # Q = 1 + 30. The target is the mean reward 2, and half of 2 + 30.
    for name in "xy":
        assert last[f"policies/{name}/mean_q"] == 31
        assert last[f"policies/{name}/loss"] == 0.5 * (31 - 18) ** 2


def test_the_mixer_is_the_papers_two_layers_with_weights_that_are_never_negative():
    mixer, values, state = Mixer(agents=2, width=1), tf.constant([[1.0, -4.0]]), tf.ones([1, 1])
    mixer(values, state)
    mixer.weights_1.set_weights([np.array([[-2.0, 1.0]]), np.zeros(2)])
    mixer.bias_1.set_weights([np.ones((1, 1)), np.zeros(1)])
    mixer.weights_2.set_weights([np.full((1, 1), -3.0), np.zeros(1)])
    mixer.bias_2.set_weights([np.ones((1, 1)), np.ones(1), np.full((1, 1), 5.0), np.zeros(1)])
    # elu(2 · 1 + 1 · −4 + 1) · 3 + relu(1 + 1) · 5
    close(mixer(values, state), [(np.exp(-1) - 1) * 3 + 10])


def test_the_teams_target_keeps_the_return_scale_of_its_last_move():
    def stats_fn(outputs):
        return {"target": tf.reduce_max(outputs["q_values"] - outputs["td_error"])}

    def scale_to(value):
        policy.set_weights({**policy.get_weights(), "reward_filter/4/std": np.float32(value)})

    config = {**ONE_UPDATE, "gamma": 0.5, "lr": 0.0, "normalize_rewards": True}
    config["extensions.qmix.mixing_embed_dim"] = 1
    hooks = ["qmix", constant_outputs([0, 0]), plugin(stats_fn=stats_fn)]
    policy = policy_for(Pair, None, config, hooks)
    hookrl.train(policy, Pair, 6)
    for weight in policy.tracked["mixer"].weights:  # It then gives two scales in any state.
        weight.assign(np.full(weight.shape, weight.name == "bias", np.float32))
    scale_to(10)
    policy.update_target()
    scale_to(30)
    last = hookrl.train(policy, Pair, 1).metrics[-1]
    close([last["mean_q"], last["target"]], [2 * 30, 2 + 0.5 * 2 * 10])


def test_pqn_mixes_before_it_sums_its_returns():
    seen = Seen("value_targets", "t")
    config = {**EAGER, "num_envs": 1, "rollout_fragment_length": 3, "num_epochs": 1}
    config |= {"gamma": 1.0, "lambda_": 0.5, "extensions.qmix.mixer": "vdn"}
    policy = policy_for(Pair, None, config, ["qmix", constant_outputs([0, 5]), seen], "pqn")
    hookrl.train(policy, Pair, 3)
    # The team's value is 10, and its reward 2: G₂ = 2, G₁ = 2 + (10 + 2)/2, G₀ = 2 + (10 + 8)/2.
    (batch,) = seen.batches
    close(batch["value_targets"], np.array([11, 8, 2])[batch["t"]])


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "expected"), [("vdn", 7), ("qmix", 8)])
def test_the_two_step_game(mixer, expected):
    assert runpy.run_path(str(ROOT / "examples/two_step_game.py"))["score"](mixer) == expected


@pytest.mark.slow
def test_a_central_value_function_learns_what_only_the_state_shows():
    seen = Seen("vf_preds", "t", "agent_index")
    config = {"lr": 0.02, "gamma": 1.0, "lambda_": 1.0, "rollout_fragment_length": 3}
    config["model.fcnet_hiddens"] = [32]
    policy = policy_for(Pair, None, config, ["central_critic", seen], "a2c")
    hookrl.train(policy, Pair, 15_000)
    batch = seen.batches[-1]
    close(batch["vf_preds"], (3 - batch["t"]) * (1 + 2 * batch["agent_index"]), atol=0.5)
    policy.compute_single_action(np.ones(1, np.float32))  # The actor needs no state.


def test_a_central_q_function_gets_the_others_actions_and_their_targets_next_ones():
    seen = Seen("other_actions", "new_other_actions", "terminateds")
    config = {**ONE_UPDATE, "exploration_config.random_timesteps": 0, "train_batch_size": 16}
    learner = policy_for(continuous_pair, None, config, ["central_critic", seen], "ddpg")
    frozen = policy_for(
        continuous_pair,
        None,
        {"exploration_config.random_timesteps": 0, "exploration_config.stddev": 0.0},
        [constant_outputs([0.5])],
        "td3",
    )
    frozen.target_model.set_weights([np.zeros((1, 1)), np.array([-1.0])])
    hookrl.train(
        hookrl.Team({"x": learner, "y": frozen}, policies_to_train=["x"]), continuous_pair, 3
    )
    batch = seen.batches[-1]
    close(batch["other_actions"], [[0, np.tanh(0.5)]] * 16)
    close(batch["new_other_actions"][:, 1], np.where(batch["terminateds"], 0, np.tanh(-1)))
    assert 0 < batch["terminateds"].sum() < 16


class Matching(Pair):
    """Each is paid for the other's action, which only a central critic can see."""

    def rewards(self, actions):
        return {"x": 4.0 * actions["y"], "y": 4.0 * actions["x"]}


@pytest.mark.slow
def test_a_central_q_function_explains_what_a_lone_one_cannot():
    def error(hooks):
        config = {"gamma": 0.0, "lr": 0.01, "train_batch_size": 32}
        config["num_steps_sampled_before_learning_starts"] = 100
        return hookrl.train(
            policy_for(Matching, None, config, hooks, "sac"), Matching, 800
        ).metrics[-1]["loss"]

    # Two critics, each with half the variance of a reward that is 0 or 4.
    assert error(["central_critic"]) < 0.1 and error([]) > 3


class Marked:
    """Shows which weights acted: action 0 until the first update, and 1 from then on."""

    @hookrl.hookimpl
    def apply_gradients_fn(self, policy):
        policy.model.weights[1].assign([0.0, 50.0])


@pytest.mark.slow
def test_self_play_gives_one_seat_to_the_policy_and_learns_only_from_its_own_steps():
    seen = Seen("actions", "valid", "agent_index", "env_eps_id")
    config = {"num_envs": 4, "rollout_fragment_length": 3, "extensions.self_play.save_every": 20}
    config |= {"extensions.self_play.swap_every": 20, "extensions.self_play.pool_size": 1}
    hooks = ["self_play", constant_outputs([50, 0]), Marked(), seen]
    policy = policy_for(Pair, None, config, hooks, "a2c")
    metrics = hookrl.train(policy, Pair, 12 * 24, report_every=12).metrics
    early = {name: np.concatenate([x[name] for x in seen.batches[1:20]]) for name in seen.names}
    assert (early["actions"] == early["valid"]).all()
    assert 0.2 < np.mean(~early["valid"]) < 0.3 and set(early["agent_index"][~early["valid"]]) == {
        0,
        1,
    }
    for episode in set(early["env_eps_id"]):
        assert early["valid"][early["env_eps_id"] == episode].mean() in (0.5, 1)
    # By now the pool's one entry is the trained policy.
    assert all(batch["actions"].all() for batch in seen.batches[20:])
    assert metrics[-1]["win_rate"] == 1  # Every last reward is above 0.
    assert policy.compute_actions(np.ones((8, 1), np.float32))[0].all()


@pytest.mark.slow
def test_self_play_learns_tic_tac_toe():
    config = {"model.fcnet_hiddens": [64, 64], "num_envs": 4, "rollout_fragment_length": 1}
    policy = policy_for(TIC_TAC_TOE, None, config, ["action_mask", "self_play"], "dqn")
    assert 0 < hookrl.train(policy, TIC_TAC_TOE, 40_000).metrics[-1]["win_rate"] < 1
    assert hookrl.evaluate(policy, TIC_TAC_TOE, 200, against="random").outcomes["wins"] > 140


def test_agent_id_lets_one_policy_tell_its_agents_apart():
    policy = policy_for(Pair, hooks=["agent_id"])
    obs = np.ones(1, np.float32)
    values = [
        policy.compute_single_action(obs, info={"agent_index": i})[2]["q_values"] for i in (0, 1)
    ]
    assert (values[0] != values[1]).any()
    with pytest.raises(hookrl.HookRLError, match="agent_index"):
        policy.compute_single_action(obs)


REFUSED = [
    ("qmix needs simple_q", Pair, "sac", "qmix", {}),
    ("qmix needs simple_q", Pair, "dqn", "qmix", {"num_atoms": 5}),
    ("at the same time", DriftersInTurn, "dqn", "qmix", {}),
    ("at the same time", DriftersInTurn, "sac", "central_critic", {}),
    ("For Q-learners there is qmix", Pair, "dqn", "central_critic", {}),
    ("vf_share_layers", Pair, "ppo", "central_critic", {"vf_share_layers": True}),
]


@pytest.mark.parametrize(("message", "env", "algorithm", "extension", "config"), REFUSED)
def test_what_makes_no_sense_is_refused(message, env, algorithm, extension, config):
    with pytest.raises(hookrl.HookRLError, match=message):
        policy_for(env, None, config, [extension], algorithm)


@pytest.mark.parametrize("extension", AMONG_AGENTS)
def test_each_needs_to_know_the_agents(extension):
    with pytest.raises(hookrl.HookRLError, match=f"{extension} needs a PettingZoo"):
        make(hooks=[extension])


class Steering(Drifters):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (), np.float32)


LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 4}
COMBINATIONS = [
    ("ppo", DriftersInTurn, ["self_play", "central_critic", "agent_id"], LSTM),
    ("impala", Drifters, ["rnd"], {}),
    ("pqn", Signal, ["qmix"], {}),
    (
        "dqn",
        Drifters,
        ["qmix", "agent_id"],
        {**LSTM, "n_step": 2, "replay_buffer_config.replay_burn_in": 2},
    ),
    (
        "dqn",
        DriftersInTurn,
        ["munchausen", "reset", "self_play"],
        {"replay_buffer_config.prioritized_replay": True, "noisy": True},
    ),
    ("sac", Signal, ["central_critic", "droq"], {}),
    ("sac", Steering, ["central_critic"], LSTM),
    ("td3", Steering, ["central_critic"], {"model.framestack": 2}),
    ("tqc", Steering, ["central_critic"], {}),
    ("crossq", Steering, ["central_critic"], {"critic_hiddens": [8]}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env", "hooks", "config"), COMBINATIONS)
def test_plugins_train_fused_among_agents_and_come_back(tmp_path, algorithm, env, hooks, config):
    config = {**config, "num_envs": 2, "rollout_fragment_length": 8}
    if issubclass(hookrl.get_policy(algorithm).algorithm.source, hookrl.Replay):
        config |= {"num_steps_sampled_before_learning_starts": 0, "train_batch_size": 16}
    if env is Signal:
        trained = team_for(env, config, hooks, algorithm)
    else:
        trained = policy_for(env, None, config, hooks, algorithm)
    before = team_weights(trained)
    result = hookrl.train(trained, env, 200, out=tmp_path, report_every=200, eval_every=200)
    losses = [x for name, x in result.metrics[-1].items() if name.endswith("loss")]
    assert result.execution == "fused" and losses and np.isfinite(losses).all()
    assert not any(x for name, x in result.metrics[-1].items() if name.endswith("skipped_updates"))
    assert any((x != before[name]).any() for name, x in team_weights(trained).items())
    assert_same_weights(team_weights(hookrl.load(tmp_path)), team_weights(trained))
