"""The mistakes that a newcomer makes with a team are named."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl.core.spaces.agents import difference
from support import EAGER, told
from support.agent_envs import Signal, policy_for, team_for

SEVEN = spaces.Box(0, 1, (7,))
SEEN = {"speaker": 0, "listener": np.zeros(3)}


def signal_with(**members):
    return type("Mine", (Signal,), {"metadata": {}, **members})


def test_a_state_space_without_a_state_is_told():
    with told("has a state_space, but no state"):
        assert hookrl.describe_agents(signal_with(state_space=SEVEN)).state_space.shape == (5,)


def test_a_state_space_that_is_a_method_is_refused():
    with pytest.raises(hookrl.HookRLError, match=r"state_space of .* must be a gymnasium space"):
        hookrl.describe_agents(signal_with(state_space=lambda self: SEVEN))


def test_a_state_that_does_not_fit_its_space_is_refused():
    env = signal_with(state_space=SEVEN, state=lambda self: np.zeros(9))
    policies = {x: policy_for(env, x, EAGER, ["central_critic"], "a2c") for x in SEEN}
    with pytest.raises(hookrl.HookRLError, match=r"state\(\) gave 9 values, .* has 7"):
        hookrl.train(hookrl.Team(policies), env, 8)


@pytest.mark.parametrize(
    ("change", "clause"),
    [
        ({"ids": ("speaker",)}, "this environment has ['speaker']"),
        ({"turn_based": True}, "act at the same time, and these take turns"),
        ({"action_spaces": dict.fromkeys(SEEN, spaces.Discrete(3))}, "an agent 'listener'"),
        ({"state_space": SEVEN}, f"this environment has {SEVEN}"),
    ],
)
def test_the_difference_between_two_environments_is_named(change, clause):
    agents = hookrl.describe_agents(Signal)
    assert clause in difference(agents, dataclasses.replace(agents, **change))


SCALAR_REWARD = signal_with(step=lambda self, actions: (SEEN, 1.5, {}, {}, {}))
SLIPS = {
    "pass hookrl.Team": lambda team: hookrl.train(dict(team.policies), Signal, 1),
    "dict by agent, not a tuple": lambda team: team.compute_actions(Signal().reset(seed=0)),
    "looks like infos": lambda team: team.compute_actions(*Signal().reset(seed=0)),
    "For the agent 'listener': obs": lambda team: team.compute_actions({"listener": [0, 0]}),
    "Did you mean speaker": lambda team: team.compute_actions({"speakr": 0}),
    "Its rewards are 1.5": lambda team: hookrl.evaluate(team, SCALAR_REWARD),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_wrong_call_is_named(message):
    with pytest.raises(hookrl.HookRLError, match=message):
        SLIPS[message](team_for(Signal, EAGER))


def test_a_frozen_policy_does_not_set_the_number_of_copies():
    soon = {**EAGER, "num_steps_sampled_before_learning_starts": 4}
    speaker = policy_for(Signal, "speaker", EAGER, algorithm="a2c")
    policies = {"speaker": speaker, "listener": policy_for(Signal, "listener", soon)}
    team = hookrl.Team(policies, policies_to_train=["listener"])
    assert hookrl.train(team, Signal, 12).steps == 12
