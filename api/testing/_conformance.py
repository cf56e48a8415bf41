"""The checks that every algorithm and extension should pass."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

import hookrl
from hookrl.core.config.options import merge, nest_dotted
from hookrl.core.parts.build import excusing
from hookrl.core.policy.policy import Policy, parts_of
from hookrl.testing._task import (
    ACTION_SPACES,
    EPISODE_LENGTH,
    Task,
    demonstrations,
    play,
    task_of,
)

# Each is used where the algorithm has the key.
_QUICK = {
    "seed": 0,
    "gamma": 0.5,
    "lr": 3e-3,
    # Large, or Adam would blow rounding errors in tiny gradients up to whole steps.
    "adam_epsilon": 1e-4,
    "num_envs": 2,
    "rollout_fragment_length": 4,
    "num_epochs": 2,
    "minibatch_size": 8,
    "train_batch_size": 32,
    "updates_per_iteration": 2,
    "num_steps_sampled_before_learning_starts": 0,
    "target_network_update_freq": 8,
    "model": {"fcnet_hiddens": [32]},
}
_SHORT_RUN = 16


class _CountTraces:
    count = 0

    @hookrl.hookimpl
    def extra_action_out_fn(self) -> None:
        self.count += 1

    @hookrl.hookimpl
    def stats_fn(self) -> None:
        self.count += 1


class Conformance:
    """Inherit from this in a class whose name starts with `Test`, and pytest runs its checks.

    The checks use a tiny task, and settings that make it quick.

    Attributes:
        algorithm: the algorithm's name.
        hooks: names of installed extensions, or classes, which are called with no arguments.
        config: keys to lay over the kit's own.
        action_spaces: the space classes to try, in place of the algorithm's `action_spaces`.
        observation_type: what the task's observations hold: a `"vector"`, an `"image"`, or a
            `"goal"` in gymnasium's convention.
        agents: for a plugin that needs a PettingZoo environment, how many agents share the policy.
        steps: how long it may train on the task.
    """

    algorithm: ClassVar[str]
    hooks: ClassVar[Sequence[Any]] = ()
    config: ClassVar[Mapping[str, Any]] = {}
    action_spaces: ClassVar[tuple[type, ...]] = ()
    observation_type: ClassVar[str] = "vector"
    agents: ClassVar[int] = 0
    steps: ClassVar[int] = 6000

    @classmethod
    def _spaces(cls) -> list[Any]:
        declared = cls.action_spaces or hookrl.get_policy(cls.algorithm).algorithm.action_spaces
        return [space for space in ACTION_SPACES if not declared or isinstance(space, declared)]

    @classmethod
    def _hooks(cls) -> list[Any]:
        return [hook() if isinstance(hook, type) else hook for hook in cls.hooks]

    @classmethod
    def _policy(cls, space: Any = None, execution: str = "auto", more: Any = ()) -> Policy:
        policy_class = hookrl.get_policy(cls.algorithm)
        task = Task(cls._spaces()[0] if space is None else space, cls.observation_type, cls.agents)
        env, agents = task.follow(), hookrl.describe_agents(task) if cls.agents else None
        keys = policy_class.algorithm.Config()
        quick = {key: value for key, value in _QUICK.items() if key in keys}
        if not keys.get("target_network_update_freq"):  # Any targets follow each update already.
            quick.pop("target_network_update_freq", None)
        config = {**merge(quick, nest_dotted(cls.config)), "execution": execution}
        hooks = [*cls._hooks(), *more]
        try:
            with excusing(quick):
                return policy_class(
                    env.observation_space, env.action_space, config, hooks=hooks, agents=agents
                )
        except hookrl.HookRLError as error:
            error.add_note(
                f"The action space was {env.action_space}. If the plugin is not meant for it, list "
                "the space classes that it is for as action_spaces, in the algorithm or this test."
            )
            raise

    @classmethod
    def _short_run(cls, execution: str) -> tuple[Policy, dict[str, Any]]:
        policy = cls._policy(execution=execution)
        hookrl.train(policy, _lessons(policy), _SHORT_RUN)
        assert policy.num_grad_updates, f"There was no update in {_SHORT_RUN} steps."
        return policy, policy.get_weights()

    @classmethod
    @functools.cache
    def _shared_run(cls) -> tuple[Policy, dict[str, Any]]:
        """A policy that later checks may train on, and its weights after the short run."""
        return cls._short_run("auto")

    def test_builds_on_its_spaces(self) -> None:
        """It builds, and makes an update with a finite loss, on each declared kind of space."""
        for space in self._spaces():
            policy = self._policy(space, "eager")
            loss = policy.learn_on_batch(play(policy))["learner_stats"]["loss"]
            assert np.isfinite(loss), f"The loss is {loss} with {space} actions."

    def test_actions_lie_in_the_space(self) -> None:
        """With and without exploration."""
        for space in self._spaces():
            policy = self._policy(space, "eager")
            env = task_of(policy).follow()
            for seed, explore in enumerate([True, False] * 2):
                obs, info = env.reset(seed=seed)
                info["agent_index"] = 0
                action = policy.compute_single_action(obs, explore=explore, info=info)[0]
                assert space.contains(action), f"{action!r} is not in {space}."

    def test_compiled_equals_eager(self) -> None:
        """A short run gives the same weights, up to rounding."""
        _assert_close(
            self._shared_run()[1],
            self._short_run("eager")[1],
            1e-4,
            "differs between compiled and eager training. Keep state in tracked variables, and "
            "draw random numbers with hookrl.ops.random_uniform or random_normal.",
        )

    def test_no_retrace(self) -> None:
        """Another batch size traces nothing anew."""
        traces = _CountTraces()
        policy = self._policy(more=[traces])
        policy.learn_on_batch(play(policy))
        before = traces.count
        policy.learn_on_batch(play(policy, EPISODE_LENGTH - 1))
        assert traces.count == before, "A hook was traced again. Use tf.shape(x), not x.shape."

    def test_every_variable_gets_a_gradient(self) -> None:
        """Each trainable variable of the model, of every objective, and of a loss term."""
        policy = self._policy(execution="eager")
        parts = parts_of(policy)
        batch, objectives, pairs = play(policy), parts.learner.objectives, list[Any]()
        # An objective may learn from a dataset's steps alone.
        for rows in (batch, batch.replace(from_dataset=np.ones(len(batch["rewards"]), bool))):
            grads, _ = policy.compute_gradients(rows)
            grads = grads if isinstance(grads, dict) else {objectives.primary.name: grads}
            pairs += [x for o in objectives for x in zip(o.variables, grads[o.name], strict=True)]
        wanted = {id(v) for v in policy.model.trainable_variables} | {id(v) for v, _ in pairs}
        wanted -= {id(variable) for variable, gradient in pairs if gradient is not None}
        missing = [name for name, v in parts.state.variables().items() if id(v) in wanted]
        assert not missing, f"These get no gradient: {', '.join(missing)}."
        dead = parts.findings.used_untrained
        assert not dead, f"These are in a loss, and no objective trains them: {', '.join(dead)}."

    def test_every_hook_has_an_effect(self) -> None:
        """Building it finds no term, variable, column or setting that does nothing."""
        problems = parts_of(self._policy()).findings.problems
        assert not problems, "\n".join(problems)

    def test_save_and_load(self) -> None:
        """A loaded policy acts and learns exactly as the saved one."""
        policy = self._policy(execution="eager")
        policy.learn_on_batch(play(policy))
        with tempfile.TemporaryDirectory() as folder:
            policy.save(folder)
            loaded = hookrl.load(folder, self._hooks())
        saved, again = (
            {**each.learn_on_batch(play(each))["learner_stats"], **each.get_weights()}
            for each in (policy, loaded)
        )
        _assert_close(saved, again, 0, "differs after loading. Hand all state to policy.track.")

    def test_one_seed_gives_one_result(self) -> None:
        """Two short runs end with the same bits."""
        _assert_close(
            self._shared_run()[1],
            self._short_run("auto")[1],
            0,
            "differs between two runs with one seed. Take random numbers from the hook's seed.",
        )

    def test_learns_a_tiny_task(self) -> None:
        """It earns 0.85 a step, where chance earns 0.5 and the best policy 1."""
        policy = self._shared_run()[0]
        hookrl.train(policy, _lessons(policy), self.steps)
        earned = hookrl.evaluate(policy, task_of(policy), 16).mean_return / EPISODE_LENGTH
        assert earned >= 0.85, f"It earns {earned:.2f} a step after {self.steps} steps."


def _lessons(policy: Policy) -> Any:
    """The task, or for an algorithm that needs a dataset, its best actions."""
    return demonstrations(task_of(policy)) if policy.algorithm.needs_dataset else task_of(policy)


def _assert_close(one: Any, other: Any, tolerance: float, problem: str) -> None:
    for name in one:
        assert np.allclose(one[name], other[name], rtol=0, atol=tolerance), f"{name} {problem}"
