"""Ways into a policy, for the tests that must look at what users can't."""

from hookrl.core.policy.policy import internals_of
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of


def agent_of(policy):
    return internals_of(policy).agent


def session_of(policy):
    return slot_of(roster_of(policy)).session


def store_of(policy, name="main"):
    return session_of(policy).groups[name].store


def dataset_columns(policy, dataset):
    return internals_of(policy).datasets.read(dataset)
