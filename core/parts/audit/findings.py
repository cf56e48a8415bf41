"""Draws conclusions from a dummy pass: whom each loss term serves, and what has no effect."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.batch.sample_batch import NEXT, SampleBatch
from hookrl.core.batch.schema import Schema
from hookrl.core.config.values import course_of
from hookrl.core.hooks.checks import ignored_attributes, plugin_label, read_specs
from hookrl.core.hooks.code import is_built_in, may_assign, may_branch, names_in
from hookrl.core.hooks.manager import Implementation
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.forward import run_model
from hookrl.core.ops.variables import preserved
from hookrl.core.parts.audit.ledger import Ledger, Term
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.objectives import Objectives
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.state import State, attribute_variables
from hookrl.core.parts.targets import Targets
from hookrl.core.xla.variables import layers_of

# A report has these beside the learner's stats.
_REPORTED = (
    "timestep",
    "episodes",
    "episode_return_mean",
    "episode_len_mean",
    "eval_return_mean",
    "steps_per_second",
    "num_grad_updates",
    "skipped_updates",
)
# The ids of each objective's variables, by its name. The primary objective comes first.
VariableIds = Mapping[str, set[int]]
# A sentence on something that lacks its effect, and whether that is wrong for certain.
Problems = Iterator[tuple[str, bool]]
_NAMES_SHOWN = 4
DRAW_FROM_SEED = (
    "Ask for the argument `seed`, and pass it to hookrl.ops.random_normal or random_uniform. A "
    "Keras layer draws with keras.random, from a SeedGenerator of its own."
)


class Inventory:
    """Knows each variable of a policy and of its plugins' attributes by name.

    Attributes:
        names: each variable's name, by its id.
        objectives: the ids of each objective's variables.
        trained: the ids of the variables that any objective has.
        untracked: the plugins' attributes with variables that a checkpoint would not hold.
    """

    def __init__(
        self, state: State, plugins: Iterable[object], objectives: Objectives, targets: Targets
    ) -> None:
        self.objectives = {each.name: set(map(id, each.variables)) for each in objectives}
        self.trained = set().union(*self.objectives.values())
        saved = set(map(id, state.variables().values()))
        pairs = list(state.weights().items())
        self.untracked: list[tuple[object, str, list[Any]]] = []
        for plugin in plugins:
            for attribute, variables in attribute_variables(plugin).items():
                if own := [each for each in variables if id(each) not in saved]:
                    self.untracked.append((plugin, attribute, own))
                    pairs += [(f"{plugin_label(plugin)}.{attribute}", each) for each in own]
        followers = set(map(id, targets.following_variables()))
        self.names = {id(variable): name for name, variable in pairs}
        self._variables = [variable for _, variable in pairs if id(variable) not in followers]

    def new_ledger(self) -> Ledger:
        trainable = [v for v in self._variables if v.trainable and "float" in str(v.dtype)]
        return Ledger(trainable, self.trained)


def conclude(parts: Parts, inventory: Inventory, ledger: Ledger) -> None:
    """Fill in what the policy's findings say of terms, variables and problems."""
    findings, names, hooks = parts.findings, inventory.names, _all_hooks(parts)
    for term in ledger.terms:
        findings.terms.setdefault(term.implementation.label, []).append(term.objective)
    findings.columns_set = sorted({edit.column for _, edit in ledger.edits})
    resting = {key for key, each in ledger.variables.items() if not ledger.is_written(each)}
    untrained = resting - ledger.with_gradient
    reached = set().union(*(term.reached for term in ledger.terms))
    findings.untrained = named(names, untrained)
    findings.used_untrained = named(names, untrained & reached)
    findings.saw_every_path = parts.config.execution != "eager" or not any(
        each.traced and not is_built_in(each) and may_branch(each) for each in hooks
    )
    _adopt_changing_variables(parts, inventory, ledger)
    for sentence in _faults(parts, ledger):
        findings.note(sentence)
    for sentence, is_certain in (
        *term_problems(ledger, inventory.objectives, names, _may_rest(parts, inventory)),
        *gradient_problems(ledger, inventory.objectives, names),
        *column_problems(ledger, parts.schema, lambda hook: _is_users(parts, hook)),
        *_model_problems(parts, ledger, names, untrained - reached - inventory.trained),
        *_priority_problems(parts, ledger),
        *((sentence, True) for sentence in _uncalled_hooks(parts)),
    ):
        if not findings.saw_every_path:
            sentence += " That is so at step 0, which is all that eager execution can try."
        findings.note(sentence, is_certain and findings.saw_every_path)


def _all_hooks(parts: Parts) -> list[Implementation]:
    return [each for hook in parts.hooks.specs for each in parts.hooks.implementations(hook)]


def _assigns_in_callback(parts: Parts, hook: Implementation) -> bool:
    return parts.hooks.specs[hook.hook].rules.is_callback and may_assign(hook)


def _adopt_changing_variables(parts: Parts, inventory: Inventory, ledger: Ledger) -> None:
    """Not the others: one that only is read, such as a teacher's, may be another policy's."""
    # The same in every execution mode, although only eager execution can miss a branch.
    assigners = [
        each
        for each in (_all_hooks(parts) if inventory.untracked else ())
        if _assigns_in_callback(parts, each)
        or (each.traced and may_assign(each) and may_branch(each))
    ]
    for plugin, attribute, variables in inventory.untracked:
        naming = [x for x in assigners if x.plugin is plugin and attribute in names_in(x)]
        if layers_of(getattr(plugin, attribute)):  # The other hooks name a model to run it.
            naming = [each for each in naming if each.hook == "after_update" or not each.traced]
        if naming or any(map(ledger.is_written, variables)):
            parts.state.adopt(f"{plugin_label(plugin)}.{attribute}", variables)


def _may_rest(parts: Parts, inventory: Inventory) -> set[int]:
    """The ids of the rest of a model that is trained in part, and of what a callback may set."""
    models = [set(map(id, each.variables)) for each in layers_of(parts.state.things)]
    found = set().union(*(own for own in models if own & inventory.trained))
    if any(_assigns_in_callback(parts, each) for each in _all_hooks(parts)):
        found |= inventory.names.keys() - set().union(*models)
    return found


def _is_users(parts: Parts, hook: Implementation) -> bool:
    """An algorithm sets columns for its own loss, which a user or a subclass may have replaced."""
    if hook.plugin is not parts.algorithm:
        return True
    is_inherited = hook.function.__name__ not in vars(type(parts.algorithm))
    others = [each for name in parts.hooks.specs for each in parts.hooks.shadowed(name)]
    return not is_inherited and not any(each.plugin is parts.algorithm for each in others)


def _faults(parts: Parts, ledger: Ledger) -> Iterator[str]:
    yield from slips(ledger, parts.schema)
    yield from _ignored_models(parts)
    metrics = [each for layer in layers_of(parts.state.things) for each in layer.metrics_variables]
    known = [*parts.state.variables().values(), parts.faults.code, *metrics]
    handles = {id(each.handle) for each in known}
    for key, (hook, handle) in ledger.writers.items():
        # A symbolic handle is an argument of a function, and stands for no variable of its own.
        if key not in handles and not tf.is_symbolic_tensor(handle):
            yield (
                f"{hook.label} changes a variable that would not be saved with the policy. Hand it "
                "to policy.track in setup. If it is the state of a random generator, use none: "
                f"{DRAW_FROM_SEED}"
            )
    for model in ledger.lost_terms if parts.learner.adds_model_losses else ():
        yield (
            f"{model} calls add_loss, or has an activity regulariser, inside a branch or a loop, "
            "from which the term cannot reach the loss. Run it before the branch, and choose with "
            "tf.where; or call it with policy.forward(..., training=False) to do without the term."
        )
    for plugin in parts.extensions:
        used = set().union(*(names_in(x) for x in _all_hooks(parts) if x.plugin is plugin))
        yield from ignored_attributes(plugin, used)
    for name in sorted(set(parts.findings.stats) & set(_REPORTED)):
        yield (
            f"The stat {name!r}, from {parts.hooks.blame('stats_fn')}, is not logged, as each "
            "report has a metric of that name. Rename it."
        )


def _model_problems(
    parts: Parts, ledger: Ledger, names: Mapping[int, str], unused: set[int]
) -> Problems:
    model = parts.networks.model
    own = set(map(id, model.trainable_variables))
    if forgotten := unused & own:
        sentence = (
            f"No objective of {plugin_label(parts.algorithm)} trains the policy's own "
            f"{listed(names, forgotten)}. Add policy.model to one, or set trainable=False."
        )
        yield sentence, forgotten == own and parts.exploration.is_used
    # Batch statistics and random seeds are variables, which only a training pass moves.
    is_moved = any(map(ledger.is_written, model.non_trainable_variables))
    if is_moved and ledger.loss_reads & {"action_logp", "action_prob"}:
        sentence = (
            f"The model from {parts.hooks.blame('make_model')} gives other outputs in training "
            "than in acting, as BatchNormalization and Dropout do. The loss compares the two "
            "through action_logp, so its ratios are off even at the same weights. Use "
            "LayerNormalization, and no dropout."
        )
        yield sentence, _training_changes_actions(parts.networks)


def _training_changes_actions(networks: Networks) -> bool:
    """Dropout in a value head alone does not."""
    model = networks.model
    ones = tree.map_structure(
        lambda x: x + 1 if x.dtype in (tf.float32, tf.uint8) else x,
        dict(networks.zero_batch(model, rows=64)),
    )
    with preserved({str(i): each for i, each in enumerate(model.non_trainable_variables)}):
        both = [run_model(model, SampleBatch(ones), training) for training in (False, True)]
    return DIST_INPUTS in both[0] and not np.array_equal(*(each[DIST_INPUTS] for each in both))


def _uncalled_hooks(parts: Parts) -> Iterator[str]:
    """These hooks are called by other hooks, which a user may have replaced."""
    own = read_specs(parts.algorithm.hookspecs or object)
    for hook in sorted({"action_distribution_fn", *own} - parts.hooks.called):
        for each in parts.hooks.implementations(hook):
            if any(each.plugin is plugin for plugin in parts.extensions):
                yield (
                    f"{each.label} is never called, as no loss or other hook that is in use "
                    "asks for it. `hookrl explain` shows which hooks are in use."
                )


def _ignored_models(parts: Parts) -> Iterator[str]:
    if not parts.networks.asks_for_other_models:
        return
    answering = parts.hooks.answering("action_distribution_fn")
    for each in parts.hooks.implementations("action_distribution_fn"):
        if each.label in answering and not each.wrapper and "model" not in each.arguments:
            yield (
                f"{each.label} is also asked about another model, such as the target network, and "
                "gives the same answer for it. Take the argument `model`, and pass it to "
                "policy.forward."
            )


def _priority_problems(parts: Parts, ledger: Ledger) -> Problems:
    replay = parts.config.get("replay_buffer_config", {})
    if not replay.get("prioritized_replay"):
        return
    # On zeros, rows that were added look like rows that were rearranged.
    parts.learner.checks_order = bool(ledger.rearrangers)
    is_weighted = any(beta for _, beta in course_of(replay["prioritized_replay_beta"])[0])
    if is_weighted and "weights" not in parts.schema.train_reads:
        sentence = (
            f'{parts.hooks.blame("loss")} does not read train_batch["weights"], so nothing '
            "corrects the bias of prioritised replay. Multiply each row's loss by its weight, or "
            "set replay_buffer_config.prioritized_replay_beta to 0."
        )
        yield sentence, True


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
