import subprocess
import sys

import pytest

from hookrl.core.envs.env_worker import usable_cores

# A process of its own, as that of the tests has one thread and an allocator that keeps memory.
THREADS = """
import os
os.environ.pop("TF_NUM_INTRAOP_THREADS")
import collections, pathlib, re, gymnasium as gym, hookrl

def sleeps():
    others = [x for x in pathlib.Path("/proc/self/task").iterdir() if int(x.name) != os.getpid()]
    found = {x: re.search(r"ctxt_switches:\\s*(\\d+)", (x / "status").read_text()) for x in others}
    return collections.Counter({x: int(count[1]) for x, count in found.items()})

class Noting(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps in (100, 900):
            noted.append(sleeps())
        return super().step(action)

for width in (64, 700):
    noted, env = [], Noting(gym.make("CartPole-v1"))
    config = {"model.fcnet_hiddens": [width] * 2, "num_steps_sampled_before_learning_starts": 0}
    policy = hookrl.get_policy("simple_q")(env.observation_space, env.action_space, config)
    hookrl.train(policy, env, 1000)
    print(sum(count > 10 for count in (noted[1] - noted[0]).values()))
"""
MEMORY = """
import numpy as np, resource
from hookrl.core.xla.host import keeping_memory

def faults():
    np.ones(2**26, np.uint8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    np.ones(2**26, np.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = faults()
with keeping_memory():
    during = faults()
print(before, during, faults())
"""


def printed(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(int, done.stdout.split()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="It needs Linux's cores.")
def test_only_a_small_program_keeps_to_one_thread():
    """If this fails with a new TensorFlow, try `host.thread_limiter` with that version."""
    small, large = printed(THREADS)
    assert small == 1 < large


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It is for glibc.")
def test_a_large_temporary_is_mapped_only_once_meanwhile():
    before, during, after = printed(MEMORY)
    assert during < 10 < min(before, after)
