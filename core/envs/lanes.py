"""Lanes: streams of steps that a graph acts in. Each agent of each copy is one lane."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.batch.schema import Schema
from hookrl.core.envs.step_check import StepCheck
from hookrl.core.spaces.codecs import Codecs


@dataclasses.dataclass(frozen=True)
class LaneSpec:
    """What a policy takes from each of its lanes, and gives to it.

    Attributes:
        schema: has the `inputs` that each step must give, and where in `info` to find them.
        scales_bytes: whether the model divides uint8 observations by their upper bound.
        agents: the ids of its agents, whose lanes lie side by side for each copy. A gymnasium
            environment has one agent, which has no id.
    """

    codecs: Codecs
    schema: Schema
    scales_bytes: bool
    agents: tuple[Any, ...] = ()

    def new_check(self) -> StepCheck:
        return StepCheck(self.codecs.observations, list(self.schema.info), self.scales_bytes)


class Outcome(NamedTuple):
    """One step of every lane.

    `columns` has the pairs of inputs as in `StepArrays`, `rewards`, `terminateds` and
    `truncateds`. A lane that is not `live` completed no transition. With agents, `starts` says
    which lanes begin an episode and `acts` which act next. Without, all act, and any that has ended
    or is not live begins an episode.
    """

    columns: dict[str, Any]
    live: tf.Tensor
    stop: tf.Tensor
    starts: tf.Tensor | None = None
    acts: tf.Tensor | None = None


class Lanes:
    """One policy's lanes. A step is `send`, the `exchange` of a `Link`, and `receive`.

    Attributes:
        variables: the state of the environments, where that is in the graph.
    """

    def __init__(self, spec: LaneSpec, count: int) -> None:
        self.spec, self.count = spec, count
        self.check = spec.new_check()
        self.variables: dict[str, tf.Variable] = {}

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        """Start new episodes, unless the link has, and return the leaves of the first inputs."""
        raise NotImplementedError

    def look(self) -> None:
        """Called between two calls of the program, to check what it could not by itself."""

    def send(self, env_actions: Any) -> Any:
        return env_actions

    def receive(self, answer: Any) -> Outcome:
        raise NotImplementedError


class Link:
    """The part of a step that may leave the graph, for the lanes of all policies at once.

    Attributes:
        should_stop: asked after each step that is taken in Python.
        error: what such a step raised, until the program has stopped.
    """

    def __init__(self) -> None:
        self.should_stop: Callable[[], bool] = lambda: False
        self.error: BaseException | None = None

    def reset(self, seeds: list[int]) -> None:
        """Start new episodes, with a seed for each copy."""

    def exchange(self, sent: list[Any]) -> list[Any]:
        """From what each policy's lanes `send` to what they `receive`."""
        return sent
