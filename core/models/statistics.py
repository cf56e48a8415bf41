"""Running statistics of one input and of the return, by which networks do without units.

Each has running moments, and the mean and spread that networks apply. Those start from the first
data. From then on they follow the moments by small shares, so a network's function never jumps.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.ops.nests import where_rows

# No standardised input lies beyond ±_LIMIT. The last _TAIL of that range holds all that would.
_LIMIT, _TAIL = 10.0, 5.0
# Fewer rows than this are too few to keep to what they have shown.
_FIRST_ROWS = 32
# An input counts as this many standard deviations from the mean at most, and so does a reward.
_FARTHEST_INPUT, _LARGEST_REWARD = 20.0, 100.0
# A spread of this share of the mean may be float32's rounding alone.
_ROUNDING = 2.5e-7
# The most steps that a return counts as lasting, and the weight of one batch in that estimate.
_LONGEST_HORIZON, _HORIZON_WEIGHT = 100, 0.02


class _Moments:
    """A mean and a variance, merged batch by batch in float64 (Chan et al. 1979).

    Attributes:
        mean: with `std`, what networks apply. A `std` of 0 says that nothing has varied yet.
        variables: those that every stored policy has.
        settings: the others.
    """

    _top = 1.0

    def __init__(self, shape: Sequence[int], std: float) -> None:
        def variable(name: str, value: tf.Tensor) -> tf.Variable:
            return tf.Variable(value, trainable=False, name=name)

        self.count = variable("count", tf.zeros([], tf.float64))
        self._mean = variable("running_mean", tf.zeros(shape, tf.float64))
        self._squares = variable("squares", tf.zeros(shape, tf.float64))
        self.mean = variable("mean", tf.zeros(shape))
        self.std = variable("std", tf.fill(shape, std))
        # Flags are whole numbers, as users subtract and average what `get_weights` gives.
        self._fixed = variable("is_fixed", tf.zeros(shape, tf.int64))
        self.variables = [self.count, self._mean, self._squares, self.mean, self.std]
        self.settings = [self._fixed]

    @property
    def _is_fixed(self) -> tf.Tensor:
        return self._fixed > 0

    def _merge(self, rows: tf.Tensor, live: tf.Tensor) -> None:
        new, mean, squares = _moments_of(rows, _by_row(live, rows))
        old, new = self.count.read_value(), tf.reduce_max(new)
        share, step = new / tf.maximum(old + new, 1.0), mean - self._mean
        self._squares.assign_add(squares + tf.square(step) * old * share)
        self._mean.assign_add(step * share)
        self.count.assign(old + new)

    def _spread(self) -> tf.Tensor:
        return _spread_of(self.count, self._mean, self._squares)

    def take_over(self, other: "_Moments | None") -> None:
        """Keep for good to what some weights were fitted to: `other`, or else raw values."""
        if other is None:
            for variable in self.variables + self.settings:
                variable.assign(tf.zeros_like(variable))
            self.std.assign(tf.fill(self.std.shape, self._top))
            self._fixed.assign(tf.ones_like(self._fixed))
            return
        pairs = zip(self.variables + self.settings, other.variables + other.settings, strict=True)
        for ours, theirs in pairs:
            ours.assign(theirs)
        self._fixed.assign(tf.cast(self._is_fixed | ((self.count > 0) & (self.std > 0)), tf.int64))


class InputStatistics(_Moments):
    """Standardises each element of one `Box`. Until it has data, it only divides by `top`.

    Where `is_image`, all elements share one mean and spread, and an image that fills the range from
    0 to `top` keeps that fixed scale. `is_clipped` cuts values off at ±10, with no tail.
    """

    def __init__(
        self, shape: Sequence[int], top: float, is_image: bool = False, is_clipped: bool = False
    ) -> None:
        super().__init__([] if is_image else shape, top)
        self._top, self._is_image = top, is_image
        self._is_clipped = tf.Variable(int(is_clipped), False, name="is_clipped", dtype=tf.int64)
        self.settings.append(self._is_clipped)

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        z = (tf.cast(values, tf.float32) - self.mean) * _inverse(self.std)
        if self._is_image:
            return _clip(z, _LIMIT)
        is_clipped = self._is_clipped > 0
        tail = tf.where(is_clipped, 0.0, _TAIL)
        is_limited = is_clipped | (tf.cast(self.count, tf.float32) > 0)
        inner = _clip(z, tf.where(is_limited, _LIMIT - tail, tf.float32.max))
        excess = _clip(z - inner, 1e6)
        return inner + excess * tail / (tail + tf.abs(excess) + 1e-30)

    def wait_for_data(self) -> None:
        """Show nothing until there is some, as raw values would make acting depend on units."""
        if not self.count and not tf.reduce_any(self._is_fixed):
            self.std.assign(tf.zeros_like(self.std))

    def observe(self, values: tf.Tensor, live: tf.Tensor) -> None:
        rows = tf.cast(values, tf.float64)
        live &= tf.reduce_all(tf.math.is_finite(rows), list(range(1, rows.shape.rank)))
        if self._is_image:
            live = tf.reshape(tf.broadcast_to(_by_row(live, rows), tf.shape(rows)), [-1])
            rows = tf.reshape(rows, [-1])
        is_free = ~tf.reduce_any(self._is_fixed)
        starts, live = is_free & (self.count < _FIRST_ROWS), live & (is_free | (self.count > 0))
        self._merge(self._without_outliers(rows, _by_row(live, rows)), live)
        mean, std = self._wanted()
        self.mean.assign(tf.where(starts, mean, self.mean))
        self.std.assign(tf.where(starts, std, self.std))

    def _without_outliers(self, rows: tf.Tensor, live: tf.Tensor) -> tf.Tensor:
        """By the running moments, or where nothing has varied yet by the bulk of these rows."""
        count, mean, squares = _moments_of(rows, live)
        is_bulk = tf.square(rows - mean) * count <= 2.5**2 * squares
        count, mean, squares = _moments_of(rows, live & is_bulk)
        has_varied = self._spread() > 0
        spread = tf.where(has_varied, self._spread(), _spread_of(count, mean, squares))
        reach = tf.where(spread > 0, _FARTHEST_INPUT * spread, tf.float64.max)
        centre = tf.where(has_varied, self._mean, mean)
        return tf.minimum(tf.maximum(rows, centre - reach), centre + reach)

    def _wanted(self) -> tuple[tf.Tensor, tf.Tensor]:
        mean, std = tf.cast(self._mean, tf.float32), tf.cast(self._spread(), tf.float32)
        if not self._is_image:
            return mean, std
        # The usual brightness of what is not black, however little of the image that is.
        bright = tf.math.divide_no_nan(mean**2 + std**2, mean) / self._top
        fills = (bright > 1 / 8) & (bright < 1.01) & (std > mean / 16)
        return tf.where(fills, 0.0, mean), tf.where(fills, self._top, std)

    def follow(self, share: tf.Tensor) -> None:
        """Change no output by much more than that share. What has begun to vary fades in."""
        mean, std = self._wanted()
        moves = ~self._is_fixed & (std > 0) & (share > 0)
        gain, wanted = _inverse(self.std), _inverse(std)
        gain += _clip(wanted - gain, share * tf.maximum(gain, wanted))
        mean = tf.where(self.std > 0, self.mean + _clip(mean - self.mean, share * self.std), mean)
        self.mean.assign(tf.where(moves, mean, self.mean))
        self.std.assign(tf.where(moves, _inverse(gain), self.std))


class ReturnScale(_Moments):
    """The spread of the discounted returns that are not 0, and at least a quarter of their mean.

    Where it `has_steps`, it also finds which share of that one step's reward is.
    """

    def __init__(self, has_steps: bool = True) -> None:
        super().__init__([], 0.0)
        self._has_steps, first = has_steps, _step_share(0.0 if has_steps else 1.0)
        self._share = tf.Variable(first, trainable=False, name="step_share")
        self.settings.append(self._share)

    def of_one_step(self) -> tf.Tensor:
        return self() * self._share

    def observe_ends(self, rate: tf.Tensor, is_first: tf.Tensor) -> None:
        """`rate` is how much of a return's weight a step takes, by `gamma` and by terminations."""
        if self._has_steps:
            weight = tf.where(self._is_fixed, 0.0, tf.where(is_first, 1.0, _HORIZON_WEIGHT))
            self._share.assign_add(weight * (_step_share(rate) - self._share))

    def take_over(self, other: _Moments | None) -> None:
        super().take_over(other)
        if other is None:
            self._share.assign(1.0)

    def __call__(self) -> tf.Tensor:
        """Before the first reward any scale is as good as another, so it is 1."""
        return tf.where(self.std > 0, self.std, 1.0)

    def _wanted(self) -> tf.Tensor:
        variance = self._squares / tf.maximum(self.count, 1.0)
        return tf.cast(tf.sqrt(variance + tf.square(self._mean / 4)), tf.float32)

    def without_outliers(self, rewards: tf.Tensor) -> tf.Tensor:
        usual = self._wanted()
        return _clip(rewards, tf.where(usual > 0, _LARGEST_REWARD * usual, tf.float32.max))

    def observe(self, returns: tf.Tensor, live: tf.Tensor) -> None:
        live &= (returns != 0) & tf.math.is_finite(returns)
        self._merge(tf.cast(returns, tf.float64), live)

    def start(self, anew: Any = False) -> None:
        """Take the scale of the first returns at once, or `anew` that of all so far."""
        starts = (self.std == 0) | (anew & ~self._is_fixed & (self.count > 0))
        self.std.assign(tf.where(starts, self._wanted(), self.std))

    def follow(self, share: tf.Tensor) -> None:
        std = self.std + _clip(self._wanted() - self.std, share * self.std)
        self.std.assign(tf.where(self._is_fixed | (self.count == 0), self.std, std))


class LaggingScale:
    """A target network's return scale, which follows its model's as the weights do.

    Old weights times a newer, larger scale would give values too high, and bootstrapping would
    add that error up over the whole horizon.

    Attributes:
        present: the scale of the policy whose target it is.
        std: 0 until it has moved after a reward, which stands for the scale that it follows.
    """

    def __init__(self, followed: "ReturnScale | LaggingScale") -> None:
        self._followed = followed
        self.present: ReturnScale = (
            followed if isinstance(followed, ReturnScale) else followed.present
        )
        self.std = tf.Variable(0.0, trainable=False, name="std")

    def __call__(self) -> tf.Tensor:
        return tf.where(self.std > 0, self.std, self._followed())

    def follow(self, taken: Any, kept: Any) -> None:
        wanted = self._followed.std
        self.std.assign(tf.where(self.std > 0, taken * wanted + kept * self.std, wanted))


def _step_share(rate: Any) -> tf.Tensor:
    """A constant reward has a scale of about a quarter of its return."""
    return tf.clip_by_value(4 * tf.cast(rate, tf.float32), 4 / _LONGEST_HORIZON, 1.0)


def _by_row(live: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return live[(..., *[None] * (rows.shape.rank - 1))]


def _moments_of(rows: tf.Tensor, live: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The count, the mean and the squared deviations. A constant has exactly none."""
    count = tf.reduce_sum(tf.cast(live, tf.float64), 0)
    mean = tf.reduce_sum(where_rows(live, rows), 0) / tf.maximum(count, 1.0)
    return count, mean, tf.reduce_sum(where_rows(live, tf.square(rows - mean)), 0)


def _spread_of(count: tf.Tensor, mean: tf.Tensor, squares: tf.Tensor) -> tf.Tensor:
    spread = tf.sqrt(squares / tf.maximum(count, 1.0))
    return tf.where(spread > _ROUNDING * tf.abs(mean) + 1e-30, spread, tf.zeros_like(spread))


def _inverse(x: tf.Tensor) -> tf.Tensor:
    """0 for 0, in ops that every export has."""
    is_positive = tf.cast(x > 0, x.dtype)
    return is_positive / (x + (1 - is_positive))


def _clip(x: tf.Tensor, limit: Any) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, -limit), limit)
