"""What the engine does with each hook's result, beside using it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.agent.audit.ledger import Ledger
from hookrl.core.agent.scopes import Scopes
from hookrl.core.agent.state import State, attribute_variables
from hookrl.core.batch import derived
from hookrl.core.batch.sample_batch import SampleBatch, adopt, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.hooks.implementation import Implementation
from hookrl.core.xla.variables import variables_of


class Observer:
    """Derives columns after each data hook, and in the dummy pass fills the `ledger`.

    Attributes:
        made_models: what `make_model` has given, to the engine or to another hook.
    """

    def __init__(self, schema: Schema, state: State, scopes: Scopes, gamma: float) -> None:
        self._schema, self._state, self._scopes, self._gamma = schema, state, scopes, gamma
        self.ledger: Ledger | None = None
        self.made_models = weakref.WeakSet[Any]()

    def adopt(self, batch: SampleBatch, returned: Mapping[str, Any]) -> None:
        adopt(batch, returned)

    def returned(self, implementation: Implementation, result: Any, inner: Any) -> None:
        if implementation.hook == "make_model" and isinstance(result, keras.Model):
            self.made_models.add(result)
        if self.ledger is not None:
            self.ledger.note_result(implementation, result, inner)

    @contextlib.contextmanager
    def editing(
        self, implementation: Implementation, batch: SampleBatch, again: derived.Again | None
    ) -> Iterator[None]:
        before = derived.snapshot(batch)
        # A fragment's views are not stored, so a change to them would not reach the minibatches.
        if contents_of(batch).is_fragment or not any(map(self._schema.view_of, batch)):
            again = None
        repeated = _Repeated(again, lambda: self._bookmark(implementation)) if again else None
        yield
        derived.follow_terminations(before, batch, self._gamma)
        left = derived.follow_observations(self._schema, before, batch, repeated)
        names, is_trial = (implementation.hook, implementation.label), self.ledger is not None
        derived.Change(self._schema, before, batch, *names, repeated, is_trial).follow()
        if self.ledger is not None:
            self.ledger.note_edits(implementation, contents_of(before), contents_of(batch), left)

    def _bookmark(self, implementation: Implementation) -> "_Bookmark":
        own = list(attribute_variables(implementation.plugin).values())
        variables = variables_of([own, list(self._state.tracked().values())])
        changing = [v for v in variables if not (isinstance(v, keras.Variable) and v.trainable)]
        return _Bookmark(changing, self._scopes.current.calls)


class _Bookmark:
    """The state that a hook may change, and how many seeds have been drawn, at one moment."""

    def __init__(self, variables: list[Any], calls: Any) -> None:
        self._values = [(each, tf.convert_to_tensor(each)) for each in variables]
        self._calls, self._counts = calls, dict(calls)

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)
        self._calls.clear()
        self._calls.update(self._counts)


class _Repeated:
    """Calls a hook again with the seed and the state of its first call, and leaves no trace."""

    def __init__(self, again: derived.Again, bookmark: Callable[[], _Bookmark]) -> None:
        """Make it before the hook's first call."""
        self._again, self._bookmark, self._start = again, bookmark, bookmark()

    def __call__(self, batch: SampleBatch) -> None:
        now = self._bookmark()
        self._start.restore()
        self._again(batch)
        now.restore()
