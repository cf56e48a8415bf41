"""What surrounds each call of a traced hook: its seed, its rewriting, and its errors."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hookrl.core.agent.counters import RandomStreams
from hookrl.core.agent.scopes import Scopes
from hookrl.core.base.errors import HookError, HookRLError
from hookrl.core.hooks.implementation import Implementation
from hookrl.core.xla.autograph import Rewritten
from hookrl.core.xla.hook_names import ops_of_hook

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
