"""Draws conclusions from a dummy pass: whom each loss term serves, and what has no effect."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from hookrl.core.agent.audit.ledger import Ledger, Term
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import Schema
from hookrl.core.hooks.implementation import Implementation
from hookrl.core.xla.faster_ops.convolutions import Convolutions

# The ids of each objective's variables, by its name. The primary objective comes first.
VariableIds = Mapping[str, set[int]]
# A sentence on something that lacks its effect, and whether that is wrong for certain.
Problems = Iterator[tuple[str, bool]]
_NAMES_SHOWN = 4
DRAW_FROM_SEED = (
    "Ask for the argument `seed`, and pass it to hookrl.ops.random_normal or random_uniform. A "
    "Keras layer draws with keras.random, from a SeedGenerator of its own."
)


@dataclasses.dataclass
class Findings:
    """What the dummy pass found, beside what it wrote into the schema.

    Attributes:
        stats: the names of the learner's stats.
        convolutions: the hardest kind that the hooks use.
        terms: the objectives that each `loss` and `extra_loss` hook serves.
        columns_set: the columns that the data hooks set.
        untrained: the trainable variables that nothing changes.
        used_untrained: those of them that a loss term reaches.
        acting_writes: by the id of a variable's handle, an acting hook that assigns to it.
        faults: a sentence for each thing that would train something else than was written.
        doubts: one for each thing that has no effect, where that may well be meant.
        saw_every_path: false if a hook that runs eagerly may do other things at later steps.
        is_open: whether the policy is still being built.
    """

    stats: list[str] = dataclasses.field(default_factory=list)
    convolutions: Convolutions = Convolutions.NONE_OR_SMALL
    terms: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    columns_set: list[str] = dataclasses.field(default_factory=list)
    untrained: list[str] = dataclasses.field(default_factory=list)
    used_untrained: list[str] = dataclasses.field(default_factory=list)
    acting_writes: dict[int, str] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)
    saw_every_path: bool = True
    is_open: bool = True

    @property
    def problems(self) -> list[str]:
        return self.faults + self.doubts

    def note(self, sentence: str, is_certain: bool = True) -> None:
        if sentence not in self.problems:
            (self.faults if is_certain else self.doubts).append(sentence)


def routes(ledger: Ledger, objectives: VariableIds) -> dict[Implementation, list[str]]:
    """The objectives to serve, for each plain `extra_loss` that misses the primary one."""
    found = {}
    for term in ledger.terms:
        hook = term.implementation
        if hook.hook == "extra_loss" and not hook.wrapper and "objective" not in hook.arguments:
            reached = [name for name, own in objectives.items() if own & term.reached]
            if reached and term.objective not in reached:
                found[hook] = reached
    return found


def term_problems(
    ledger: Ledger, objectives: VariableIds, names: Mapping[int, str], may_rest: set[int]
) -> Problems:
    """The variables in `may_rest` have a likely reason not to be trained."""
    by_hook: dict[Implementation, list[Term]] = {}
    for term in ledger.terms:
        by_hook.setdefault(term.implementation, []).append(term)
    trained = set().union(*objectives.values())
    for hook, terms in by_hook.items():
        reached = set().union(*(term.reached for term in terms))
        served = set().union(*(objectives[term.objective] for term in terms))
        others = [name for name, own in objectives.items() if own & reached - served]
        is_effective = any(term.reached & objectives[term.objective] for term in terms)
        if dead := {
            key for key in reached - trained if not ledger.is_written(ledger.variables[key])
        }:
            sentence = (
                f"{hook.label} uses {listed(names, dead)}, which no objective trains. In setup, "
                "hand them to policy.track and policy.add_objective; or, if they are to stay as "
                "they are, set trainable=False."
            )
            yield sentence, not dead <= may_rest
        elif others and ("objective" not in hook.arguments or not is_effective):
            sentence = (
                f"{hook.label} serves the objective {terms[0].objective!r}, so it doesn't train "
                f"the variables of {others[0]!r} that it uses. Ask for the argument `objective`, "
                "and return each term for its own; or pass them through tf.stop_gradient."
            )
            yield sentence, True
        elif hook.hook == "extra_loss" and not (hook.wrapper or is_effective):
            sentence = (
                f"{hook.label} returns a term that reaches no variable of an objective, so it "
                "changes no weight. Compute it from policy.distribution, policy.forward or this "
                "objective's outputs, without tf.stop_gradient; to only log it, use stats_fn."
            )
            yield sentence, True


def gradient_problems(
    ledger: Ledger, objectives: VariableIds, names: Mapping[int, str]
) -> Problems:
    """A spare head does no harm. An objective whose loss is a constant 0 is switched off."""
    for name, own in objectives.items():
        hooks = [t.implementation.label for t in ledger.terms if t.objective == name]
        if hooks and (missing := own - ledger.with_gradient):
            sentence = (
                f"In the objective {name!r}, {listed(names, missing)} get no gradient from "
                f"{' or '.join(hooks)}, so they are never trained. Use them in the "
                "loss, or set trainable=False."
            )
            yield sentence, missing == own


def column_problems(
    ledger: Ledger, schema: Schema, is_users: Callable[[Implementation], bool]
) -> Problems:
    """A hook that serves many algorithms may keep columns in step which this one doesn't read."""
    for hook in filter(is_users, dict.fromkeys(hook for hook, _ in ledger.edits)):
        edits = [edit for each, edit in ledger.edits if each is hook]
        read = {edit.column for edit in edits if edit.is_read or edit.column in schema.offered}
        twins = {_twin(name) for name in read}
        unread = [each.column for each in edits if each.column not in read | twins]
        if unread:
            sentence = (
                f"{hook.label} sets {' and '.join(map(repr, unread))}, which nothing reads "
                "afterwards, so it has no effect. `hookrl explain` shows the columns that are "
                "read. If it is only on offer to other hooks, call policy.offer_column(name) in "
                "setup."
            )
            yield sentence, not read or "rewards" in unread


def _twin(column: str) -> str:
    return column.removeprefix(NEXT) if column.startswith(NEXT) else NEXT + column


def slips(ledger: Ledger, schema: Schema) -> Iterator[str]:
    """What the hooks were seen to do that is wrong, whatever they do on other paths."""
    for hook, name in ledger.left_views:
        if name in schema.fragment_reads | schema.train_reads:
            yield (
                f"{hook.label} changes the observations, but their view "
                f"{name.removeprefix(NEXT)!r} stays as it was. Set the view as well; or make the "
                "change in a prepare_batch that is no wrapper, and keep the shapes."
            )
    for hook in ledger.squares:
        yield (
            f"{hook.label} takes the mean of a [rows, rows] matrix, which is what shapes [rows] "
            "and [rows, 1] broadcast to. Drop the last axis of the latter, as in values[:, 0]; "
            "if the matrix is meant, reduce its second axis first."
        )
    for hook in ledger.drawers:
        yield (
            f"{hook.label}, or a model that it runs, draws from tf.random, whose state is neither "
            f"seeded nor saved, so one seed would give two different runs. {DRAW_FROM_SEED}"
        )


def named(names: Mapping[int, str], keys: set[int]) -> list[str]:
    """The names of some variables, given by their ids."""
    return list(dict.fromkeys(name for key, name in names.items() if key in keys))


def listed(names: Mapping[int, str], keys: set[int]) -> str:
    found = named(names, keys)
    more = len(found) - _NAMES_SHOWN
    return ", ".join(found[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
