"""Steps gymnasium environments, and writes what they return into arrays that the graph reads."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym

from hookrl.core.base.hanging import may_hang
from hookrl.core.envs.env_worker import EnvWorker, call_method, pack_factory
from hookrl.core.envs.journal import Journal
from hookrl.core.envs.step_arrays import StepArrays
from hookrl.core.spaces.action_codec import ActionCodec


class HostEnvs:
    """Some copies of an environment that reset themselves, and write into `StepArrays`.

    Attributes:
        owned: whether hookrl made them, and so closes them.
        roots: the objects under any wrappers.
        example: one copy as it was made, which may be closed.
    """

    roots: list[Any]
    example: Any

    def __init__(
        self, num_envs: int, observation_space: Any, action_space: Any, owned: bool
    ) -> None:
        self.num_envs, self.owned = num_envs, owned
        self.observation_space, self.action_space = observation_space, action_space
        self._discrete = isinstance(action_space, gym.spaces.Discrete)

    @property
    def local(self) -> list[Any]:
        """The environments that were made in this process, with their wrappers."""
        return [self.example]

    def bind(self, actions: ActionCodec, arrays: StepArrays) -> None:
        self._actions, self.arrays = actions, arrays

    def action(self, leaves: list[Any], row: int) -> Any:
        """One action of a batch. Environments check a Python int faster than a NumPy one."""
        return leaves[0].item(row) if self._discrete else self._actions.row(leaves, row)

    def reset(self, seeds: list[int]) -> None:
        raise NotImplementedError

    def step(self, actions: list[Any]) -> None:
        """Take the leaves of a batch of actions, whose memory the caller will use again."""
        raise NotImplementedError

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        """Pass each copy to its own `CallMethod` or `SetAttribute`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class EnvList(HostEnvs):
    """Plain environments, stepped in turn."""

    def __init__(self, envs: list[gym.Env[Any, Any]], owned: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, owned)
        self.envs, self.example = envs, envs[0]
        self.roots = [env.unwrapped for env in envs]
        self.journals = [Journal(None, None, None) for _ in envs]

    @property
    def local(self) -> list[Any]:
        return self.envs

    @may_hang()
    def reset(self, seeds: list[int]) -> None:
        for index, seed in enumerate(seeds):
            self._reset(index, seed)

    def _reset(self, index: int, seed: int | None = None) -> None:
        self.journals[index] = Journal.before_reset(self.envs[index], seed)
        self.arrays.write_reset(index, self.envs[index].reset(seed=seed), self._call)

    def _call(self, index: int, name: str) -> Any:
        return call_method(self.envs[index], name)

    @may_hang()
    def step(self, actions: list[Any]) -> None:
        for index, env in enumerate(self.envs):
            action = self.action(actions, index)
            # The environment may change an array that it is given.
            self.journals[index].add(action if self._discrete else self.action(actions, index))
            if self.arrays.write_step(index, env.step(action), self._call):
                self._reset(index)

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        return [request(env) for request, env in zip(requests, self.envs, strict=True)]

    def close(self) -> None:
        if self.owned:
            for env in self.envs:
                env.close()


class AsyncEnvs(HostEnvs):
    """Each copy has a process, which is replaced if it fails. `example` was made in this one."""

    def __init__(self, factory: Callable[[], Any], example: gym.Env[Any, Any], count: int) -> None:
        super().__init__(count, example.observation_space, example.action_space, owned=True)
        self.example, self.roots = example, [self]
        gc.collect()  # Ends the workers of policies that have been dropped.
        self._factory = pack_factory(factory)
        self._workers = [EnvWorker(index, self._factory) for index in range(count)]

    def _ask(self, command: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """All answer before a failure is raised, so that the sound ones can be kept."""
        for index, argument in arguments.items():
            self._workers[index].send(command, argument)
        answers, failures = {}, []
        for index in arguments:
            try:
                answers[index] = self._workers[index].receive()
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return answers

    def _call(self, index: int, name: str) -> Any:
        return self._ask("call", {index: name})[index]

    def _reset(self, seeds: dict[int, Any]) -> None:
        for index, result in self._ask("reset", seeds).items():
            self.arrays.write_reset(index, result, self._call)

    @may_hang()
    def reset(self, seeds: list[int]) -> None:
        for index, worker in enumerate(self._workers):
            if not worker.is_sound:
                worker.close()
                self._workers[index] = EnvWorker(index, self._factory)
        self._reset(dict(enumerate(seeds)))

    @may_hang()
    def step(self, actions: list[Any]) -> None:
        results = self._ask("step", {i: self.action(actions, i) for i in range(self.num_envs)})
        ended = [
            i for i, result in results.items() if self.arrays.write_step(i, result, self._call)
        ]
        self._reset(dict.fromkeys(ended))

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        packed = {index: cloudpickle.dumps(request) for index, request in enumerate(requests)}
        return [cloudpickle.loads(answer) for answer in self._ask("ask", packed).values()]

    def close(self) -> None:
        for worker in self._workers:
            worker.start_closing()
        while self._workers:
            self._workers.pop().close()
