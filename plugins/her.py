"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import contextlib
import functools
from typing import Any, ClassVar, Literal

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

# The rows of each minibatch whose stored rewards are compared with compute_reward's.
CHECKED_ROWS = 32
NAME_INFO_KEYS = "List the keys of info that it reads in extensions.her.info_keys."


class HERConfig(Config):
    """The config of `her`."""

    strategy: Literal["future", "final", "episode"] = option(
        "future", "Which of the episode's achieved goals replaces the desired one."
    )
    relabel_fraction: float = option(
        0.8, "The fraction of sampled steps that get another goal.", minimum=0, maximum=1
    )
    info_keys: tuple[str, ...] = option(
        (), "The numbers in a step's info that compute_reward or compute_terminated reads."
    )


def either(rows: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """`chosen` in some rows, and `otherwise` in the rest."""
    rows = tf.reshape(rows, [-1] + [1] * (otherwise.shape.rank - 1))
    return tf.where(rows, tf.cast(chosen, otherwise.dtype), otherwise)


class HER(Extension):
    """Replays steps as if a goal that their episode achieved had been the desired one."""

    name = "her"
    # The later actions were aimed at another goal, and a stored memory would hold that one.
    algorithm_defaults: ClassVar = {"n_step": 1, "model.bypass_memory": ["desired_goal"]}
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
        if config.model.use_lstm and "desired_goal" not in config.model.bypass_memory:
            raise HookRLError(
                "her cannot relabel a memory. Put desired_goal in model.bypass_memory."
            )

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.rules = Rules()  # Made here, so that each policy has its own.
        for key in self.config.info_keys:
            policy.add_info_column(key, default=0.0)

    @hookimpl
    def on_train_start(self, envs: Any) -> None:
        self.rules.reward = method_of(envs, "compute_reward")
        self.rules.terminated = method_of(envs, "compute_terminated")
        if self.rules.reward is None:
            raise HookRLError("her needs an environment with a method compute_reward.")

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
        stored = functools.partial(timeline.read, times=timeline.times)
        steps = {
            "achieved": train_batch["new_obs"]["achieved_goal"],
            "own_goals": [stored(name)["desired_goal"] for name in ("obs", "new_obs")],
            "rewards": stored("rewards"),
            "terminateds": train_batch["terminateds"],
            "info": {key: stored(f"new_{key}") for key in self.config.info_keys},
        }
        specs = tf.TensorSpec([None]), tf.TensorSpec([None], tf.bool)
        rewards, terminateds = policy.call_python(self.rules.outcomes, [goals, steps], specs)
        rewards += train_batch["rewards"] - steps["rewards"]  # What earlier hooks have added.
        train_batch["rewards"] = either(chosen, rewards, train_batch["rewards"])
        train_batch["terminateds"] = either(chosen, terminateds, train_batch["terminateds"])


def method_of(envs: Any, name: str) -> Any:
    """That of the first copy. A `TensorEnv` has none."""
    with contextlib.suppress(AttributeError):
        if envs.call("has_wrapper_attr", name)[0]:
            return envs.call("get_wrapper_attr", name)[0]
    return None


class Rules:
    """The environment's `compute_reward`, and its `compute_terminated` if it has one."""

    reward: Any = None
    terminated: Any = None

    def outcomes(self, goals: Any, steps: dict[str, Any]) -> tuple[Any, Any]:
        """The rewards and terminations of some stored steps under new goals."""
        achieved, info = steps["achieved"], steps["info"]
        infos = np.array([{key: info[key][row] for key in info} for row in range(len(goals))])
        try:
            self.check_rewards(steps, infos)
            rewards = for_each_row(self.reward, achieved, goals, infos)
            return rewards, self.terminations(goals, steps, infos)
        except KeyError as error:
            raise HookRLError(
                f"The environment's compute_reward or compute_terminated found no key {error}. "
                + NAME_INFO_KEYS
            ) from error

    def terminations(self, goals: Any, steps: dict[str, Any], infos: Any) -> Any:
        achieved, ended = steps["achieved"], steps["terminateds"]
        if self.terminated is None:
            return ended
        try:
            reached = for_each_row(self.terminated, achieved, goals, infos)
        except NotImplementedError:  # A GoalEnv declares the method for all its subclasses.
            return ended
        if np.isnan(reached).all():  # It returns None.
            return ended
        # An end that the episode's own goal does not explain, such as a fall, comes under any goal.
        for own in steps["own_goals"]:
            if (rows := np.flatnonzero(ended)).size:
                ended[rows] = (
                    for_each_row(self.terminated, achieved[rows], own[rows], infos[rows]) == 0
                )
        return (reached != 0) | ended

    def check_rewards(self, steps: dict[str, Any], infos: Any) -> None:
        """A step must earn its reward under its own goal, as that was before it or after it."""
        rows = np.arange(len(infos))[:CHECKED_ROWS]
        for own in steps["own_goals"]:
            achieved, goals, stored = steps["achieved"][rows], own[rows], steps["rewards"][rows]
            answers = [for_each_row(self.reward, achieved, goals, infos[rows])]
            if achieved.dtype.kind == "f" and not lies_among(stored, answers).all():
                # Goals are kept as float32, and that rounding may cross a threshold.
                error = np.sign(goals - achieved) * 1e-6 * np.maximum(abs(achieved), abs(goals))
                for nearby in (achieved - error, achieved + error):
                    answers.append(for_each_row(self.reward, nearby, goals, infos[rows]))
            wrong = ~lies_among(stored, answers)
            if not (rows := rows[wrong]).size:
                return
        earned, computed = stored[wrong][0], answers[0][wrong][0]
        raise HookRLError(
            f"A step earned {earned:g}, and compute_reward gives {computed:g} for its own goal, so "
            "her would learn from wrong rewards. Make compute_reward give the whole reward, also "
            f"that of any wrapper, from its arguments alone. {NAME_INFO_KEYS}"
        )


def lies_among(values: Any, answers: list[Any]) -> Any:
    nearest = np.clip(values, np.min(answers, 0), np.max(answers, 0))
    return abs(values - nearest) <= 1e-4 * (1 + abs(values))


def for_each_row(function: Any, achieved: Any, goals: Any, infos: Any) -> Any:
    """In one call if the function takes a batch, and else in one for each pair of goals."""
    if (rows := len(goals)) in (1, *goals.shape[1:]):
        # An answer for each element of a goal must not pass for one for each row.
        padded = (np.concatenate([x, x[:1]]) for x in (achieved, goals, infos))
        return for_each_row(function, *padded)[:rows]
    try:
        return np.asarray(function(achieved, goals, infos), float).reshape(rows)
    except KeyError:
        raise
    except Exception:  # Code for one pair fails in many ways. A real fault comes up again.
        answers = [function(*row) for row in zip(achieved, goals, infos, strict=True)]
    return np.asarray(answers, float).reshape(rows)
