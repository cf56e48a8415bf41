"""One policy's plugins, and the calling of their hooks."""

import contextlib
import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pluggy

from hookrl.core.base.errors import HookError, WarnOnce, did_you_mean
from hookrl.core.hooks.checks import Spec, check_plugin, plugin_label
from hookrl.core.hooks.plugins import PROJECT

# Who used each object last, by its id. A tenancy keeps its object, so the id is not given away.
_latest: "weakref.WeakValueDictionary[int, Tenancy]" = weakref.WeakValueDictionary()
_ANSWERED = object()


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One plugin's function for one hook."""

    hook: str
    label: str
    plugin: object = dataclasses.field(hash=False)  # A dataclass has no hash.
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    wrapper: bool
    traced: bool


class Caller(Protocol):
    """What the graph builder adds to each call of an implementation."""

    def seed(self, name: str) -> Any:
        """A seed that no other call gets."""

    def running(self, implementation: Implementation) -> contextlib.AbstractContextManager[None]:
        """A scope around the implementation's own code."""

    def convert(self, implementation: Implementation) -> Callable[..., Any]:
        """The function to call, which may be an AutoGraph rewrite."""

    def serves(self, implementation: Implementation, objective: str) -> bool:
        """Whether the implementation takes part in an objective."""


class ResultObserver(Protocol):
    """What the graph builder does with the result of each implementation."""

    def editing(
        self, implementation: Implementation, batch: Any, again: Callable[[Any], Any] | None
    ) -> contextlib.AbstractContextManager[None]:
        """A scope around a chained hook's changes. `again` calls it on another batch."""

    def adopt(self, batch: Any, returned: Mapping[str, Any]) -> None:
        """Give the batch of a chained hook the columns that an implementation returned."""

    def returned(self, implementation: Implementation, result: Any, inner: Any) -> None:
        """`inner` is what a wrapper got from the others."""


class Tenancy:
    """The attributes that building one policy set on a plugin: its config, and those of `setup`."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin
        self._attributes: dict[str, Any] = getattr(plugin, "__dict__", {})
        # Those that any policy's construction has set. All the plugin's tenancies share this set.
        earlier = _latest.get(id(plugin))
        self.names: set[str] = earlier.names if earlier else set()
        self.left: dict[str, Any] = {}
        self.running_hooks = 0
        self.enter()
        self._found = dict(self._attributes)

    def settle(self) -> None:
        """Call once the policy is built."""
        for name, value in self._attributes.items():
            if name not in self._found or self._found[name] is not value:
                self.names.add(name)
        self._found = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Around each of the plugin's hooks, which may run inside one for a teammate."""
        outer = _latest.get(id(self._plugin))
        self.enter()
        self.running_hooks += 1
        try:
            yield
        finally:
            self.running_hooks -= 1
            if outer is not None and outer.running_hooks:
                outer.enter()

    def enter(self) -> None:
        other = _latest.get(id(self._plugin))
        if other is self:
            return
        if other is not None:
            other.left = dict(self._attributes)
        for name in self.names & self.left.keys():
            self._attributes[name] = self.left[name]
        self.left = {}
        _latest[id(self._plugin)] = self


class HookManager:
    """Registers plugins from the lowest precedence to the highest, and combines their results.

    pluggy orders and nests the calls. Each implementation is registered behind an adapter, which
    gives it the arguments that it names, a seed of its own, and the caller's scope.
    """

    def __init__(
        self,
        specs: Mapping[str, Spec],
        caller: Caller,
        observer: ResultObserver,
        policy: Callable[[], object],
    ) -> None:
        """`policy()` gives the argument of that name. A weak reference lets the policy be freed."""
        self.specs, self._policy = specs, policy
        self._caller, self._observer = caller, observer
        self.plugins: list[object] = []
        self._tenancies: Mapping[int, Tenancy] = {}
        self._warn_once = WarnOnce()
        self._implementations: dict[str, list[Implementation]] = {name: [] for name in specs}
        self.called: set[str] = set()
        self.running: list[str] = []
        self._asked: set[Implementation] = set()
        self._answered: set[Implementation] = set()
        self._pluggy = pluggy.PluginManager(PROJECT)
        self._pluggy.add_hookspecs(_adapt_specs(specs))
        self._register({name: _combiner(spec) for name, spec in specs.items()}, wrappers=True)

    def add_plugins(
        self, plugins: Sequence[object], algorithm: str, tenancies: Mapping[int, Tenancy]
    ) -> None:
        """Call once, with all plugins. `tenancies` has those that may be shared, by their ids."""
        self.plugins, self._tenancies = list(plugins), tenancies
        found = []
        for plugin in plugins:
            if sum(plugin is other for other in plugins) > 1:
                raise HookError(f"{plugin_label(plugin)} is in hooks twice.")
            check_plugin(plugin, self.specs, algorithm)
            for implementation in self._find(plugin):
                self._implementations[implementation.hook].insert(0, implementation)
                found.append(implementation)
        # pluggy calls the last one first, and setup must reach the algorithm before the others.
        others = [each for each in found if each.hook != "setup"]
        for implementation in others + self._implementations["setup"]:
            adapt = self._wrapper if implementation.wrapper else self._plain
            self._register({implementation.hook: adapt(implementation)}, implementation.wrapper)

    def implementations(self, hook: str) -> list[Implementation]:
        """A hook's implementations, from the highest precedence to the lowest."""
        return self._implementations[hook]

    def policy(self) -> Any:
        """The policy whose hooks these are."""
        return self._policy()

    def is_used(self, hook: str) -> bool:
        """Whether a hook has an implementation."""
        return bool(self._implementations[hook])

    def shadowed(self, hook: str) -> list[Implementation]:
        """Those that have never been asked, because one before them has answered."""
        plain = [each for each in self._implementations[hook] if not each.wrapper]
        return [
            each
            for place, each in enumerate(plain)
            if each not in self._asked and self._answered & set(plain[:place])
        ]

    def roles(self, hook: str) -> list[tuple[str, str]]:
        """Each implementation's label and part, in the order of the calls."""
        results, found = self.specs[hook].rules.results, self._implementations[hook]
        roles = [(each.label, "wraps") for each in found if each.wrapper]
        plain = [each for each in found if not each.wrapper]
        for each in plain[::-1] if hook == "setup" else plain:
            role = {"all": "runs", "lcm": "combined"}.get(results, results)
            if results == "first":
                if each in self._asked:
                    role = "answers" if each in self._answered else "passes"
                else:
                    role = "shadowed" if each in self.shadowed(hook) else "not called"
            roles.append((each.label, role))
        return roles

    def answering(self, hook: str) -> list[str]:
        """The labels of those that have given, or wrapped, a result."""
        found = self._implementations[hook]
        return [each.label for each in found if each.wrapper or each in self._answered]

    def blame(self, hook: str) -> str:
        """Whom to name in an error about a hook's result."""
        return " and ".join(self.answering(hook)) or hook

    def call(self, hook: str, /, **arguments: Any) -> Any:
        """Call a hook and return its combined result."""
        if hook not in self.specs:
            raise HookError(f"There is no hook {hook}.{did_you_mean(hook, self.specs)}")
        arguments = {**self.specs[hook].defaults, **arguments}
        expected = set(self.specs[hook].arguments) - {"policy", "seed"}
        if set(arguments) != expected:
            raise HookError(f"{hook} takes {sorted(expected)}, and was given {sorted(arguments)}.")
        self.called.add(hook)
        self.running.append(hook)
        try:
            return getattr(self._pluggy.hook, hook)(call=arguments)
        finally:
            self.running.pop()

    def _register(self, functions: Mapping[str, Callable[..., Any]], wrappers: bool) -> None:
        mark = pluggy.HookimplMarker(PROJECT)(wrapper=wrappers)
        members = {name: staticmethod(mark(function)) for name, function in functions.items()}
        self._pluggy.register(type("Adapter", (), members)())

    def _find(self, plugin: object) -> list[Implementation]:
        reader = pluggy.PluginManager(PROJECT)
        reader.register(plugin)
        return [
            Implementation(
                caller.name,
                f"{plugin_label(plugin)}.{found.function.__name__}",
                plugin,
                found.function,
                found.argnames,
                found.wrapper,
                self.specs[caller.name].rules.traced,
            )
            for caller in dict.fromkeys(reader.get_hookcallers(plugin) or [])
            for found in caller.get_hookimpls()
        ]

    def _arguments(self, implementation: Implementation, call: dict[str, Any]) -> list[Any]:
        offered = {**call, "policy": self._policy()}
        if "seed" in implementation.arguments:
            offered["seed"] = self._caller.seed(implementation.label)
        return [offered[name] for name in implementation.arguments]

    def _skips(self, implementation: Implementation, call: dict[str, Any]) -> bool:
        return "objective" in call and not self._caller.serves(implementation, call["objective"])

    @contextlib.contextmanager
    def _running(self, implementation: Implementation) -> Iterator[None]:
        tenancy = self._tenancies.get(id(implementation.plugin))
        entered = tenancy.entered() if tenancy else contextlib.nullcontext()
        with entered, self._caller.running(implementation):
            yield

    def _editing(
        self,
        implementation: Implementation,
        call: dict[str, Any],
        run: Callable[[dict[str, Any]], Any] | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        spec = self.specs[implementation.hook]
        if spec.rules.results != "chained" or spec.rules.passes_value:
            return contextlib.nullcontext()
        name = spec.arguments[0]
        again = None if run is None else lambda other: run({**call, name: other})
        return self._observer.editing(implementation, call[name], again)

    def _plain(self, implementation: Implementation) -> Callable[..., Any]:
        rules = self.specs[implementation.hook].rules

        def run(call: dict[str, Any]) -> Any:
            arguments, result = self._arguments(implementation, call), None
            with self._running(implementation):
                result = self._caller.convert(implementation)(*arguments)
            self._asked.add(implementation)
            if result is not None or rules.none_answers:
                self._answered.add(implementation)
            return self._accept(implementation, result, None, call)

        def adapter(call: dict[str, Any]) -> Any:
            if self._skips(implementation, call):
                return None
            with self._editing(implementation, call, run):
                result = run(call)
            return _ANSWERED if rules.none_answers else result

        return adapter

    def _wrapper(self, implementation: Implementation) -> Callable[..., Any]:
        def finish(generator: Generator[None, Any, Any], inner: Any) -> Any:
            with self._running(implementation):
                try:
                    generator.send(inner)
                except StopIteration as finished:
                    return finished.value
                raise HookError(f"{implementation.label} yields twice; a wrapper yields once.")

        def adapter(call: dict[str, Any]) -> Generator[None, Any, Any]:
            if self._skips(implementation, call):
                return (yield)
            generator = implementation.function(*self._arguments(implementation, call))
            with self._editing(implementation, call):
                try:
                    with self._running(implementation):
                        next(generator)
                except StopIteration:
                    raise HookError(f"{implementation.label} returned before its yield.") from None
            inner = yield
            with self._editing(implementation, call):
                result = finish(generator, inner)
                if result is None and inner is not None:
                    raise HookError(
                        f"{implementation.label} is a wrapper and returned nothing. "
                        "Write `result = yield`, then return the result."
                    )
                return self._accept(implementation, result, inner, call)

        return adapter

    def _accept(
        self, implementation: Implementation, result: Any, inner: Any, call: dict[str, Any]
    ) -> Any:
        """Check an implementation's result, and hand a chained one on to the next."""
        if result is None:
            return None
        self._observer.returned(implementation, result, inner)
        spec = self.specs[implementation.hook]
        results, chained = spec.rules.results, spec.arguments[0]
        if spec.rules.passes_value:
            call[chained] = result
            return result
        if results == "all":
            self._use_unasked(implementation, result, call)
        if results in ("merged", "chained") and not isinstance(result, Mapping):
            kind = type(result).__name__
            raise HookError(f"{implementation.label} must return a dict, not {kind}.")
        if results == "chained":
            self._observer.adopt(call[chained], result)
            return call[chained]
        return result

    def _use_unasked(
        self, implementation: Implementation, result: Any, call: dict[str, Any]
    ) -> None:
        """Other libraries log a callback's dict, and stop at its `False`."""
        label, is_given = implementation.label, any(result is value for value in call.values())
        if result is False:
            raise HookError(
                f"{label} returned False, which has no effect. To end training, call "
                "policy.request_stop(); to refuse something, raise hookrl.HookRLError."
            )
        if isinstance(result, Mapping) and not is_given:
            if self.specs[implementation.hook].rules.extends_result:
                call["result"].update(result)
            else:
                self._warn_once(
                    f"{label} returned a dict, which has no effect. To log numbers, return them "
                    "from stats_fn or on_train_result."
                )


def _adapt_specs(specs: Mapping[str, Spec]) -> type:
    """The specs as pluggy sees them: each takes the one dict of the call's arguments."""

    def adapted(spec: Spec) -> Any:
        def hook(call: dict[str, Any]) -> None: ...

        mark = pluggy.HookspecMarker(PROJECT)(firstresult=spec.rules.results == "first")
        return staticmethod(mark(hook))

    return type("Specs", (), {name: adapted(spec) for name, spec in specs.items()})


def _combiner(spec: Spec) -> Callable[..., Any]:
    """The innermost wrapper of a hook, so that users' wrappers see one combined result."""

    def combine(call: dict[str, Any]) -> Generator[None, Any, Any]:
        answers = yield
        match spec.rules.results:
            case "first":
                return None if answers is _ANSWERED else answers
            case "summed":
                return functools.reduce(operator.add, answers) if answers else 0.0
            case "merged":
                return {key: value for part in reversed(answers) for key, value in part.items()}
            case "chained":
                return call[spec.arguments[0]]
            case "lcm":
                return math.lcm(*answers)
        return None

    return combine


class HookRelay:
    """`policy.hook`: each attribute calls the hook of that name, with keyword arguments."""

    def __init__(self, manager: HookManager) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._manager.specs:
            raise AttributeError(f"This algorithm has no hook {name}.")
        return functools.partial(self._manager.call, name)
