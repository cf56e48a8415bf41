"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import functools
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    Config,
    Extension,
    HookRLError,
    Policy,
    Replay,
    SampleBatch,
    Seed,
    Timeline,
    hookimpl,
    option,
)
from hookrl.ops import fold_seed, random_uniform


class HERConfig(Config):
    """The config of `her`."""

    strategy: Literal["future", "final", "episode"] = option(
        "future", "Which of the episode's achieved goals replaces the desired one."
    )
    relabel_fraction: float = option(
        0.8, "The fraction of sampled steps that get another goal.", minimum=0, maximum=1
    )


def either(rows: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """`chosen` in some rows, and `otherwise` in the rest."""
    rows = tf.reshape(rows, [-1] + [1] * (otherwise.shape.rank - 1))
    return tf.where(rows, tf.cast(chosen, otherwise.dtype), otherwise)


class HER(Extension):
    """Replays steps as if a goal that their episode achieved had been the desired one."""

    name = "her"
    Config = HERConfig

    @hookimpl
    def validate_spaces(self, policy: Policy, observation_space: Any, config: Any) -> None:
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        shapes = [
            getattr(parts.get(key), "shape", None) for key in ("achieved_goal", "desired_goal")
        ]
        if shapes[0] is None or shapes[0] != shapes[1]:
            raise HookRLError(
                "her needs a Dict observation whose achieved_goal and desired_goal have one shape, "
                f"and this is {observation_space}."
            )
        if not issubclass(policy.algorithm.source, Replay) or policy.algorithm.needs_dataset:
            raise HookRLError("her needs an algorithm that replays an environment's steps.")
        if config.model.use_lstm:
            raise HookRLError("her cannot relabel a stored recurrent state. Use model.framestack.")

    @hookimpl
    def setup(self) -> None:
        self.functions: dict[str, Any] = {}  # Made here, so that each policy has its own.

    @hookimpl
    def on_train_start(self, envs: Any) -> None:
        if envs is None or not envs.call("has_wrapper_attr", "compute_reward")[0]:
            raise HookRLError("her needs a gymnasium environment with a method compute_reward.")
        self.functions.clear()
        for name in ("compute_reward", "compute_terminated"):
            if envs.call("has_wrapper_attr", name)[0]:
                self.functions[name] = envs.call("get_wrapper_attr", name)[0]

    def goal_times(self, timeline: Timeline, seed: Seed) -> tf.Tensor:
        """The steps whose outcomes become the goals, the same for all steps of a return."""
        sampled = timeline.sampled_times
        last = timeline.episode_end(sampled)
        if self.config.strategy == "final":
            return last
        first = sampled if self.config.strategy == "future" else timeline.episode_start(sampled)
        offsets = random_uniform(tf.shape(first), seed) * tf.cast(last - first + 1, tf.float32)
        return tf.minimum(first + tf.cast(offsets, tf.int64), last)

    @hookimpl
    def relabel(
        self, policy: Policy, train_batch: SampleBatch, timeline: Timeline, seed: Seed
    ) -> None:
        times = self.goal_times(timeline, fold_seed(seed, 0))
        goals = timeline.read("new_obs", times)["achieved_goal"]
        drawn = random_uniform(tf.shape(timeline.times), fold_seed(seed, 1))
        chosen = drawn < self.config.relabel_fraction
        for name in ("obs", "new_obs"):
            obs = train_batch[name]
            train_batch[name] = {**obs, "desired_goal": either(chosen, goals, obs["desired_goal"])}
        arguments = [train_batch["new_obs"]["achieved_goal"], goals, train_batch["terminateds"]]
        specs = tf.TensorSpec([None]), tf.TensorSpec([None], tf.bool)
        judge = functools.partial(outcomes, self.functions)
        for name, values in zip(
            ("rewards", "terminateds"), policy.call_python(judge, arguments, specs), strict=True
        ):
            train_batch[name] = either(chosen, values, train_batch[name])


def outcomes(functions: dict[str, Any], achieved: Any, goals: Any, terminateds: Any) -> Any:
    """The rewards and terminations under new goals, by the environment's own rules."""
    if "compute_terminated" in functions:
        terminateds = for_each_row(functions["compute_terminated"], achieved, goals)
    return for_each_row(functions["compute_reward"], achieved, goals), terminateds


def for_each_row(function: Any, achieved: Any, goals: Any) -> Any:
    """In one call, unless the environment gives one answer however many rows it gets."""
    answers = function(achieved, goals, np.array([{} for _ in goals]))
    if np.ndim(answers) == 0:
        return [function(*pair, {}) for pair in zip(achieved, goals, strict=True)]
    return answers
