"""What surrounds each call of a traced hook: its seed, its scope, and its errors."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import linecache
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hookrl.core.base.errors import HookError, HookRLError, warn
from hookrl.core.hooks.manager import Implementation
from hookrl.core.ops.random import make_seed
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.hook_names import ops_of_hook
from hookrl.core.xla.model_losses import ModelLosses
from hookrl.core.xla.shared_passes import SharedPasses


class NeedsAutoGraphError(Exception):
    """A hook used a tensor in Python control flow; tracing must start again with it rewritten."""


class NoSuchOutputError(KeyError):
    """A hook read the outputs of an update whose gradients were computed elsewhere."""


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


class Runtime:
    """The graph's side of `HookManager`."""

    def __init__(self, seed: int) -> None:
        self.faults = Faults()
        self.primary_objective = ""
        # The objectives of each loss term that doesn't serve the primary one.
        self.routes: dict[Implementation, list[str]] = {}
        self.running_plugin: object = None
        # The innermost traced hook that is running.
        self.current: Implementation | None = None
        self.may_rewrite = False
        # A runner adds its number, so that it draws other random numbers than the rest.
        self.identity: tuple[int, ...] = (seed,)
        self._rewritten: dict[Implementation, Callable[..., Any]] = {}
        self._local = threading.local()

    @property
    def in_graph_call(self) -> bool:
        return getattr(self._local, "scope", None) is not None

    @property
    def scope(self) -> Scope:
        if not self.in_graph_call:
            raise HookError(
                "This works only inside a traced hook. Outside one, use compute_actions or "
                "compute_log_likelihoods."
            )
        scope: Scope = self._local.scope
        return scope

    @contextlib.contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        outer, self._local.scope = getattr(self._local, "scope", None), scope
        try:
            yield
        finally:
            self._local.scope = outer

    def seed(self, name: str) -> tf.Tensor:
        scope = self.scope
        scope.calls[name] += 1
        return self.stream(f"{scope.name}/{name}/{scope.calls[name]}", scope.counter)

    def stream(self, name: str, counter: Any) -> tf.Tensor:
        return make_seed("/".join([*map(str, self.identity), name]), counter)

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
            self.running_plugin = implementation.plugin
            yield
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
            if isinstance(error, NoSuchOutputError) and not implementation.wrapper:
                warn(
                    f"{implementation.label} is cut short in apply_gradients, as it reads "
                    f"outputs[{error}], and these gradients were computed elsewhere. Look with "
                    "`in` first."
                )
                return
            # AutoGraph is slow to run, so only a hook that turns out to need it is rewritten.
            if isinstance(error, TypeError) and self._rewrite(implementation):
                raise NeedsAutoGraphError from error
            if getattr(error, "_located", False):
                raise
            message = f"{self._locate(implementation, error)}\n"
            if isinstance(error, HookRLError):
                if not type(implementation.plugin).__module__.startswith("hookrl.core"):
                    error.args = (f"{message}{error}",)
                    error._located = True  # type: ignore[attr-defined]
                raise
            located = HookError(f"{message}{type(error).__name__}: {error}{_advice(error)}")
            located._located = True  # type: ignore[attr-defined]
            raise located from error
        finally:
            self.current = outer

    def rewritten_files(self) -> set[str]:
        return {inspect.unwrap(each.function).__code__.co_filename for each in self._rewritten}

    def _rewrite(self, implementation: Implementation) -> bool:
        if not self.may_rewrite or implementation.wrapper or implementation in self._rewritten:
            return False
        function = implementation.function
        try:
            rewritten = tf.autograph.to_graph(getattr(function, "__func__", function))
        except Exception:  # Its source can't be read, so the original error is the one to show.
            return False
        bound = [function.__self__] if inspect.ismethod(function) else []
        self._rewritten[implementation] = functools.partial(rewritten, *bound)
        return True

    def _locate(self, implementation: Implementation, error: Exception) -> str:
        """The deepest line of the traceback that is in the hook's own file."""
        code = inspect.unwrap(implementation.function).__code__
        file, line = code.co_filename, code.co_firstlineno
        rewritten = getattr(self._rewritten.get(implementation), "func", None)
        origins = {
            tuple(place): (origin.loc.filename, origin.loc.lineno)
            for place, origin in getattr(rewritten, "ag_source_map", {}).items()
        }
        for frame, number in traceback.walk_tb(error.__traceback__):
            place = (frame.f_code.co_filename, number)
            place = origins.get(place, place)
            if place[0] == file:
                line = place[1]
        source = linecache.getline(file, line).strip()
        return f"{implementation.label} failed at {file}:{line}" + f"\n    {source}" * bool(source)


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
