"""Environments and workers are closed and replaced, and a dropped policy is freed."""

import gc
import os
import signal
import weakref

import gymnasium as gym
import psutil
import pytest

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, EAGER, make
from support.envs import Counter
from support.inside import store_of
from support.worker_envs import Fragile

ASYNC = {**AT_ONCE, **EAGER, "num_envs": 2, "gym_env_vectorize_mode": "async"}


def workers():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return {child.pid for child in alive if "--multiprocessing-fork" in child.cmdline()}


class Closing(Counter):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def close(self):
        self.log.append("closed")


@pytest.mark.parametrize("mode", ["fused", "stepwise"])
@pytest.mark.slow
def test_a_dropped_policy_is_freed_and_its_environments_are_closed(mode):
    def train_and_drop():
        policy = make({**AT_ONCE, "execution": mode, "num_envs": 2}, env=Counter())
        hookrl.train(policy, lambda: Closing(log), 4)
        policy.compute_single_action([0, 0])
        replay = store_of(policy).rings["steps"].variables[0]
        return [weakref.ref(each) for each in (policy, policy.model, replay)]

    log = []
    references = train_and_drop()
    gc.collect()
    assert [each() for each in references] == [None] * 3 and log == ["closed"] * 2


def test_environments_that_cannot_be_used_are_closed():
    log = []
    policy = make({"num_envs": 2, "replay_buffer_config.capacity": 1e12}, env=Counter())
    with pytest.raises(HookRLError, match="GB"):
        hookrl.train(policy, lambda: Closing(log), 1)
    assert log == ["closed"] * 2


@pytest.mark.slow
def test_async_copies_know_the_ids_of_this_process_and_end_with_their_policy(monkeypatch):
    class Local(gym.Wrapper):
        pass

    spec = gym.envs.registration.EnvSpec("Local-v0", lambda: Local(gym.make("CartPole-v1")))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    before, policy = workers(), make(ASYNC, env=gym.make("CartPole-v1"))
    assert hookrl.train(policy, "Local-v0", 4).steps == 4
    started = workers() - before
    del policy
    gc.collect()
    assert len(started) == 2 and not started & workers()


@pytest.mark.slow
def test_a_worker_that_raises_or_dies_is_named_and_replaced(tmp_path):
    before, policy, env = workers(), make(ASYNC, env=Fragile()), Fragile.factory(tmp_path)
    hookrl.train(policy, env, 2)
    first = sorted(workers() - before)

    (tmp_path / str(first[1])).touch()
    with pytest.raises(
        HookRLError, match=r"copy 1 failed, with ZeroDivisionError: told to"
    ) as error:
        hookrl.train(policy, env, 2)
    assert isinstance(error.value, ZeroDivisionError) and "in step" in error.value.__notes__[0]
    assert hookrl.train(policy, env, 2).steps == 2

    os.kill(first[0], signal.SIGKILL)
    with pytest.raises(HookRLError, match="copy 0 of the environment died, with the exit code -9"):
        hookrl.train(policy, env, 2)
    assert hookrl.train(policy, env, 2).steps == 2
    assert len(workers() - before - set(first)) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")  # gymnasium logs the failure too.
@pytest.mark.slow
def test_a_users_async_vector_env_is_made_anew_from_its_factory(tmp_path):
    def factory():
        made.append(gym.vector.AsyncVectorEnv([Fragile.factory(tmp_path)] * 2, context="spawn"))
        return made[-1]

    policy, made = make({**AT_ONCE, **EAGER}, env=Fragile()), []
    hookrl.train(policy, factory, 2)
    (tmp_path / str(made[0].processes[1].pid)).touch()
    with pytest.raises(HookRLError, match="copy 1 failed, with ZeroDivisionError"):
        hookrl.train(policy, factory, 2)
    assert hookrl.train(policy, factory, 2).steps == 2 and len(made) == 2
