"""Runners on a real Ray on 127.0.0.1. Each takes seconds to start, so most of these are slow."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings

import gymnasium as gym
import keras
import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl.core.envs.lanes import Seating
from hookrl.core.loop.backlog import LIVE, FragmentLayout
from hookrl.core.ops.variables import read_values
from hookrl.core.runners.pool import connect
from hookrl.core.runners.runner import Assignment, Order, RunnerRecipe
from hookrl.core.teams.team import roster_of
from support import AT_ONCE, Spy, assert_same_weights, make, plugin
from support.agent_envs import Shifts, Signal, team_for, team_targets
from support.distributions import offer
from support.envs import Counter
from support.inside import parts_of, session_of, store_of


def order_of(policy, steps, updates=0):
    parts, copies = parts_of(policy), policy.config.num_envs * policy.config.num_env_runners
    seating = Seating({"main": (None,)}, (None,), copies)
    assignment = Assignment(seating, [parts.schema.stored_specs()], steps)
    return Order(assignment, [read_values(parts.acting_variables())], [(0, updates)], 0, steps)


@pytest.fixture(scope="module", autouse=True)
def ray_is_stopped_afterwards():
    yield
    ray.shutdown()


@pytest.fixture
def runners():
    """`make`, for policies whose runners end with the test."""
    made = []

    def build(count, config=None, *arguments, **keywords):
        made.append(make({**(config or {}), "num_env_runners": count}, *arguments, **keywords))
        return made[-1]

    yield build
    for policy in made:
        if session_of(policy) is not None:
            session_of(policy).feed.close()


class Signed(Counter):
    """Observes its process in place of its episode, and pays the action."""

    observation_space = gym.spaces.Box(0, np.inf, (2,))

    def observe(self):
        return np.array([os.getpid(), self.t], np.float32)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


class AlwaysOne:
    @hookrl.hookimpl
    def setup(self, policy):
        self.choice = policy.track("choice", tf.Variable(0))
        self.lock = threading.Lock()  # Cannot be pickled, and needn't be.

    @hookrl.hookimpl
    def action_sampler_fn(self, obs_batch, timestep):
        choice = 0
        if timestep >= 0:  # AutoGraph has to work on the runner too.
            choice = self.choice.read_value()
        return tf.fill(tf.shape(obs_batch)[:1], choice), None, None, []


@pytest.mark.slow
def test_a_runner_is_killed_and_the_run_finishes(runners):
    spy, hook, seen = Spy(12, obs=(2,), t=(), rewards=()), AlwaysOne(), []

    class Watch:
        @hookrl.hookimpl
        def on_train_result(self, policy, result):
            seen.append({name: policy.tracked["spy"][name].numpy() for name in ("obs", "t")})
            if result["timestep"] == 24:
                os.kill(int(seen[-1]["obs"][1, 0]), signal.SIGKILL)

    env = functools.partial(Signed, lengths=(100,))
    config = {"num_envs": 1, "rollout_fragment_length": 6}
    policy = runners(2, config, [spy, hook, Watch()], algorithm="reinforce", env=env())
    hook.choice.assign(1)
    with pytest.warns(RuntimeWarning, match="Runner 1 died"):
        result = hookrl.train(policy, env, 48, report_every=12)
    assert (result.steps, policy.num_grad_updates, result.metrics[-1]["policy_lag"]) == (48, 4, 0)
    assert spy["rewards"].tolist() == [1] * 12  # The user's hook acted, with the learner's state.
    # The rows of the two runners alternate. The second starts again, in another process.
    assert [each["t"][:2].tolist() for each in seen] == [[0, 0], [6, 6], [12, 0], [18, 6]]
    processes = [len({each["obs"][runner, 0] for each in seen}) for runner in (0, 1)]
    assert processes == [1, 2] and os.getpid() not in seen[0]["obs"][:, 0]
    store = store_of(policy)
    cut = store.rows(tf.constant([17, 23], tf.int64), tf.constant([0, 1], tf.int64))
    assert cut.column("eps_id").numpy().tolist() == [0, 3]

    children = psutil.Process().children(recursive=True)
    children = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    assert not [child for child in children if "dashboard.py" in " ".join(child.cmdline())]
    sockets = [each for child in children if child.is_running() for each in child.net_connections()]
    listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_runners_draw_their_own_numbers_and_go_on_in_their_episodes():
    config = {"num_env_runners": 2, "num_envs": 2, "rollout_fragment_length": 16}
    policy = make(config, ["rnd"], algorithm="reinforce", env=gym.make("CartPole-v1"))
    recipe = RunnerRecipe(roster_of(policy), "CartPole-v1")
    layout = FragmentLayout(parts_of(policy).schema.stored_specs())
    first, second = recipe.build(0), recipe.build(1)
    order = order_of(policy, 16, updates=7)
    fragments = [runner.collect(order) for runner in (first, first, second)]
    assert [each.restarted for each in fragments] == [True, False, True]
    one, later, other = (layout.arrays([x[:, 0] for x in each.matrices[0]]) for each in fragments)
    assert set(one["num_grad_updates"]) == {7} and one[LIVE].all()
    assert later["t"][0] == (0 if one["terminateds"][-1] else one["t"][-1] + 1)
    assert len({tuple(each["actions"]) for each in (one, later, other)}) == 3
    assert (one["obs"][0] != other["obs"][0]).all()


def test_a_runner_acts_with_a_shared_model_and_sends_its_warnings_back():
    class Texts(Counter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, str(reward), *rest

    donor = make({"model.fcnet_hiddens": [3]}, algorithm="reinforce", env=Texts())
    config = {"num_env_runners": 1, "num_envs": 1, "rollout_fragment_length": 2}
    policy = make(config, algorithm="reinforce", env=Texts(), existing_model=donor.model)
    runner = RunnerRecipe(roster_of(policy), Texts).build(0)
    with warnings.catch_warnings(action="default"):
        (message,) = runner.collect(order_of(policy, 2)).warnings
    assert "reward from step() is text" in message


def test_an_acting_hook_that_writes_a_variable_is_refused():
    def setup(policy):
        policy.track("visits", tf.Variable(0.0, trainable=False))

    def extra_action_out_fn(policy):
        policy.tracked["visits"].assign_add(1.0)

    hook = plugin(setup=setup, extra_action_out_fn=extra_action_out_fn)
    policy = make({"num_env_runners": 1}, [hook], env=Counter())
    with pytest.raises(HookRLError, match=r"Mine\.extra_action_out_fn changes tracked/visits"):
        hookrl.train(policy, Counter, 1)


def test_a_shared_model_that_keras_cannot_build_again_is_refused():
    class Doubled(keras.layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    model = keras.Sequential([keras.Input((2,)), Doubled(2)])
    policy = make({"num_env_runners": 1}, [], algorithm="reinforce", existing_model=model)
    with pytest.raises(HookRLError, match="existing_model cannot be sent to the runners"):
        hookrl.train(policy, Counter, 1)


@pytest.mark.slow
def test_what_cannot_reach_a_runner_is_refused_at_once(runners, capsys):
    with pytest.raises(HookRLError, match="needs an id or a factory"):
        hookrl.train(runners(1, env=Counter()), Counter(), 1)
    hook = plugin("Locked", stats_fn=lambda: None)
    hook.lock = threading.Lock()
    with pytest.raises(HookRLError, match=r"The hook Locked cannot be sent .* '_thread.lock'"):
        hookrl.train(runners(1, None, [hook], env=Counter()), Counter, 1)
    assert main(["train", "ppo", "CartPole-v1", "--ray-address", "127.0.0.1:1"]) == 2
    assert "no effect without --set num_env_runners" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "seeds", "steps"), [("ppo", 3, 102_400), ("impala", 1, 300_000)]
)
def test_cartpole_is_solved_with_two_runners(algorithm, seeds, steps, runners):
    """Now and then a seed of ppo ends below the mark, with runners or without."""
    config = {"num_envs": 4, "model.fcnet_hiddens": [64, 64]}
    env, returns = gym.make("CartPole-v1"), []
    for seed in range(seeds):
        policy = runners(2, {**config, "seed": seed}, algorithm=algorithm, env=env)
        result = hookrl.train(policy, "CartPole-v1", steps)
        returns.append(hookrl.evaluate(policy, "CartPole-v1", 20).mean_return)
        session_of(policy).feed.close()
    assert np.median(returns) >= 475, returns
    # ppo's 160 updates of a rollout are 0 to 159 old; impala's one would be 0 if it waited.
    lag = np.nanmean([row["policy_lag"] for row in result.metrics])
    assert lag == 79.5 if algorithm == "ppo" else lag > 0.5


@pytest.mark.slow
def test_replay_gives_the_same_bits_however_it_is_cut_and_resumes(runners, tmp_path):
    gym.register("OnlyHere-v0", Counter)
    config = {**AT_ONCE, "rollout_fragment_length": 4, "n_step": 2}
    whole, cut = (runners(2, config, algorithm="dqn", env=Counter()) for _ in range(2))
    hookrl.train(whole, "OnlyHere-v0", 84, report_every=84)
    hookrl.train(cut, "OnlyHere-v0", 30, report_every=6)
    hookrl.train(cut, "OnlyHere-v0", 54, out=tmp_path / "run", eval_every=0)
    assert_same_weights(whole, cut)
    with pytest.warns(RuntimeWarning, match="episodes of runners cannot be replayed"):
        resumed = hookrl.resume(tmp_path / "run", 96).policy
    session_of(resumed).feed.close()
    assert (resumed.global_timestep, resumed.num_grad_updates) == (96, 12)


class Failing(Counter):
    def __init__(self, fatal):
        super().__init__(lengths=(100,))
        self.fatal = fatal

    def step(self, action):
        if self.fatal:
            os._exit(1)
        if self.t == 5:
            raise LookupError("mine")
        return super().step(action)


@pytest.mark.slow
def test_failures_of_a_runners_environment(runners):
    policy = runners(1, {"rollout_fragment_length": 4}, env=Counter())
    env = functools.partial(Failing, False)
    for reached in (4, 8):
        with pytest.raises(LookupError, match="mine"):
            hookrl.train(policy, env, 100)
        assert policy.global_timestep == reached
    with pytest.raises(HookRLError, match="died 3 times"), pytest.warns(RuntimeWarning):
        hookrl.train(policy, functools.partial(Failing, True), 100)


@pytest.mark.slow
def test_a_third_party_plugin_runs_or_is_named_as_missing(runners, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    offer(site, "far-away", "remote_q")
    monkeypatch.syspath_prepend(site)
    config = {**AT_ONCE, "gym_env_vectorize_mode": "async", "num_devices": 2}  # They combine.
    present, missing = (runners(1, config, algorithm="remote_q", env=Counter()) for _ in range(2))
    assert hookrl.train(present, Counter, 8).metrics[-1]["num_grad_updates"] == 8
    shutil.rmtree(site)
    with pytest.raises(HookRLError, match=r"Runner 0, on .*: No algorithm named 'remote_q'"):
        hookrl.train(missing, Counter, 8)


@pytest.mark.slow
def test_the_command_line_joins_a_cluster():
    address = connect().get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    flags = ["--steps", "512", "--set", "num_env_runners=1", "--ray-address", address]
    command = [sys.executable, "-m", "hookrl", "train", "impala", "CartPole-v1", *flags]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "trained 512 steps" in done.stdout
    jobs = {actor["JobID"] for actor in ray._private.state.actors().values()}
    assert jobs - {ray.get_runtime_context().get_job_id()}


class Reporting(Counter):
    level = 0

    def step(self, action):
        *others, info = super().step(action)
        return *others, {**info, "level": self.level, "lock": threading.Lock()}


@pytest.mark.slow
def test_each_episodes_last_info_comes_back_and_a_hook_steers(runners):
    seen = []
    hooks = plugin(
        on_train_start=lambda envs: envs.set_attr("level", [1, 2, 3, 4]),
        on_episode_end=lambda episode: seen.append(episode),
        on_evaluation=lambda policy: policy.request_stop(),
    )
    config = {**AT_ONCE, "num_envs": 2, "rollout_fragment_length": 7}
    policy = runners(2, config, [hooks], env=Counter())
    last = hookrl.train(policy, Reporting, 400, eval_every=36, info_keys=["clock"]).metrics[-1]
    assert (last["timestep"], len(seen), last["episode_clock_mean"]) == (36, 12, 3.5)
    for each in seen:
        assert each.info == {"clock": each.length + 0.5, "level": each.env_index + 1}


@pytest.mark.slow
def test_a_teams_runners_keep_its_agents_steps_side_by_side():
    env = functools.partial(Shifts, a=range(4), b=range(2, 4))
    config = {"num_env_runners": 2, "num_envs": 1, "train_batch_size": 32, **AT_ONCE}
    assert team_targets(env, config) == [{5}, {9}, {9}, {1}]


@pytest.mark.slow
def test_a_team_of_other_spaces_learns_on_runners_and_resumes(tmp_path):
    config = {"num_env_runners": 2, "num_envs": 8, "rollout_fragment_length": 8, "lr": 0.01}
    team = team_for(Signal, config, algorithm="ppo")
    metrics = hookrl.train(team, Signal, 4096, out=tmp_path / "run").metrics[-1]
    session_of(team).feed.close()
    assert metrics["episodes"] == 2048 and hookrl.evaluate(team, Signal, 8).returns == [1] * 8
    with pytest.warns(RuntimeWarning, match="New episodes start here"):
        again = hookrl.resume(tmp_path / "run", 4224, env=Signal)
    session_of(again.policy).feed.close()
    assert again.metrics[-1]["policies/speaker/timestep"] == 4224
