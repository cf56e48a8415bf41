"""Steps gymnasium environments, and writes what they return into arrays that the graph reads."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from hookrl.core.base.hanging import may_hang
from hookrl.core.envs.env_worker import call_method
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
