"""One runner: copies of the policies that act in their own environments, and how it is built."""

import contextlib
import linecache
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hookrl.core.base.errors import ConfigError, HookRLError, HookRLWarning
from hookrl.core.base.pickling import Pickled
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.ids import is_env, record_env
from hookrl.core.envs.lanes import Seating
from hookrl.core.envs.opening import FirstCopy, first_copy, open_training_envs, training_copies
from hookrl.core.loop.backlog import Recorder
from hookrl.core.loop.wiring import clock_for, env_feed_for, program_for
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.variables import assign_values
from hookrl.core.parts.build import building_as, excusing
from hookrl.core.parts.parts import HookRecord, Parts
from hookrl.core.policy.loading import remake_model
from hookrl.core.policy.policy import Policy
from hookrl.core.policy.saving import origin_of_shared_model
from hookrl.core.teams.roster import PolicyMapping, Roster
from hookrl.core.xla.variables import is_seed_state


class Assignment(NamedTuple):
    """The learner's seating, each group's columns, and the most steps of one order."""

    seating: Seating
    specs: list[dict[str, Any]]
    length: int


class Order(NamedTuple):
    """What the learner sends: take these steps, with each policy's weights, steps and updates."""

    assignment: Assignment
    weights: list[dict[str, Any]]
    counts: list[tuple[int, int]]
    timestep: int
    steps: int


class Fragment(NamedTuple):
    """What comes back, by group. `restarted` says that it doesn't go on from the one before."""

    matrices: list[list[Any]]
    final_infos: list[list[tuple[int, dict[Any, Any]]]]
    restarted: bool
    warnings: list[str]
    doubts: dict[Any, str]


class Runner:
    """Acts with the same pieces, and in the same execution modes, as a run in one process."""

    def __init__(self, roster: Roster, env: Any, index: int) -> None:
        self._roster, self._is_ready = roster, False
        for parts in roster.parts.values():
            parts.streams.identity += (index + 1,)
            for variable in filter(is_seed_state, parts.state.variables().values()):
                variable.assign_add([index + 1, 0])
        self._warnings: list[str] = []
        configs = [roster.parts[name].config for name in roster.trained]
        with (
            self._keeping_warnings(),
            first_copy(env, roster.first.codecs.observation_space, True) as first,
        ):
            self._envs = open_training_envs(first, configs, {})
            self._found = (
                FirstCopy(str(first.env), first.agents, None),
                training_copies(first, configs),
            )

    def describe(self) -> tuple[FirstCopy, int]:
        """Its environment by name, and how many copies of that it has."""
        return self._found

    def take_on(self, assignment: Assignment) -> None:
        whole, specs, length = assignment
        self._members = members = {name: self._roster.parts[name] for name in whole.ids}
        self._roster.link(whole.ids)
        seating = whole._replace(copies=self._found[1])
        counts = [parts.counters.timestep for parts in members.values()]
        with placed_on(self._roster.first.device):
            lanes, clock = list(map(seating.lanes, members)), clock_for(members, whole)
            self._recorder = Recorder(clock, specs, lanes, length, counts)
            self._feed = env_feed_for(members, seating, self._recorder, specs, self._envs)
            if isinstance(self._envs, HostEnvs):
                self._feed.attach(self._envs)
            self._program, self._is_ready = program_for(members, self._recorder, self._feed), True

    def ask_envs(self, requests: list[Any]) -> list[Any]:
        if not isinstance(self._envs, HostEnvs):
            raise HookRLError("A TensorEnv has no copies to call or to change.")
        return list(self._envs.ask(requests))

    def collect(self, order: Order) -> Fragment:
        if not self._is_ready:  # It has taken the place of one that died.
            self.take_on(order.assignment)
        feed, recorder = self._feed, self._recorder
        members = zip(self._members.values(), order.weights, order.counts, strict=True)
        timesteps = [(feed.clock.timestep, order.timestep)]
        for parts, weights, (timestep, updates) in members:
            assign_values(parts.acting_variables(), weights)
            parts.counters.num_grad_updates.assign(updates)
            timesteps.append((parts.counters.timestep, timestep))
        for variable, timestep in timesteps:  # Never backwards, as they seed the actions.
            variable.assign(max(timestep, int(variable)))
        with self._keeping_warnings():
            feed.prepare(lambda: False)
            self._program.run(order.steps, 0)
            feed.raise_fault()
        messages, self._warnings = self._warnings, []
        restarted, recorder.restarted = recorder.restarted, False
        infos = [
            [(lane, _plain_part(info)) for lane, queue in own.items() for info in queue]
            for own in feed.final_infos
        ]
        return Fragment(recorder.take(), infos, restarted, messages, feed.doubts())

    @contextlib.contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """hookrl's own go to the learner, where the user sees them."""
        show = warnings.showwarning

        def keep(message: Any, category: type[Warning], *place: Any) -> None:
            if issubclass(category, HookRLWarning):
                self._warnings.append(str(message))
            else:
                show(message, category, *place)

        warnings.showwarning = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            warnings.showwarning = show

    def close(self) -> None:
        if isinstance(self._envs, HostEnvs):
            self._envs.close()


def _plain_part(info: dict[Any, Any]) -> dict[Any, Any]:
    """Its numbers, text and arrays, as the learner may be unable to unpickle another object."""

    def is_plain(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return not leaf.dtype.hasobject
        return leaf is None or type(leaf) in (bool, int, float, str, bytes)

    def is_sent(value: Any) -> bool:
        if type(value) is dict:
            return all(map(is_plain, value)) and all(map(is_sent, value.values()))
        return all(map(is_sent, value)) if type(value) in (list, tuple) else is_plain(value)

    return {key: value for key, value in info.items() if is_plain(key) and is_sent(value)}


class RunnerRecipe:
    """A runner's policies and its environment."""

    def __init__(self, roster: Roster, env: Any) -> None:
        if is_env(env):
            raise ConfigError(
                "num_env_runners needs an id or a factory, from which each runner makes its own "
                "environments, and not an environment object.",
                "num_env_runners",
            )
        self._policies = {name: _PolicyRecipe(parts) for name, parts in roster.parts.items()}
        self._trained = roster.trained
        # A worker doesn't know the ids that were registered in this process.
        spec = gym.registry.get((record_env(env) or {}).get("id", ""))
        self._env = Pickled.of("The environment", (env, spec), [env, spec and spec.entry_point])
        self._env.checked()

    def build(self, index: int) -> Runner:
        policies = {name: recipe.build() for name, recipe in self._policies.items()}
        env, spec = self._env.open()
        if spec is not None:
            gym.registry.setdefault(spec.id, spec)
        return Runner(Roster(policies, PolicyMapping(None, policies), self._trained), env, index)


class _PolicyRecipe:
    """Installed plugins travel by name, and the user's own as they were before their `setup`."""

    def __init__(self, parts: Parts) -> None:
        _refuse_acting_writes(parts)
        provenance, self._resolver = parts.provenance, parts.resolver
        self._origin = provenance.algorithm, provenance.distribution
        self._algorithm = None
        if not self._resolver.is_installed(*self._origin):
            label = f"The algorithm {self._origin[0]}"
            self._algorithm = Pickled.of(label, type(parts.algorithm)).checked()
        self._hooks = [
            x.checked() if isinstance(x, Pickled) else x for x in provenance.hooks_to_send
        ]
        self._origin_of_model = self._model = None
        if provenance.shares_model:
            self._origin_of_model = origin_of_shared_model(parts)
            if self._origin_of_model is None:
                self._model = _pack_model(parts.networks.model)
        self._edition, self._spaces = parts.networks.units.edition, parts.codecs.spaces
        self._agents, self._config = parts.agents, {**parts.config.to_dict(), "num_devices": 1}
        if parts.config.device == "gpu":  # Ray gives a runner none.
            self._config["device"] = "cpu"
        # AutoGraph reads a hook's source, which a notebook keeps only in memory.
        self._sources = {file: linecache.getlines(file) for file in parts.caller.rewritten_files()}

    def build(self) -> Policy:
        for file, lines in self._sources.items():
            linecache.cache[file] = (0, None, lines, file)
        if self._algorithm is not None:
            self._resolver.register(*self._origin, self._algorithm.open())
        hooks = [
            self._resolver.extension_name(each.name, each.distribution)
            if isinstance(each, HookRecord)
            else each.open()
            for each in self._hooks
        ]
        # The learner has been judged, and has given the warnings.
        with warnings.catch_warnings(action="ignore"), excusing(self._config, faults=True):
            policy_class = self._resolver.policy_class(*self._origin)
            model = self._model and self._model.open()
            if self._origin_of_model:
                model = remake_model(self._origin_of_model, hooks, self._resolver)
            with building_as(self._edition):
                given = {"hooks": hooks, "existing_model": model, "agents": self._agents}
                return policy_class(*self._spaces, self._config, **given)


def _refuse_acting_writes(parts: Parts) -> None:
    for name, variable in parts.state.weights().items():
        if hook := parts.findings.acting_writes.get(id(variable.handle)):
            raise ConfigError(
                f"{hook} changes {name} while acting, and what a runner writes never reaches the "
                "learner. Return the value from extra_action_out_fn, and write it in "
                "postprocess_trajectory; or leave num_env_runners at 0.",
                "num_env_runners",
            )


def _pack_model(model: Any) -> Pickled:
    pickled = Pickled.of("existing_model", model)
    try:
        pickled.checked().open()
    except Exception as error:  # Keras fails in many ways, on a class that it doesn't know.
        raise ConfigError(
            "existing_model cannot be sent to the runners, as Keras cannot build it again. Make "
            "the model in a make_model hook instead, or leave num_env_runners at 0.",
            "num_env_runners",
        ) from error
    return pickled
