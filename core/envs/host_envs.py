"""Steps copies of an environment in Python: in turn, in processes, or as a `VectorEnv`."""

import contextlib
import functools
import gc
import multiprocessing.connection
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy as shallow_copy
from copy import deepcopy
from typing import Any, cast

import cloudpickle
import gymnasium as gym
import numpy as np
import tree
from gymnasium.vector import AutoresetMode

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.base.interrupts import may_hang
from hookrl.core.batch.schema import InfoColumn
from hookrl.core.envs import pools
from hookrl.core.envs.agent_games import RandomSeat, new_game
from hookrl.core.envs.env_worker import (
    EnvWorker,
    Messenger,
    copy_failed,
    deliver,
    let_go,
    pack_factory,
    workers_for,
)
from hookrl.core.envs.games import (
    FILLER,
    STARTS,
    TERMINATED,
    TRUNCATED,
    Score,
    Seat,
    as_float,
    call_method,
    copy_of_info,
    for_agent,
    read_ends,
    read_flag,
)
from hookrl.core.envs.restarts import Restarts
from hookrl.core.envs.step_arrays import LaneSeat, StepArrays
from hookrl.core.envs.wrappers import Attributes, SetAttribute, owner_of
from hookrl.core.ops.nests import by_path
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import ActionCodec

# How each copy's open episode began, as JSON, and the actions since, as arrays by name.
OpenEpisodes = tuple[list[Any], dict[str, Any]]


def env_seeds(count: int, *entropy: int) -> list[int]:
    """Seeds for `reset` that don't overlap between runs with neighbouring seeds."""
    return [int(seed) for seed in np.random.SeedSequence(entropy).generate_state(count) >> 1]


class HostEnvs:
    """Some copies of an environment that reset themselves. They read and write `StepArrays`.

    Attributes:
        owned: whether hookrl made them, and so closes them.
        local: those that were made in this process, with their wrappers. They may be closed.
        scores: by copy, that of the episode since `reset`, once it has ended under a `limit`.
        replaced: the copies that have been replaced since `reset`.
    """

    def __init__(self, local: list[Any], agents: Agents, num_envs: int, owned: bool) -> None:
        self.local, self.agents, self.num_envs, self.owned = local, agents, num_envs, owned
        self.restarts, self.replaced, self._seeds = Restarts(num_envs), set[int](), [0] * num_envs

    def may_mind_thread(self) -> bool:
        """Whether they may need to be stepped on the thread that made them, as OpenGL does."""
        inner = self.local[0].unwrapped
        is_known = type(inner).__module__.startswith(("ale_py.", pools.__name__))
        return not is_known or inner.render_mode == "human"

    def bind(self, lanes: Sequence[StepArrays], limit: float | None = None, seed: int = 0) -> None:
        """Seat the agents; any without a lane acts at random. Episodes are cut at `limit` steps."""
        self.lanes, self.limit, self.scores = lanes, limit, dict[int, Score]()
        may_lose_steps = self.restarts.most and limit is None
        self._waiting = [arrays for arrays in lanes if arrays.spec.may_wait or may_lose_steps]
        self._seats: list[dict[Any, Seat]] = [{} for _ in range(self.num_envs)]
        for arrays in lanes:
            for lane in range(arrays.spec.count):
                copy, place = divmod(lane, len(arrays.spec.agents))
                self._seats[copy][arrays.spec.agents[place]] = LaneSeat(arrays, lane)
        for place, agent in enumerate([x for x in self.agents if x not in self._seats[0]]):
            for seats, own in zip(self._seats, env_seeds(self.num_envs, seed, place), strict=True):
                seats[agent] = RandomSeat(self.agents.action_spaces[agent], own)

    def _clear_flags(self, copy: int | None = None) -> None:
        """Before a step of one copy or of all: no lane that may wait has done anything yet."""
        for arrays in self._waiting:
            width = len(arrays.spec.agents)
            lanes = slice(None) if copy is None else slice(copy * width, (copy + 1) * width)
            arrays.flags[lanes] = FILLER

    @may_hang()
    def reset(self, seeds: list[int]) -> None:
        for matrix in (matrix for arrays in self.lanes for matrix in arrays.matrices):
            matrix[...] = 0  # A lane that sits out would keep a bad value for ever.
        self._clear_flags()
        self.scores, self.replaced, self._seeds = {}, set(), list(seeds)
        self._reset(seeds)

    def _reset(self, seeds: list[int]) -> None:
        raise NotImplementedError

    def _recover(self, copies: Sequence[int], error: Exception) -> None:
        """Replace some copies that have failed together, if that is allowed."""
        while True:
            self.restarts.count(copies, error)
            self.replaced.update(copies)
            for copy in copies:
                self._seeds[copy] = env_seeds(1, self._seeds[copy], copy)[0]
                for arrays in self.lanes:
                    _cut_short(arrays, copy)
            try:
                return self._replace(copies)
            except Exception as again:
                error = again

    def _replace(self, copies: Sequence[int]) -> None:
        """Make them anew, and reset them."""
        raise NotImplementedError

    def begin_step(self) -> None:
        """Start on the lanes' actions, if that needs no waiting. The next `step` has the same."""

    def step(self) -> None:
        """Take the lanes' actions."""
        raise NotImplementedError

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        """Pass each copy to its own `CallMethod` or `SetAttribute`."""
        raise NotImplementedError

    def open_episodes(self) -> OpenEpisodes:
        return [], {}

    def replay(self, episodes: list[Any], arrays: Mapping[str, Any]) -> str | None:
        """Take what `open_episodes` gave. Returns why that failed, if it did."""
        return "the episodes of a VectorEnv or of async copies cannot be replayed"

    def close(self) -> None:
        for env in self.local if self.owned else ():
            env.close()


def _cut_short(arrays: StepArrays, copy: int) -> None:
    """A filler that is truncated ends its lane's episode at the step before."""
    width = len(arrays.spec.agents)
    for lane in range(copy * width, (copy + 1) * width):
        flags = arrays.flags[lane] & (FILLER | TERMINATED | TRUNCATED)
        if not flags:
            arrays.final_infos[lane].append({})
        arrays.flags[lane] = flags if flags & TERMINATED else flags | TRUNCATED


class LocalEnvs(HostEnvs):
    """Copies in this process, which are stepped in turn. With their `factory`, they are owned."""

    def __init__(self, envs: list[Any], agents: Agents, factory: Callable[[], Any] | None) -> None:
        super().__init__(envs, agents, len(envs), owned=factory is not None)
        self._games, self._factory = [new_game(env, agents) for env in envs], factory

    def bind(self, lanes: Sequence[StepArrays], limit: float | None = None, seed: int = 0) -> None:
        super().bind(lanes, limit, seed)
        for game, seats in zip(self._games, self._seats, strict=True):
            game.seats, game.limit, game.score = seats, limit, None

    def _reset(self, seeds: list[int]) -> None:
        for copy, seed in enumerate(seeds):
            try:
                self._games[copy].reset(seed)
            except Exception as error:
                self._recover([copy], error)

    def _replace(self, copies: Sequence[int]) -> None:
        (copy,) = copies
        assert self._factory is not None
        with contextlib.suppress(Exception):
            self.local[copy].close()
        self.local[copy] = self._factory()
        self.restarts.prepare(self.local[copy])
        game = self._games[copy] = new_game(self.local[copy], self.agents)
        game.seats, game.limit = self._seats[copy], self.limit
        for request in self.restarts.attributes[copy].values():
            request(game.attributes)
        game.reset(self._seeds[copy])

    @may_hang()
    def step(self) -> None:
        if self._waiting:
            self._clear_flags()
        for game in self._games:
            if game.score is None:
                try:
                    game.step()
                except Exception as error:
                    self._recover([self._games.index(game)], error)
        if self.limit is not None:
            self.scores = {i: game.score for i, game in enumerate(self._games) if game.score}

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        self.restarts.remember(requests)
        return [ask(game.attributes) for ask, game in zip(requests, self._games, strict=True)]

    def _name(self, copy: int, agent: Any) -> str:
        return f"{copy}/{'actions' if agent is None else self.agents.ids.index(agent)}"

    def open_episodes(self) -> OpenEpisodes:
        journals, arrays = [game.journal() for game in self._games], dict[str, Any]()
        for copy, (_, taken) in enumerate(journals):
            for agent, own in taken.items():
                actions = tree.map_structure(lambda *leaves: np.array(leaves), *own)
                arrays |= by_path(self._name(copy, agent), actions)
        return [began for began, _ in journals], arrays

    def replay(self, episodes: list[Any], arrays: Mapping[str, Any]) -> str | None:
        if not episodes:
            return super().replay(episodes, arrays)
        if any(began["steps"] is None for began in episodes):
            return "an episode was too long to record"
        self._seeds = [began.get("number", 0) for began in episodes]
        codecs = {x: ActionCodec(space, False) for x, space in self.agents.action_spaces.items()}
        for copy, (game, began) in enumerate(zip(self._games, episodes, strict=True)):
            taken = {}
            for agent, codec in codecs.items():
                leaves = [arrays.get(x, []) for x in by_path(self._name(copy, agent), codec.specs)]
                taken[agent] = [codec.row(leaves, row) for row in range(len(leaves[0]))]
            try:
                if not game.replay(began, taken, functools.partial(self._clear_flags, copy)):
                    return "replaying an episode's actions ended it"
            except Exception as error:  # In another state, the old actions may well be illegal.
                return f"replaying an episode's actions raised {error!r}"
        return None


class AsyncEnvs(HostEnvs):
    """Copies in processes, which are replaced if they fail. `example` was made in this one."""

    def __init__(
        self, example: Any, agents: Agents, count: int, make: Callable[[], Any], workers: int | None
    ) -> None:
        super().__init__([example], agents, count, owned=True)
        gc.collect()  # Ends the workers of policies that have been dropped.
        self._factory = pack_factory(make, agents)
        self._workers = workers_for(count, self._factory, workers)
        self._is_stepping = False
        self._early: list[Any] | None = None

    def may_mind_thread(self) -> bool:
        return False

    def _send(self, command: str, arguments: Sequence[Any]) -> None:
        for worker in self._workers:
            worker.send(command, [arguments[copy] for copy in worker.copies])

    def _receive(self) -> list[Any]:
        """Each worker's answers, or its failure. All answer, so that the sound ones can be kept."""
        answers: list[Any] = []
        for worker in self._workers:
            try:
                answers.append(worker.receive())
            except Exception as error:
                answers.append(error)
        return answers

    def _deliver_all(self, by_worker: list[Any]) -> None:
        for worker, answers in zip(list(self._workers), by_worker, strict=True):
            if isinstance(answers, Exception):
                self._recover(worker.copies, answers)
            else:
                self._deliver(worker.copies, answers)

    def _deliver(self, copies: Sequence[int], answers: list[Any]) -> None:
        for copy, (notes, score) in zip(copies, answers, strict=True):
            self.scores.pop(copy, None)
            if score:
                self.scores[copy] = score
            for agent, own in notes.items():
                try:
                    deliver(own, self._seats[copy][agent])
                except DataError as error:
                    raise for_agent(agent, error) from None

    def _renew(self, index: int) -> EnvWorker:
        self._workers[index].close()
        self._workers[index] = EnvWorker(self._workers[index].copies, self._factory)
        return self._workers[index]

    def _start(self, copy: int) -> tuple[Any, ...]:
        """The argument of the command `reset`."""
        seats = self._seats[copy].items()
        sent = {agent: Messenger(x) if isinstance(x, LaneSeat) else x for agent, x in seats}
        attributes = cloudpickle.dumps(list(self.restarts.attributes[copy].values()))
        return sent, self.limit, self._seeds[copy], attributes

    def _reset(self, seeds: list[int]) -> None:
        self._is_stepping, self._early = False, None
        for index, worker in enumerate(self._workers):
            if not worker.is_sound:
                self._renew(index)
        self._send("reset", list(map(self._start, range(self.num_envs))))
        self._deliver_all(self._receive())

    def _replace(self, copies: Sequence[int]) -> None:
        worker = self._renew([each.copies for each in self._workers].index(cast(range, copies)))
        worker.send("reset", list(map(self._start, copies)))
        self._deliver(copies, worker.receive())

    def begin_step(self) -> None:
        if not self._is_stepping:
            actions = [
                {agent: x.action() for agent, x in seats.items() if isinstance(x, LaneSeat)}
                for seats in self._seats
            ]
            self._send("step", actions)
            self._is_stepping = True

    @may_hang()
    def step(self) -> None:
        self.begin_step()
        answers, self._is_stepping, self._early = self._early or self._receive(), False, None
        self._clear_flags()
        self._deliver_all(answers)

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        if self._is_stepping:
            self._early = self._early or self._receive()
        if self._early and self.restarts.most:  # One that has failed must answer too.
            for index, answers in enumerate(self._early):
                if isinstance(answers, Exception):
                    self._renew(index)
        self.restarts.remember(requests)
        self._send("ask", list(map(cloudpickle.dumps, requests)))
        by_worker = self._receive()
        for failure in (each for each in by_worker if isinstance(each, Exception)):
            raise failure
        return [cloudpickle.loads(answer) for answers in by_worker for answer in answers]

    def close(self) -> None:
        let_go(self._workers)


class VectorEnvs(HostEnvs):
    """With the `factory` that made it, it is owned, and is made anew if it loses a worker."""

    def __init__(self, env: Any, agents: Agents, factory: Callable[[], Any] | None) -> None:
        super().__init__([env], agents, env.num_envs, owned=factory is not None)
        self._env, self._factory, self._is_broken = env, factory, False
        self._calls = [functools.partial(self._call, index) for index in range(env.num_envs)]
        # Vector environments can share one metadata dict, so their own attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._resetting = np.zeros(env.num_envs, bool)
        self._answers: dict[str, Any] = {}

    def _lost_copies(self) -> list[int]:
        """Those of an `AsyncVectorEnv` whose worker has raised or died."""
        root = self._env.unwrapped
        if not isinstance(root, gym.vector.AsyncVectorEnv):
            return []
        workers = enumerate(zip(root.parent_pipes, root.processes, strict=True))
        return [i for i, (pipe, process) in workers if pipe is None or not process.is_alive()]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        root, columns, self._answers = self._env.unwrapped, self.lanes[0].info_columns, {}
        try:
            with _faithful_infos(root, columns), _faithful_steps(root, columns):
                yield
        except BaseException as error:
            # A call that was cut short leaves the pipes out of step.
            self._is_broken = isinstance(root, gym.vector.AsyncVectorEnv)
            if isinstance(error, EOFError | ConnectionError) and self._is_broken:
                multiprocessing.connection.wait([each.sentinel for each in root.processes], 1)
            if isinstance(error, Exception) and (lost := self._lost_copies()):
                raise copy_failed(lost[0], error) from error
            raise

    def _rows(self, obs: Any, info: Any) -> list[tuple[Any, Any]]:
        """Each copy's observation and info."""
        values = gym.vector.utils.iterate(self._env.observation_space, obs)
        return [(value, _own_info(info, index)) for index, value in enumerate(values)]

    def _call(self, index: int, name: str) -> Any:
        env: Any = self._env.unwrapped
        if name not in self._answers:
            has = hasattr(env, "call") and all(env.call("has_wrapper_attr", name))
            self._answers[name] = env.call(name) if has else [None] * self.num_envs
        return self._answers[name][index]

    def _reset(self, seeds: list[int]) -> None:
        if self._factory is not None and (self._is_broken or self._lost_copies()):
            self.close()
            self._env, self._is_broken = self._factory(), False
            self.local = [self._env]
        elif lost := self._lost_copies():
            raise HookRLError(
                f"The VectorEnv has lost the worker of copy {lost[0]}. Make a new one, or pass a "
                "function that makes it, so that it can be replaced."
            )
        seed = seeds[0]  # Not every VectorEnv takes a list. It gives its copies the next ones.
        self._resetting[:] = False
        self._totals, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        with self._guarded():
            for index, (obs, info) in enumerate(self._rows(*self._env.reset(seed=seed))):
                self.lanes[0].write_reset(index, obs, info, self._calls[index])

    @may_hang()
    def step(self) -> None:
        (arrays,) = self.lanes
        with self._guarded():
            ended = self._write(*self._env.step(arrays.spec.codecs.actions.batch(arrays.actions)))
        arrays.flags[ended] |= STARTS
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended & ~self._resetting
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            with self._guarded():
                rows = self._rows(*self._env.reset(options={"reset_mask": ended}))
                for index in np.flatnonzero(ended).tolist():
                    arrays.write_reset(index, rows[index][0], rows[index][1], self._calls[index])

    def _write(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        """Returns which copies' episodes ended."""
        (arrays,), rewards = self.lanes, self._for_each_copy(rewards)
        terminated = self._flags(self._for_each_copy(terminated), "terminated")
        truncated = self._flags(self._for_each_copy(truncated), "truncated")
        ended = terminated | truncated
        for index, (value, own_info) in enumerate(self._rows(obs, info)):
            call, ends = self._calls[index], (terminated[index], truncated[index])
            if self._resetting[index]:
                arrays.flags[index], arrays.rewards[index] = FILLER, 0
                arrays.write_reset(index, value, own_info, call)
                continue
            if ended[index] and self._mode is AutoresetMode.SAME_STEP:
                arrays.write_reset(index, value, own_info, call)
                value, own_info = own_info["final_obs"], own_info.get("final_info", {})
                if not terminated[index]:
                    self._refuse_late_methods(index, own_info)
            arrays.write_step(index, value, rewards[index], ends, own_info, call)
            if self.limit is not None:
                self._count(index, as_float(rewards[index]), ended[index], own_info)
        return ended

    def _count(self, index: int, reward: float, has_ended: bool, info: Any) -> None:
        self._totals[index] += reward
        self._lengths[index] += 1
        if has_ended or self._lengths[index] == self.limit:
            total, length = float(self._totals[index]), int(self._lengths[index])
            score = Score({None: total}, {None: copy_of_info(info)}, length, not has_ended)
            self.scores.setdefault(index, score)
            self._totals[index] = self._lengths[index] = 0

    def _refuse_late_methods(self, index: int, final_info: Any) -> None:
        """A copy that has been reset would answer for its next episode."""
        for key, column in self.lanes[0].info_columns.items():
            is_asked = column.method is not None and final_info.get(key) is None
            if is_asked and self._call(index, str(column.method)) is not None:
                raise DataError(
                    f"This VectorEnv resets a truncated copy before its {column.method}() can be "
                    f"called. Give the value as info[{key!r}], or use another autoreset mode."
                )

    def _flags(self, values: Any, field: str) -> Any:
        if values.dtype == bool and values.ndim == 1:
            return values
        if isinstance(self._env.unwrapped, gym.vector.AsyncVectorEnv) and values.ndim > 1:
            raise DataError(
                f"{field} from step() must be one bool for each copy, and is {values.tolist()}. "
                "An AsyncVectorEnv resets a copy that gives [False], so return a plain bool."
            )
        return np.array([read_flag(value, field) for value in values])

    def _for_each_copy(self, field: Any) -> Any:
        array = np.asarray(field)
        return np.repeat(array, self.num_envs) if array.size == 1 else array

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        env, first = self._env.unwrapped, requests[0]
        owner = owner_of(self._env, first.name)
        if isinstance(owner, gym.vector.VectorWrapper) and not hasattr(env, first.name):
            return self._ask_wrapper(owner, requests)
        if not hasattr(env, "call"):
            raise HookRLError(f"{type(env).__name__} has no single copies to call or to change.")
        if isinstance(first, SetAttribute):
            env.set_attr(first.name, [request.value for request in requests])
            return []
        return list(env.call(first.name, *first.args, **first.kwargs))

    def _ask_wrapper(self, wrapper: Any, requests: list[Any]) -> Sequence[Any]:
        """It has one attribute for all copies."""
        first = requests[0]
        if isinstance(first, SetAttribute) and not all(
            np.array_equal(each.value, first.value) for each in requests
        ):
            raise DataError(
                f"{type(wrapper).__name__} has one {first.name} for all copies, so give set_attr "
                "one value."
            )
        return [first(Attributes(wrapper))] * self.num_envs

    def close(self) -> None:
        if self.owned and (self._is_broken or self._lost_copies()):
            for process in self._env.unwrapped.processes:
                process.kill()
            self._env.unwrapped.closed = True  # Closing would wait for their answers.
        elif self.owned:
            self._env.close()


def _own_info(info: Any, index: int) -> Any:
    """One copy's part of a list of infos, or of gymnasium's dict of arrays and masks."""
    if isinstance(info, list | tuple):
        return info[index]
    return _OwnInfo(info, index) if isinstance(info, Mapping) and info else {}


class _OwnInfo(Mapping[str, Any]):
    """Looks only at the keys that are asked for, as others need not have a value for each copy."""

    def __init__(self, info: Mapping[str, Any], index: int) -> None:
        self._info, self._index = info, index

    def __getitem__(self, name: str) -> Any:
        if f"_{name}" in self._info and not self._info[f"_{name}"][self._index]:
            raise KeyError(name)
        value = self._info[name]
        return _OwnInfo(value, self._index) if isinstance(value, Mapping) else value[self._index]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._info if not str(name).startswith("_") and self._has(name))

    def _has(self, name: str) -> bool:
        try:
            self[name]
        except (KeyError, IndexError, TypeError):
            return False
        return True

    def __len__(self) -> int:
        return sum(1 for _ in self)


@contextlib.contextmanager
def _faithful_infos(root: Any, keys: Iterable[str]) -> Iterator[None]:
    """Mend two faults of gymnasium's `_add_info`, through which every copy's info passes.

    It gives all copies the dtype of the first, so that a 0 turns a later 0.7 into 0. And it keeps
    the last observation by reference, which a reset overwrites if the environment reuses it.
    """
    add_info = root._add_info  # noqa: SLF001

    def add_faithfully(infos: Any, info: Any, index: int) -> Any:
        info = dict(info)
        for key in keys:
            if isinstance(info.get(key), int | np.number | np.bool_ | np.ndarray):
                info[key] = np.asarray(info[key], float)
        if "final_obs" in info:
            info["final_obs"] = deepcopy(info["final_obs"])
        return add_info(infos, info, index)

    vars(root)["_add_info"] = add_faithfully
    try:
        yield
    finally:
        del vars(root)["_add_info"]


@contextlib.contextmanager
def _faithful_steps(root: Any, columns: Mapping[str, InfoColumn]) -> Iterator[None]:
    """Meanwhile the copies of a `SyncVectorEnv` are stepped through `_FaithfulCopy`."""
    if not isinstance(root, gym.vector.SyncVectorEnv):
        yield
        return
    copies = root.envs
    root.envs = cast(Any, [_FaithfulCopy(env, columns) for env in copies])
    try:
        yield
    finally:
        root.envs = copies


class _FaithfulCopy:
    """gymnasium stores `[False]` as true, and may reset a copy before its methods are called."""

    def __init__(self, env: Any, columns: Mapping[str, InfoColumn]) -> None:
        self._env, self._columns = env, columns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._env.step(action)
        flags = read_ends(terminated, truncated)
        for key, column in self._columns.items() if flags[1] else ():
            if column.method is not None and info.get(key) is None:
                info = {**info, key: shallow_copy(call_method(self._env, column.method))}
        return obs, reward, *flags, info
