"""The call of the graph that a traced hook is part of, and the teammates that it reaches."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError, did_you_mean
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.ops.nests import row_specs
from hookrl.core.ops.random import fold_seed
from hookrl.core.ops.transforms import dimensions
from hookrl.core.spaces.agents import Agents
from hookrl.core.xla.passes import ModelLosses, SharedPasses


@dataclasses.dataclass
class Scope:
    """One call of the graph: one batch of actions, one fragment, or one objective's loss."""

    name: str
    counter: Any
    timestep: Any
    explore: bool = False
    is_training: bool = False
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    passes: SharedPasses = dataclasses.field(default_factory=SharedPasses)
    model_losses: ModelLosses | None = None
    # The scopes that its hooks have opened in teammates.
    guests: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Scopes:
    """Knows the scope that each thread is in."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def is_active(self) -> bool:
        return getattr(self._local, "scope", None) is not None

    @property
    def current(self) -> Scope:
        if not self.is_active:
            raise HookError(
                "This works only inside a traced hook. Outside one, use compute_actions or "
                "compute_log_likelihoods."
            )
        scope: Scope = self._local.scope
        return scope

    @contextlib.contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        outer = getattr(self._local, "scope", None)
        self._local.scope = scope
        try:
            with scope.guests:
                yield
        finally:
            self._local.scope = outer


class Teammate(NamedTuple):
    """`policy()` gives it, by a weak reference, so that teammates don't keep each other alive."""

    policy: Callable[[], Any]
    scopes: Scopes


class Teammates:
    """Knows each agent's policy, from the start of a `train` with those agents.

    Attributes:
        agents: what the policy was told of them, if anything.
        stand_in: during the dummy pass, gives what takes the place of an agent's policy.
    """

    def __init__(self, agents: Agents | None, scopes: Scopes) -> None:
        self.agents, self._scopes = agents, scopes
        self.by_agent: Mapping[Any, Teammate] = {}
        self.stand_in: Callable[[Any], Any] | None = None

    def policy_of(self, agent: Any) -> Any:
        """Inside a traced hook, that policy's models can be run until the hook's scope ends."""
        if self.stand_in is not None:
            return self.stand_in(agent)
        if not self.by_agent.keys() - {None}:
            raise HookError("A policy has teammates only once it is trained with other agents.")
        if agent not in self.by_agent:
            hint = did_you_mean(str(agent), map(str, self.by_agent))
            raise HookError(f"There is no agent {agent!r}.{hint}")
        teammate = self.by_agent[agent]
        if self._scopes.is_active and not teammate.scopes.is_active:
            own = self._scopes.current
            scope = Scope(f"teammate/{own.name}", own.counter, own.timestep)
            own.guests.enter_context(teammate.scopes.entered(scope))
        return teammate.policy()

    def map(self, function: Callable[..., Any], batch: SampleBatch, seed: Any) -> dict[Any, Any]:
        """A policy's first agent shows what the results are like. The others go through a loop."""
        others, results = batch.other_agents, {}
        by_policy = collections.defaultdict(list)
        for agent in others:
            by_policy[self.policy_of(agent)].append(agent)
        order = list(self.agents or others)
        for teammate, (first, *rest) in by_policy.items():
            results[first] = function(teammate, others[first], fold_seed(seed, order.index(first)))
            if not rest:
                continue

            def one(given: Any, teammate: Any = teammate, like: Any = others[first]) -> Any:
                contents_of(rows := like.replace()).columns = dict(given[0])
                return function(teammate, rows, given[1])

            each = [(contents_of(others[x]).columns, fold_seed(seed, order.index(x))) for x in rest]
            specs = row_specs(results[first], leading=0)
            stacked = tree.map_structure(_stacked, *each)
            mapped = tf.map_fn(one, stacked, fn_output_signature=specs, parallel_iterations=1)
            leaves = [tf.unstack(leaf, len(rest)) for leaf in tree.flatten(mapped)]
            for agent, *own in zip(rest, *leaves, strict=True):
                results[agent] = tree.unflatten_as(specs, own)
        return {agent: results[agent] for agent in others}


def _stacked(*parts: tf.Tensor) -> tf.Tensor:
    """XLA sees that this undoes a split, as it would not with `tf.stack`."""
    return tf.reshape(tf.concat(parts, 0), [len(parts), *dimensions(parts[0])])
