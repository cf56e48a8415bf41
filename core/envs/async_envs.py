"""Steps each copy of an environment in a process of its own, and replaces one that has failed."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym

from hookrl.core.base.hanging import may_hang
from hookrl.core.envs.env_worker import EnvWorker, pack_factory
from hookrl.core.envs.host_envs import HostEnvs


class AsyncEnvs(HostEnvs):
    """`example` is a copy that was made in this process."""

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
