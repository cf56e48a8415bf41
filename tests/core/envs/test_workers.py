"""Which async copies share a process."""

import functools

import pytest

import hookrl
from hookrl.core.envs import env_worker
from support import AT_ONCE, EAGER, assert_same_weights, make, plugin, refused, slow, told
from support.worker_envs import Drift, OneInstance, OneState

ASYNC = {"gym_env_vectorize_mode": "async"}


def trained(env, **config):
    """The policy, and how many processes its three copies had."""
    seen = []
    hook = plugin(on_train_end=lambda envs: seen.extend(envs.call("process")))
    policy = make({**AT_ONCE, **EAGER, "num_envs": 3, **config}, [hook], algorithm="td3", env=env())
    hookrl.train(policy, env, 12)
    return policy, len(set(seen))


@pytest.mark.parametrize(
    ("env", "processes"),
    [
        (Drift, 2),
        slow(OneState, 3),
        slow(OneInstance, 3),
        slow(functools.partial(Drift, seconds=1e-4), 3),
    ],
)
def test_copies_share_the_cores_unless_they_interfere_or_wait(env, processes, monkeypatch):
    monkeypatch.setattr(env_worker, "usable_cores", lambda: 2)
    assert trained(env, **ASYNC)[1] == processes


@pytest.mark.slow
def test_the_number_of_processes_changes_no_weight():
    here, _ = trained(Drift)
    for workers, processes in ((1, 1), (2, 2), (9, 3)):
        policy, found = trained(Drift, **ASYNC, num_env_processes=workers)
        assert found == processes
        assert_same_weights(here, policy)


@pytest.mark.slow
def test_a_failure_names_its_copy_among_those_of_a_process():
    hook = plugin(on_train_start=lambda envs: envs.set_attr("fails_at", [None, None, 2]))
    config = {**EAGER, **ASYNC, "num_envs": 3, "num_env_processes": 2}
    with refused("copy 2 failed, with ZeroDivisionError"):
        hookrl.train(make(config, [hook], algorithm="td3", env=Drift()), Drift, 12)


def test_a_number_of_processes_needs_async_copies():
    with told("num_env_processes has no effect"):
        make({"num_env_processes": 2})
