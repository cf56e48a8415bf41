"""Ways into a policy, for the tests that must look at what users can't."""

from hookrl.core.datasets.columns import read_steps
from hookrl.core.policy.policy import parts_of
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of


def session_of(policy):
    return slot_of(roster_of(policy)).session


def store_of(policy, name="main"):
    return session_of(policy).groups[name].store


def dataset_columns(policy, dataset):
    return read_steps(parts_of(policy), dataset)
