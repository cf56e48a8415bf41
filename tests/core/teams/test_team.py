"""A team as users build, train, play, save and resume it."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import hookrl
from support import EAGER, assert_same_weights, make, plugin, told, without_updates
from support.agent_envs import Drifters, DriftersInTurn, Signal, policy_for, team_for, team_weights

SOON = {"num_steps_sampled_before_learning_starts": 8}
TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"


@pytest.mark.slow
def test_a_team_mixes_algorithms_and_spaces_and_learns_to_talk(tmp_path):
    heard = []
    hook = plugin(on_episode_end=lambda episode: heard.append(episode))
    speaker = policy_for(
        Signal, "speaker", {"lr": 0.01, "rollout_fragment_length": 8}, [hook], "a2c"
    )
    listener = policy_for(
        Signal, "listener", {"lr": 0.01, "gamma": 0.0, "rollout_fragment_length": 1}
    )
    team = hookrl.Team({"speaker": speaker, "listener": listener})
    with told("'listener' has num_envs=1, and its team runs 8 copies"):
        result = hookrl.train(team, Signal, 16_000, out=tmp_path, eval_every=8000)
    played = hookrl.evaluate(team, Signal, episodes=20)
    assert played.mean_return == 1 and played.agent_returns == {"speaker": 1, "listener": 1}
    assert result.policy is team and result.execution == "fused"

    # The team runs the 8 copies that a2c asks for.
    assert {(x.agent, x.env_index) for x in heard} == {("speaker", copy) for copy in range(8)}
    last = result.metrics[-1]
    assert last["timestep"] == last["policies/listener/timestep"] == 16_000
    assert last["episodes"] == len(heard) == 8000
    assert last["policies/speaker/num_grad_updates"] == 16_000 / 64
    assert last["agents/listener/eval_return_mean"] == last["eval_return_mean"] == 1
    assert {"policies/speaker/entropy", "policies/listener/mean_q"} <= set(last)
    assert hookrl.evaluate(hookrl.load(tmp_path, [hook], best=True), Signal).mean_return == 1

    env = Signal()
    observations, _ = env.reset(seed=0)
    while env.agents:
        observations, rewards, *_ = env.step(team.compute_actions(observations, explore=False))
    assert rewards["listener"] == 1


def test_a_policy_outside_policies_to_train_does_not_move():
    config = {**SOON, **EAGER, "observation_filter": "MeanStdFilter", "normalize_rewards": True}
    policies = {name: policy_for(Drifters, config=config) for name in ("learns", "frozen")}
    before = {name: policy.get_weights() for name, policy in policies.items()}
    team = hookrl.Team(policies, lambda x: "learns" if x < "c" else "frozen", ["learns"])
    hookrl.train(team, Drifters, 24)
    assert_same_weights(policies["frozen"], before["frozen"])
    moved = [
        n for n, x in policies["learns"].get_weights().items() if (x != before["learns"][n]).any()
    ]
    assert {"model", "observation_filter", "reward_filter"} <= {n.split("/")[0] for n in moved}
    assert policies["frozen"].global_timestep > 0 == policies["frozen"].num_grad_updates


@without_updates
def test_teammates_with_one_seed_do_not_explore_in_step():
    taken = []

    class Watched(Drifters):
        def step(self, actions):
            taken.append(actions)
            return super().step(actions)

    hookrl.train(team_for(Drifters, EAGER), Watched(join=1, end=0), 8)
    assert any(len(set(actions.values())) > 1 for actions in taken)


def forgetful(kind):
    """Nothing but its generator lasts from one episode to the next."""

    class Forgetful(kind):
        def begin(self, seed):
            super().begin(seed)
            self.label = self.steps = 0

    return Forgetful


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [*map(forgetful, [DriftersInTurn, Drifters]), "mpe2:mpe/simple_spread-v4"]
)
def test_a_team_that_was_cut_off_resumes_bit_for_bit(tmp_path, env):
    first, *_ = hookrl.describe_agents(env)

    def new_team():
        memory = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3}
        rollouts = {"num_envs": 2, "rollout_fragment_length": 6}
        if not isinstance(env, str):
            rollouts |= memory
        policies = {
            "one": policy_for(env, None, rollouts, ["central_critic"], "a2c"),
            "the/rest": policy_for(env, None, {**SOON, "n_step": 2, "num_envs": 2}),
        }
        return hookrl.Team(policies, lambda agent: "one" if agent == first else "the/rest")

    whole = new_team()
    expected = hookrl.train(whole, env, 240, report_every=10).metrics[-1]
    hookrl.train(new_team(), env, 110, out=tmp_path, report_every=10, eval_every=0)
    resumed = hookrl.resume(tmp_path, 240, env=None if isinstance(env, str) else env)
    assert_same_weights(team_weights(resumed.policy), team_weights(whole))
    for name in expected.keys() - {"steps_per_second"}:
        np.testing.assert_equal(resumed.metrics[-1][name], expected[name], name)


def test_a_saved_team_has_its_mapping_its_frozen_policies_and_its_shared_model(tmp_path):
    first = policy_for(Drifters, config={"seed": 1})
    agents = first.agents
    second = make({}, [], first.observation_space, first.action_space, existing_model=first.model)
    team = hookrl.Team({"x": first, "y": second}, lambda each: "x" if each < "c" else "y", ["y"])
    team.save(tmp_path)
    loaded = hookrl.load(tmp_path)
    assert_same_weights(team_weights(loaded), team_weights(team))
    assert loaded.policies["x"].model is loaded.policies["y"].model
    assert loaded.policies["x"].agents == agents and loaded.policies["y"].agents is None
    loaded.compute_actions({"b": np.zeros(4), "c": np.zeros(4), "d": np.zeros(4)})
    assert [x.global_timestep for x in loaded.policies.values()] == [1, 2]


def test_states_carry_each_agents_memory():
    team = team_for(Signal, {"model.framestack": 2})
    observations, states = {"listener": np.ones(3, np.float32)}, {}
    team.compute_actions(observations, states)
    assert (states["listener"][0] == 1).all()
    with pytest.raises(hookrl.HookRLError, match=r"'listener' has memory.*states"):
        team.compute_actions(observations)


@pytest.mark.slow
def test_each_policy_is_exported_under_its_name_and_without_the_state(tmp_path):
    policy = policy_for(Drifters, None, {}, ["central_critic"], "ppo")
    team = hookrl.Team({"../up": policy, "ids": policy_for(Drifters, hooks=["agent_id"])})
    written = team.export(tmp_path / "out", "onnx")
    assert sorted(written) == sorted((tmp_path / "out").iterdir())
    assert list(map(list, written.values())) == [["obs"], ["obs", "info_agent_index"]]


def centre_first():
    """Takes the centre, and else the first free square."""

    def action_sampler_fn(obs_batch):
        return (
            tf.argmax(obs_batch["action_mask"] * [1, 1, 1, 1, 2, 1, 1, 1, 1], 1),
            None,
            None,
            None,
        )

    return plugin(action_sampler_fn=action_sampler_fn)


def test_against_an_opponent_a_policy_plays_both_seats():
    def first_free_square(obs_batch):
        return tf.argmax(obs_batch["action_mask"], 1), None, None, None

    centre = policy_for(TIC_TAC_TOE, hooks=["action_mask", centre_first()])
    plain = policy_for(
        TIC_TAC_TOE, hooks=["action_mask", plugin(action_sampler_fn=first_free_square)]
    )
    # Moving first, 4 0 1 2 3 5 6 7 8 is a draw. Moving second, 0 4 1 2 3 5 6 loses.
    result = hookrl.evaluate(centre, TIC_TAC_TOE, 5, against=plain)
    assert result.outcomes == {"wins": 0, "draws": 3, "losses": 2}
    assert result.agent_returns == {"player_1": 0, "player_2": -1}
    assert result.lengths == [9, 9, 9, 7, 7]

    at_random = [hookrl.evaluate(centre, TIC_TAC_TOE, 40, against="random") for _ in range(2)]
    assert at_random[0] == at_random[1] and min(at_random[0].lengths) >= 5  # No move was illegal.
    wins, _, losses = at_random[0].outcomes.values()
    assert wins > 10 and wins - losses == sum(at_random[0].returns)


def test_an_episode_that_is_cut_on_request_is_told():
    with told("had not ended after 5 steps"):
        result = hookrl.evaluate(
            policy_for(Drifters), lambda: Drifters(end=0), 2, max_episode_steps=5
        )
    assert result.lengths == [5, 5]


@without_updates
def test_hooks_reach_the_copies_and_a_dropped_team_is_freed():
    def on_train_start(envs):
        envs.set_attr("never", [("a",), ("b",)])
        assert envs.get_attr("never") == (("a",), ("b",))

    team = team_for(Drifters, {**EAGER, "num_envs": 2}, [plugin(on_train_start=on_train_start)])
    hookrl.train(team, Drifters, 2)
    references = [weakref.ref(policy) for policy in team.policies.values()]
    del team
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_a_schedule_counts_the_steps_of_all_agents_that_share_it():
    config = {**EAGER, **SOON, "lr_schedule": [[0, 0.1], [20, 0]]}
    policy, env = policy_for(Drifters, config=config), Drifters(join=1, end=0)
    hookrl.train(policy, env, 5)
    assert policy.global_timestep == 20
    with pytest.raises(hookrl.HookRLError, match="8 of the steps up to 28 would change no weight"):
        hookrl.train(policy, env, 2)


def shared(config=None, env=Signal, **more):
    return policy_for(env, config=config, **more)


MISTAKES = {
    "'speaker' and 'listener' cannot share.*Team": lambda: hookrl.train(shared(), Signal, 1),
    "its agent 'a' has": lambda: hookrl.evaluate(shared(), Drifters),
    "No policy is mapped to the agent 'a'": lambda: hookrl.train(team_for(Signal), Drifters, 1),
    "mapped to 'speakr'.*Did you mean speaker": lambda: team_for(
        Signal, policy_mapping_fn={"x": "speakr"}
    ),
    "policies_to_train has 'x'": lambda: team_for(Signal, policies_to_train=["x"]),
    "must be a list": lambda: team_for(Signal, policies_to_train="speaker"),
    "No agent has a policy that": lambda: hookrl.train(
        team_for(Signal, policies_to_train=[]), Signal, 1
    ),
    "are the same policy": lambda: hookrl.Team(dict.fromkeys("xy", shared())),
    "A Team needs a PettingZoo": lambda: hookrl.train(team_for(Signal), "CartPole-v1", 1),
    "takes a PettingZoo environment": lambda: hookrl.describe_agents("CartPole-v1"),
    "must come from hookrl.describe_agents": lambda: make(agents=["a"]),
    "None of the agents": lambda: make(agents=hookrl.describe_agents(Signal)),
    "num_envs is 3": lambda: hookrl.train(shared({"num_envs": 3}, Drifters), Drifters(), 1),
    "An opponent needs a PettingZoo": lambda: hookrl.evaluate(
        make(), "CartPole-v1", against="random"
    ),
    "Did you mean classic/tictactoe-v3": lambda: hookrl.describe_agents(
        "pettingzoo:classic/tictactoe"
    ),
    "was built for agents that act at the same time": lambda: hookrl.evaluate(
        shared(env=Drifters, hooks=["agent_id"]), DriftersInTurn
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(hookrl.HookRLError, match=message):
        MISTAKES[message]()


class Faulty(Drifters):
    def __init__(self, change):
        super().__init__(join=1, end=0)
        self.change = change

    def step(self, actions):
        result = super().step(actions)
        return self.change(self, *result) or result


FAULTS = {
    "no observation for the agent 'b'": lambda env, obs, *rest: obs.pop("b") is None,
    "no reward for the agent 'b'": lambda env, obs, rewards, *rest: rewards.pop("b") is None,
    "For the agent 'b'.*shape": lambda env, obs, *rest: obs.update(b=np.zeros(5)),
    "reward is NaN": lambda env, obs, rewards, *rest: rewards.update(d=np.nan),
    "'b' left env.agents": lambda env, *rest: env.agents.remove("b"),
    "'b' was terminated.*still in env.agents": lambda env, obs, r, ends, *rest: ends.update(b=True),
    "'b': terminated .* one bool": lambda env, obs, r, ends, *rest: ends.update(b="no"),
    "each as a dict by agent": lambda env, *result: result[:4],
}


@without_updates
def test_a_fault_of_the_environment_is_named_and_training_can_go_on():
    policies = {name: policy_for(Drifters, config=EAGER) for name in "xy"}
    team = hookrl.Team(policies, lambda agent: "x" if agent < "c" else "y")
    for message, change in FAULTS.items():
        with pytest.raises(hookrl.HookRLError, match=message):
            hookrl.train(team, Faulty(change), 1)
    assert hookrl.train(team, Drifters(), 2).steps == 2
