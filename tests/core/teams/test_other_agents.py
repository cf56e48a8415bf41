"""What hooks see of the other agents: their rows, their policies, and the state."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from support import EAGER, MODES, Seen, close, plugin, random_batch
from support.agent_envs import Drifters, DriftersInTurn, Shifts, Signal, policy_for
from support.inside import parts_of, store_of

SOON = {"num_steps_sampled_before_learning_starts": 0, "num_envs": 2}


class Aligned:
    """Keeps its own rows and each other agent's, from minibatches or from fragments."""

    def __init__(self):
        self.batches = []

    def keep(self, own, others):
        self.batches.append((own, others))
        return 0.0

    def note(self, policy, batch, others):
        def columns(rows):
            return {name: rows[name] for name in ("obs", "valid")}

        arguments = [columns(batch), {agent: columns(rows) for agent, rows in others.items()}]
        return policy.call_python(self.keep, arguments, tf.TensorSpec([]))

    def check(self, acted, own_agents):
        """Returns how many rows had another agent's beside them."""
        found = 0
        for own, others in self.batches:
            assert set(others) == set("abcd") - (own_agents if len(own_agents) == 1 else set())
            for agent, rows in others.items():
                for index in zip(*np.nonzero(own["valid"]), strict=True):
                    place, label, step, noise = own["obs"][index]
                    expected = (label, step, agent) in acted and "abcd"[int(place)] != agent
                    assert rows["valid"][index] == expected
                    if expected:
                        assert rows["obs"][index].tolist() == [
                            "abcd".index(agent),
                            label,
                            step,
                            noise,
                        ]
                    found += expected
        return found


class InMinibatches(Aligned):
    @hookrl.hookimpl
    def stats_fn(self, policy, train_batch):
        return {"noted": self.note(policy, train_batch, train_batch.other_agents)}


class InFragments(Aligned):
    @hookrl.hookimpl
    def postprocess_trajectory(self, policy, sample_batch, other_agent_batches):
        sample_batch["rewards"] += self.note(policy, sample_batch, other_agent_batches)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_other_agents_rows_are_those_of_the_same_steps(mode):
    """The readers have stores of other sizes and kinds, and one teammate has none of its own."""
    acted, in_replay, in_rollouts = set(), InMinibatches(), InFragments()
    replay = {**SOON, "execution": mode, "replay_buffer_config.capacity": 60}
    rollouts = {"num_envs": 2, "rollout_fragment_length": 5}
    policies = {
        "pair": policy_for(Drifters, None, replay, [in_replay]),
        "b": policy_for(Drifters, None, rollouts, [in_rollouts], "a2c", told=False),
        "frozen": policy_for(Drifters),
    }
    team = hookrl.Team(policies, {"a": "pair", "b": "b", "c": "pair", "d": "frozen"}, ["pair", "b"])
    hookrl.train(team, functools.partial(Drifters, acted=acted), 300)
    assert in_replay.check(acted, {"a", "c"}) > 500 and in_rollouts.check(acted, {"b"}) > 50
    assert store_of(team, "frozen").specs.keys().isdisjoint({"actions", "new_obs"})


@pytest.mark.slow
def test_agents_that_take_turns_never_act_at_the_same_step():
    hook = InMinibatches()
    hookrl.train(policy_for(DriftersInTurn, None, SOON, [hook]), DriftersInTurn, 100)
    assert hook.batches and hook.check(set(), set("abcd")) == 0


@pytest.mark.slow
def test_a_teammate_with_other_spaces_and_memory_gives_what_it_acted_on():
    seen = []

    def keep(policy, train_batch):
        rows = train_batch.other_agents["listener"]
        inputs = policy.teammate("listener").distribution(rows).inputs
        arguments = [rows["obs"], rows["t"], inputs]
        return {
            "kept": policy.call_python(
                lambda *x: seen.append(x) or 0.0, arguments, tf.TensorSpec([])
            )
        }

    memory = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.framestack": 2}
    listener = policy_for(Signal, "listener", memory)
    speaker = policy_for(Signal, "speaker", SOON, [plugin(stats_fn=keep)])
    team = hookrl.Team({"speaker": speaker, "listener": listener}, policies_to_train=["speaker"])
    hookrl.train(team, Signal, 24)
    _, state, first = listener.compute_single_action(np.zeros(3, np.float32))
    observations, times, inputs = seen[-1]
    assert set(times) == {0, 1}
    for obs, t, given in zip(observations, times, inputs, strict=True):
        expected = listener.compute_single_action(obs, state)[2] if t else first
        close(given, expected["action_dist_inputs"])


@pytest.mark.slow
def test_the_state_and_the_index_are_stored_only_if_they_are_read():
    seen = Seen("obs", "agent_index", "global_state", "new_global_state")
    policy, plain = policy_for(Drifters, None, SOON, [seen]), policy_for(Drifters, None, SOON)
    hookrl.train(policy, Drifters, 40)
    batch = seen.batches[-1]
    assert (batch["agent_index"] == batch["obs"][:, 0]).all()
    # It gives no state, so that is all observations joined.
    rows = np.arange(len(batch["obs"])), batch["agent_index"]
    assert (batch["global_state"].reshape(-1, 4, 4)[rows] == batch["obs"]).all()
    assert (batch["new_global_state"].reshape(-1, 4, 4)[rows][:, 2] == batch["obs"][:, 2] + 1).all()
    assert not parts_of(plain).schema.info
    policy.compute_single_action(batch["obs"][0])  # Acting needs neither.


def test_the_state_is_the_environments_own_if_it_gives_one():
    env, seen = "mpe2:mpe/simple_spread-v4", Seen("obs", "agent_index", "global_state")
    agents = hookrl.describe_agents(env)
    assert list(agents) == ["agent_0", "agent_1", "agent_2"] and not agents.turn_based

    class Doubled(Signal):
        def state(self):
            return np.array([[2.0 * self.bit]])

    policy = policy_for(Doubled, "speaker", SOON | EAGER, [seen])
    team = hookrl.Team(
        {"speaker": policy, "listener": policy_for(Doubled, "listener")}, None, ["speaker"]
    )
    hookrl.train(team, Doubled, 16)
    batch = seen.batches[-1]
    assert (batch["global_state"][:, 0] == 2 * batch["obs"]).all() and batch["obs"].any()


def test_postprocess_trajectory_takes_rllibs_arguments():
    def postprocess_trajectory(sample_batch, other_agent_batches):
        for rows in other_agent_batches.values():
            sample_batch["rewards"] += tf.where(rows["valid"], rows["rewards"], 0.0)

    hooks = [plugin(postprocess_trajectory=postprocess_trajectory)]
    policy, other = policy_for(Signal, "speaker", hooks=hooks), policy_for(Signal, "listener")
    own = {**random_batch(policy, 3), "rewards": [1.0, 2.0, 3.0]}
    theirs = {**random_batch(other, 2), "rewards": [10.0, 20.0]}
    for given in (theirs, (other, theirs), ("listener", other, theirs)):
        batch = policy.postprocess_trajectory(own, {"listener": given}, episode=object())
        close(batch["rewards"], [11, 22, 3])
    close(policy.postprocess_trajectory(own)["rewards"], [1, 2, 3])


def test_learn_on_batch_gets_the_other_agents_through_postprocessing():
    def stats_fn(train_batch):
        rows = train_batch.other_agents["listener"]
        return {"theirs": rows.mean(rows["rewards"])}

    policy = policy_for(Signal, "speaker", hooks=[plugin(stats_fn=stats_fn)])
    theirs = {**random_batch(policy_for(Signal, "listener"), 2), "rewards": [10.0, 20.0]}
    batch = policy.postprocess_trajectory(random_batch(policy, 3), {"listener": theirs})
    close(policy.learn_on_batch(batch)["learner_stats"]["theirs"], 15)


@pytest.mark.slow
def test_a_teammates_step_is_found_however_many_it_has_taken_since():
    """Each fragment of 3 steps of `slow` lasts 200 steps of `fast`."""
    hook, env = InFragments(), Shifts(slow=range(1), fast=range(100))
    config = {"num_envs": 1, "rollout_fragment_length": 3}
    slow = policy_for(env, "slow", config, [hook], "a2c")
    team = hookrl.Team({"slow": slow, "fast": policy_for(env, "fast")}, policies_to_train=["slow"])
    hookrl.train(team, env, 700)
    assert [others["fast"]["valid"].tolist() for _, others in hook.batches] == [[[True]] * 3] * 2


def test_a_teammates_step_that_is_gone_is_an_error(monkeypatch):
    monkeypatch.setattr("hookrl.core.replay.store._SPARE_STEPS", 0)
    env, config = Shifts(slow=range(1), fast=range(30)), {"rollout_fragment_length": 2, **EAGER}
    slow = policy_for(env, "slow", config, [InFragments()], "a2c")
    team = hookrl.Team({"slow": slow, "fast": policy_for(env, "fast")}, policies_to_train=["slow"])
    with pytest.raises(hookrl.HookRLError, match=r"steps of 'fast'.*rollout_fragment_length"):
        hookrl.train(team, env, 32)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_central_critic_has_a_graph_that_hardly_grows_with_the_agents(algorithm):
    def matrix_products(agents):
        env = Shifts(**{f"agent_{place}": range(5) for place in range(agents)})
        counted = []
        policy = policy_for(env, None, config, ["central_critic"], algorithm)
        with mock.patch.object(keras.layers.Dense, "call", counting(counted)):
            assert hookrl.train(policy, env, 10).metrics[-1]["num_grad_updates"]
        return len(counted)

    def counting(counted, call=keras.layers.Dense.call):
        return lambda layer, inputs, training=None: counted.append(1) or call(layer, inputs)

    config = {"rollout_fragment_length": 5}
    config |= {"num_steps_sampled_before_learning_starts": 0} if algorithm == "sac" else {}
    assert matrix_products(3) == matrix_products(100) > 0


def test_what_only_other_agents_can_supply_is_refused_without_them():
    policy = policy_for(Drifters, hooks=[InMinibatches()])
    with pytest.raises(hookrl.HookRLError, match=r"other_agent_batches"):
        policy.learn_on_batch(random_batch(policy))
    with pytest.raises(hookrl.HookRLError, match="only once it is trained with other agents"):
        policy.teammate("a")
    wrong = plugin(stats_fn=lambda train_batch: {"x": train_batch.other_agents["e"]["rewards"][0]})
    with pytest.raises(hookrl.HookRLError, match="no agent 'e'"):
        policy_for(Drifters, hooks=[wrong])
