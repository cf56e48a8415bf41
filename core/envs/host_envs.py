"""Steps copies of an environment in Python: in turn or in processes."""

import contextlib
import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import cloudpickle
import numpy as np
import tree

from hookrl.core.base.errors import DataError, PolicyInUseError, warn
from hookrl.core.base.interrupts import may_hang
from hookrl.core.envs import pools
from hookrl.core.envs.agent_games import RandomSeat, new_game
from hookrl.core.envs.env_worker import (
    EnvWorker,
    Messenger,
    deliver,
    let_go,
    pack_factory,
    workers_for,
)
from hookrl.core.envs.games import (
    FILLER,
    TERMINATED,
    TRUNCATED,
    Score,
    Seat,
    for_agent,
)
from hookrl.core.envs.step_arrays import LaneSeat, StepArrays
from hookrl.core.envs.wrappers import SetAttribute
from hookrl.core.ops.nests import by_path
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import ActionCodec

# How each copy's open episode began, as JSON, and the actions since, as arrays by name.
OpenEpisodes = tuple[list[Any], dict[str, Any]]


def env_seeds(count: int, *entropy: int) -> list[int]:
    """Seeds for `reset` that don't overlap between runs with neighbouring seeds."""
    return [int(seed) for seed in np.random.SeedSequence(entropy).generate_state(count) >> 1]


class Restarts:
    """Decides whether a copy that has failed is replaced, which each may be `most` times.

    Attributes:
        counts: how often each has been.
        attributes: for each, the latest `SetAttribute` by name, which a new copy gets too.
        prepare: is given each new copy that is made in this process.
    """

    def __init__(self, copies: int, most: int = 0) -> None:
        self.most, self.counts = most, [0] * copies
        self.attributes: list[dict[str, SetAttribute]] = [{} for _ in range(copies)]
        self.prepare: Callable[[Any], None] = lambda env: None

    def remember(self, requests: Sequence[Any]) -> None:
        for own, request in zip(self.attributes, requests, strict=True):
            if self.most and isinstance(request, SetAttribute):
                own[request.name] = request

    def count(self, copies: Sequence[int], error: Exception) -> None:
        """Raises `error` unless they may be replaced. A new copy would repeat a user's mistake."""
        if not self.most or isinstance(error, DataError | PolicyInUseError):
            raise error
        if max(self.counts[copy] for copy in copies) == self.most:
            error.add_note(f"It has been replaced {self.most:,} times, as max_env_restarts allows.")
            raise error
        for copy in copies:
            self.counts[copy] += 1
        which = f"copies {copies[0]} to {copies[-1]} are" if copies[1:] else f"copy {copies[0]} is"
        count = max(self.counts[copy] for copy in copies)
        warn(f"The environment's {which} replaced ({count:,} of {self.most:,}), after {error!r}")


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
