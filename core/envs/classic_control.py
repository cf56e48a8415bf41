"""gymnasium's classic control tasks as `TensorEnv`s, in float32, under the ids `tensor/<id>`."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import tensorflow as tf

from hookrl.core.envs.tensor_env import TensorEnv
from hookrl.core.ops.random import random_uniform

Transition = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def _wrapped(angle: tf.Tensor) -> tf.Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class _Twin(TensorEnv):
    """Has the spaces and the time limit of gymnasium's `id`, and starts uniformly in `start`."""

    id: ClassVar[str]
    start: ClassVar[tuple[Any, Any]]

    def __init__(self) -> None:
        env = gym.make(self.id)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = gym.spec(self.id).max_episode_steps

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        low, high = np.array(self.start, np.float32)
        return low + (high - low) * random_uniform([count, len(low)], seed)


class CartPole(_Twin):
    """The state is the cart's position and speed, and the pole's angle and spin."""

    id = "CartPole-v1"
    start = ([-0.05] * 4, [0.05] * 4)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> Transition:
        _, speed, angle, spin = tf.unstack(state, axis=1)
        mass, pole_mass, half_length, gravity, seconds = 1.1, 0.1, 0.5, 9.8, 0.02
        sin, cos = tf.sin(angle), tf.cos(angle)
        push = (
            tf.where(actions == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin
        ) / mass
        twist = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        acceleration = push - pole_mass * half_length * twist * cos / mass
        state += seconds * tf.stack([speed, acceleration, spin, twist], 1)
        fallen = (tf.abs(state[:, 0]) > 2.4) | (tf.abs(state[:, 2]) > math.radians(12))
        return state, tf.ones_like(speed), fallen


class Pendulum(_Twin):
    """The state is the angle from upright, and the spin."""

    id = "Pendulum-v1"
    start = ([-math.pi, -1], [math.pi, 1])

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.cos(state[:, 0]), tf.sin(state[:, 0]), state[:, 1]], 1)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> Transition:
        (angle, spin), torque, seconds = tf.unstack(state, axis=1), actions[:, 0], 0.05
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = tf.clip_by_value(spin + seconds * (15 * tf.sin(angle) + 3 * torque), -8.0, 8.0)
        return tf.stack([angle + seconds * spin, spin], 1), -cost, tf.zeros_like(cost, tf.bool)


class MountainCar(_Twin):
    """The state is the car's position and speed."""

    id = "MountainCar-v0"
    start = ([-0.6, 0], [-0.4, 0])

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> Transition:
        position, speed = tf.unstack(state, axis=1)
        speed += 0.001 * tf.cast(actions - 1, tf.float32) - 0.0025 * tf.cos(3 * position)
        speed = tf.clip_by_value(speed, -0.07, 0.07)
        position = tf.clip_by_value(position + speed, -1.2, 0.6)
        speed = tf.where((position <= -1.2) & (speed < 0), 0.0, speed)
        return (
            tf.stack([position, speed], 1),
            -tf.ones_like(speed),
            (position >= 0.5) & (speed >= 0),
        )


class Acrobot(_Twin):
    """The state is both joints' angles, then their spins (Sutton and Barto's equations)."""

    id = "Acrobot-v1"
    start = ([-0.1] * 4, [0.1] * 4)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        upper, lower, *spins = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(upper), tf.sin(upper), tf.cos(lower), tf.sin(lower), *spins], 1)

    @staticmethod
    def _rates(state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """For links of unit mass, length and inertia, each with its weight in its middle."""
        upper, lower, upper_spin, lower_spin = tf.unstack(state, axis=1)
        inertia, coupling = 3.5 + tf.cos(lower), 1.25 + 0.5 * tf.cos(lower)
        lower_pull, swing = 4.9 * tf.sin(upper + lower), 0.5 * tf.sin(lower)
        upper_pull = 14.7 * tf.sin(upper) + lower_pull
        upper_pull -= swing * lower_spin * (lower_spin + 2 * upper_spin)
        lower_twist = torque + coupling / inertia * upper_pull - swing * upper_spin**2 - lower_pull
        lower_twist /= 1.25 - coupling**2 / inertia
        upper_twist = -(coupling * lower_twist + upper_pull) / inertia
        return tf.stack([upper_spin, lower_spin, upper_twist, lower_twist], 1)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> Transition:
        torque, seconds = tf.cast(actions - 1, tf.float32), 0.2
        rates = [self._rates(state, torque)]
        for share in (0.5, 0.5, 1.0):  # One Runge-Kutta step.
            rates.append(self._rates(state + share * seconds * rates[-1], torque))
        state += seconds / 6 * (rates[0] + 2 * rates[1] + 2 * rates[2] + rates[3])
        angles, fastest = _wrapped(state[:, :2]), tf.constant([4 * math.pi, 9 * math.pi])
        spins = tf.minimum(tf.maximum(state[:, 2:], -fastest), fastest)
        is_up = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return tf.concat([angles, spins], 1), tf.where(is_up, 0.0, -1.0), is_up


TWINS = {twin.id: twin for twin in (Acrobot, CartPole, MountainCar, Pendulum)}
