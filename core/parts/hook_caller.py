"""What surrounds each call of a hook: its seed, its rewriting, its errors, and its result."""

import contextlib
import inspect
import linecache
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.base.errors import HookError, HookRLError
from hookrl.core.batch import derived
from hookrl.core.batch.sample_batch import SampleBatch, adopt, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.hooks.manager import Implementation
from hookrl.core.parts.audit.ledger import Ledger
from hookrl.core.parts.scopes import Scopes
from hookrl.core.parts.state import RandomStreams, State, attribute_variables
from hookrl.core.xla.tracing import Rewritten, ops_of_hook
from hookrl.core.xla.variables import variables_of

_IS_LOCATED = "_located"


class NeedsAutoGraphError(Exception):
    """A hook used a tensor in Python control flow; tracing must start again with it rewritten."""


class HookCaller:
    """The graph's side of `HookManager`.

    Attributes:
        primary_objective: the objective that a loss term serves unless it has a route.
        routes: the objectives of each loss term that doesn't serve the primary one.
        running_plugin: the plugin of the innermost plain hook that is running.
        current: the innermost traced hook that is running.
        may_rewrite: whether a hook that fails may be given to AutoGraph.
    """

    def __init__(self, scopes: Scopes, streams: RandomStreams) -> None:
        self._scopes, self._streams = scopes, streams
        self.primary_objective = ""
        self.routes: dict[Implementation, list[str]] = {}
        self.running_plugin: object = None
        self.current: Implementation | None = None
        self.may_rewrite = False
        self._rewritten: dict[Implementation, Rewritten] = {}

    def seed(self, name: str) -> tf.Tensor:
        scope = self._scopes.current
        scope.calls[name] += 1
        return self._streams.seed(f"{scope.name}/{name}/{scope.calls[name]}", scope.counter)

    def serves(self, implementation: Implementation, objective: str) -> bool:
        return (
            implementation.hook not in ("loss", "extra_loss")
            or "objective" in implementation.arguments
            or objective in self.routes.get(implementation, [self.primary_objective])
        )

    def convert(self, implementation: Implementation) -> Callable[..., Any]:
        return self._rewritten.get(implementation, implementation.function)

    @contextlib.contextmanager
    def running(self, implementation: Implementation) -> Iterator[None]:
        if not implementation.traced:
            outer_plugin, self.running_plugin = self.running_plugin, implementation.plugin
            try:
                yield
            finally:
                self.running_plugin = outer_plugin
            return

        def refuse_variable(next_creator: Any, **arguments: Any) -> Any:
            raise HookError(
                f"{implementation.label} creates a variable, and it is traced. Make variables and "
                "build models in setup, and hand them to policy.track(name, thing)."
            )

        outer, self.current = self.current, implementation
        try:
            with ops_of_hook(implementation.label), tf.variable_creator_scope(refuse_variable):
                yield
        except NeedsAutoGraphError:
            raise
        except Exception as error:
            # AutoGraph is slow to run, so only a hook that turns out to need it is rewritten.
            if isinstance(error, TypeError) and self._rewrite(implementation):
                raise NeedsAutoGraphError from error
            located = self._located(implementation, error)
            if located is error:
                raise
            raise located from error
        finally:
            self.current = outer

    def rewritten_files(self) -> set[str]:
        return {inspect.unwrap(each.function).__code__.co_filename for each in self._rewritten}

    def _rewrite(self, implementation: Implementation) -> bool:
        if not self.may_rewrite or implementation.wrapper or implementation in self._rewritten:
            return False
        try:
            self._rewritten[implementation] = Rewritten(implementation.function)
        except Exception:  # Its source can't be read, so the original error is the one to show.
            return False
        return True

    def _located(self, implementation: Implementation, error: Exception) -> Exception:
        """An error that begins with the line of the innermost hook that failed."""
        is_engines_own = type(implementation.plugin).__module__.startswith("hookrl.core")
        if hasattr(error, _IS_LOCATED) or (is_engines_own and isinstance(error, HookRLError)):
            return error
        place = self._place(implementation, error)
        if isinstance(error, HookRLError):
            error.args = (f"{place}\n{error}",)
        else:
            error = HookError(f"{place}\n{type(error).__name__}: {error}{_advice(error)}")
        setattr(error, _IS_LOCATED, True)
        return error

    def _place(self, implementation: Implementation, error: Exception) -> str:
        """The deepest line of the traceback that is in the hook's own file."""
        code = inspect.unwrap(implementation.function).__code__
        file, line = code.co_filename, code.co_firstlineno
        rewritten = self._rewritten.get(implementation)
        origins = rewritten.origins() if rewritten else {}
        for frame, number in traceback.walk_tb(error.__traceback__):
            place = (frame.f_code.co_filename, number)
            place = origins.get(place, place)
            if place[0] == file:
                line = place[1]
        text = f"{implementation.label} failed at {file}:{line}"
        if source := linecache.getline(file, line).strip():
            text += f"\n    {source}"
        return text


def _advice(error: Exception) -> str:
    if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
        return "\nUse tf.cond or tf.where here: a wrapper cannot branch on a tensor with `if`."
    if "required positional argument: 'seed'" in str(error):
        return "\nAdd `seed` to the hook's arguments, and pass it on."
    if "Only input tensors" in str(error) or "'value_function'" in str(error):
        return "\nUse policy.distribution(batch), or policy.forward(batch) for the model's outputs."
    if "has no attribute 'numpy'" in str(error):
        return (
            '\nHooks are traced, so tensors have no values yet. Set execution to "eager" to look.'
        )
    return ""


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
