"""Checks inside a graph. XLA drops assertions, so a failed check is noted in a variable."""

from typing import Any

import tensorflow as tf

from hookrl.core.base.errors import DataError


class Faults:
    """`code` is 0 while all is well, and else tells the first check that failed."""

    ENVIRONMENT = -1

    def __init__(self) -> None:
        self.code = tf.Variable(0, trainable=False, dtype=tf.int64)
        # While an export is traced, which has no variable to note them in: the conditions.
        self.collected: list[tf.Tensor] | None = None
        # What Python code raised inside a program, which is raised in place of its check's message.
        self.cause: BaseException | None = None
        self._messages: list[str] = []

    def check(self, condition: Any, message: str) -> None:
        if self.collected is not None:
            self.collected.append(tf.convert_to_tensor(condition))
            return
        if message not in self._messages:
            self._messages.append(message)
        self.note(tf.reduce_all(condition), self._messages.index(message) + 1)

    def note(self, fine: tf.Tensor, code: int) -> None:
        if self.collected is None:
            earlier = self.code.read_value()
            self.code.assign(tf.where(fine | (earlier != 0), earlier, code))

    def are_none(self) -> tf.Tensor:
        """Whether every check so far has passed."""
        return self.code.read_value() == 0

    def raise_any(self) -> None:
        self.raise_for(int(self.code))

    def raise_for(self, code: int, when: str = "") -> None:
        if code:
            self.code.assign(0)
            raise self.error_for(code, when)

    def error_for(self, code: int, when: str = "") -> BaseException:
        cause, self.cause = self.cause, None
        return DataError(f"{when}{self._messages[code - 1]}") if cause is None else cause
