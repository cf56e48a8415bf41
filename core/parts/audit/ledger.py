"""What the hooks did in one dummy pass: the columns that they set, and what their terms reach."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.batch.derived import is_changed
from hookrl.core.batch.sample_batch import Contents, Edit
from hookrl.core.hooks.code import names_in
from hookrl.core.hooks.manager import Implementation


@dataclasses.dataclass
class Term:
    """One hook's part of one objective's loss, and the ids of the variables that it reaches.

    For a plain `loss` hook, these leave out the variables that some objective trains. For a
    wrapper, they leave out what the others' result reached already.
    """

    implementation: Implementation
    objective: str
    reached: set[int]


class Ledger:
    """Notes facts, from which `findings` draws its conclusions.

    Attributes:
        variables: each variable that a loss could train, by its id.
        with_gradient: the ids of those that get a gradient in their own objective.
        writers: by the id of its handle, a hook that assigned to a variable, and that handle.
        drawers: the hooks that drew from TensorFlow's hidden random state.
        loss_reads: the columns that had been read when the last loss was complete.
        lost_terms: the kinds of model whose `add_loss` terms could not be gathered.
        edits: each column that a data hook set.
        left_views: the views that did not follow a hook's change to the observations.
        rearrangers: the data hooks that replaced the rows of a minibatch as a whole.
        squares: the hooks that took the mean of a `[rows, rows]` matrix.
    """

    def __init__(self, variables: Iterable[Any], in_objectives: set[int]) -> None:
        self.variables = {id(variable): variable for variable in variables}
        self.terms: list[Term] = []
        self.with_gradient: set[int] = set()
        self.writers: dict[int, tuple[Implementation, Any]] = {}
        self.drawers: list[Implementation] = []
        self.loss_reads: set[str] = set()
        self.lost_terms: list[str] = []
        self.edits: list[tuple[Implementation, Edit]] = []
        self.left_views: list[tuple[Implementation, str]] = []
        self.rearrangers: list[Implementation] = []
        self.squares: list[Implementation] = []
        self._outsiders = [v for key, v in self.variables.items() if key not in in_objectives]
        self._results: list[tuple[Implementation, Any, Any]] = []

    def is_written(self, variable: Any) -> bool:
        return id(variable.handle) in self.writers

    def note_result(self, implementation: Implementation, result: Any, inner: Any) -> None:
        is_term = implementation.hook in ("loss", "extra_loss") and result is not inner
        if is_term and not _is_zero(result):
            self._results.append((implementation, result, inner))

    def note_objective(
        self, name: str, tape: tf.GradientTape, loss: tf.Tensor, pairs: list[tuple[Any, Any]]
    ) -> None:
        """Call after each objective, with its gradients and variables."""
        # A hook may withhold a gradient on purpose, to freeze a layer.
        withheld = [variable for gradient, variable in pairs if gradient is None]
        self.with_gradient |= {id(v) for gradient, v in pairs if gradient is not None}
        self.with_gradient |= _reached(tape, loss, withheld)
        everything = list(self.variables.values())
        for implementation, result, inner in self._results:
            is_whole_loss = implementation.hook == "loss" and not implementation.wrapper
            reached = _reached(tape, result, self._outsiders if is_whole_loss else everything)
            reached -= _reached(tape, inner, everything)
            if reached or not _may_be_eager_zero(tape, implementation, result, everything):
                self.terms.append(Term(implementation, name, reached))
        self._results.clear()

    def note_edits(
        self,
        implementation: Implementation,
        before: Contents,
        after: Contents,
        left_views: list[str],
    ) -> None:
        self.left_views += [(implementation, name) for name in left_views]
        # No hook has a reason to set `n_steps` alone, so it is one of all the columns.
        is_whole = is_changed("n_steps", before, after)
        if not after.is_fragment and (is_whole or after.known_lengths() - before.known_lengths()):
            self.rearrangers.append(implementation)
        if not is_whole:
            for name, edit in after.edits.items():
                if edit.sources is None and is_changed(name, before, after):
                    self.edits.append((implementation, edit))


def _is_zero(term: Any) -> bool:
    """A constant 0 is how a hook says that it has nothing to add."""
    if isinstance(term, tf.Tensor) and not tf.is_symbolic_tensor(term):
        return False
    value = tf.get_static_value(term) if tf.is_tensor(term) else term
    return isinstance(value, int | float | np.number | np.ndarray) and not np.any(value)


def _may_be_eager_zero(
    tape: tf.GradientTape, hook: Implementation, term: Any, variables: list[Any]
) -> bool:
    """An eager tensor doesn't say whether it is a constant, so the hook's code has to."""
    if not (tf.executing_eagerly() and names_in(hook) & {"constant", "zeros", "zeros_like"}):
        return False
    return not (np.any(term) or _reached(tape, term, variables))


def _reached(tape: tf.GradientTape, term: Any, variables: list[Any]) -> set[int]:
    if not (variables and isinstance(term, tf.Tensor) and term.dtype.is_floating):
        return set()
    try:
        gradients = tape.gradient(term, variables)
    except LookupError:  # An op on the way to one of them has no gradient.
        if len(variables) == 1:
            return set()
        return set().union(*(_reached(tape, term, [variable]) for variable in variables))
    return {id(v) for g, v in zip(gradients, variables, strict=True) if g is not None}
