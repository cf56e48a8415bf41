"""Sets what a dummy pass saw against the parts of a policy, to find those without effect."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.audit.findings import (
    DRAW_FROM_SEED,
    Problems,
    column_problems,
    gradient_problems,
    listed,
    named,
    slips,
    term_problems,
)
from hookrl.core.agent.audit.ledger import Ledger
from hookrl.core.agent.networks import Networks, Targets
from hookrl.core.agent.objectives import Objectives
from hookrl.core.agent.parts import Agent
from hookrl.core.agent.state import State, attribute_variables
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.config.schedules import course_of
from hookrl.core.hooks.checks import ignored_attributes, plugin_label, read_specs
from hookrl.core.hooks.code import is_built_in, may_assign, may_branch, names_in
from hookrl.core.hooks.implementation import Implementation
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.forward import run_model
from hookrl.core.ops.values import preserved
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


def conclude(agent: Agent, inventory: Inventory, ledger: Ledger) -> None:
    """Fill in what the agent's findings say of terms, variables and problems."""
    findings, names, hooks = agent.findings, inventory.names, _all_hooks(agent)
    for term in ledger.terms:
        findings.terms.setdefault(term.implementation.label, []).append(term.objective)
    findings.columns_set = sorted({edit.column for _, edit in ledger.edits})
    resting = {key for key, each in ledger.variables.items() if not ledger.is_written(each)}
    untrained = resting - ledger.with_gradient
    reached = set().union(*(term.reached for term in ledger.terms))
    findings.untrained = named(names, untrained)
    findings.used_untrained = named(names, untrained & reached)
    findings.saw_every_path = agent.config.execution != "eager" or not any(
        each.traced and not is_built_in(each) and may_branch(each) for each in hooks
    )
    _adopt_changing_variables(agent, inventory, ledger)
    for sentence in _faults(agent, ledger):
        findings.note(sentence)
    for sentence, is_certain in (
        *term_problems(ledger, inventory.objectives, names, _may_rest(agent, inventory)),
        *gradient_problems(ledger, inventory.objectives, names),
        *column_problems(ledger, agent.schema, lambda hook: _is_users(agent, hook)),
        *_model_problems(agent, ledger, names, untrained - reached - inventory.trained),
        *_priority_problems(agent, ledger),
        *((sentence, True) for sentence in _uncalled_hooks(agent)),
    ):
        if not findings.saw_every_path:
            sentence += " That is so at step 0, which is all that eager execution can try."
        findings.note(sentence, is_certain and findings.saw_every_path)


def _all_hooks(agent: Agent) -> list[Implementation]:
    return [each for hook in agent.hooks.specs for each in agent.hooks.implementations(hook)]


def _assigns_in_callback(agent: Agent, hook: Implementation) -> bool:
    return agent.hooks.specs[hook.hook].rules.is_callback and may_assign(hook)


def _adopt_changing_variables(agent: Agent, inventory: Inventory, ledger: Ledger) -> None:
    """Not the others: one that only is read, such as a teacher's, may be another policy's."""
    # The same in every execution mode, although only eager execution can miss a branch.
    assigners = [
        each
        for each in (_all_hooks(agent) if inventory.untracked else ())
        if _assigns_in_callback(agent, each)
        or (each.traced and may_assign(each) and may_branch(each))
    ]
    for plugin, attribute, variables in inventory.untracked:
        naming = [x for x in assigners if x.plugin is plugin and attribute in names_in(x)]
        if layers_of(getattr(plugin, attribute)):  # The other hooks name a model to run it.
            naming = [each for each in naming if each.hook == "after_update" or not each.traced]
        if naming or any(map(ledger.is_written, variables)):
            agent.state.adopt(f"{plugin_label(plugin)}.{attribute}", variables)


def _may_rest(agent: Agent, inventory: Inventory) -> set[int]:
    """The ids of the rest of a model that is trained in part, and of what a callback may set."""
    models = [set(map(id, each.variables)) for each in layers_of(agent.state.things)]
    found = set().union(*(own for own in models if own & inventory.trained))
    if any(_assigns_in_callback(agent, each) for each in _all_hooks(agent)):
        found |= inventory.names.keys() - set().union(*models)
    return found


def _is_users(agent: Agent, hook: Implementation) -> bool:
    """An algorithm sets columns for its own loss, which a user or a subclass may have replaced."""
    if hook.plugin is not agent.algorithm:
        return True
    is_inherited = hook.function.__name__ not in vars(type(agent.algorithm))
    others = [each for name in agent.hooks.specs for each in agent.hooks.shadowed(name)]
    return not is_inherited and not any(each.plugin is agent.algorithm for each in others)


def _faults(agent: Agent, ledger: Ledger) -> Iterator[str]:
    yield from slips(ledger, agent.schema)
    yield from _ignored_models(agent)
    metrics = [each for layer in layers_of(agent.state.things) for each in layer.metrics_variables]
    known = [*agent.state.variables().values(), agent.faults.code, *metrics]
    handles = {id(each.handle) for each in known}
    for key, (hook, handle) in ledger.writers.items():
        # A symbolic handle is an argument of a function, and stands for no variable of its own.
        if key not in handles and not tf.is_symbolic_tensor(handle):
            yield (
                f"{hook.label} changes a variable that would not be saved with the policy. Hand it "
                "to policy.track in setup. If it is the state of a random generator, use none: "
                f"{DRAW_FROM_SEED}"
            )
    for model in ledger.lost_terms if agent.learner.adds_model_losses else ():
        yield (
            f"{model} calls add_loss, or has an activity regulariser, inside a branch or a loop, "
            "from which the term cannot reach the loss. Run it before the branch, and choose with "
            "tf.where; or call it with policy.forward(..., training=False) to do without the term."
        )
    for plugin in agent.extensions:
        used = set().union(*(names_in(x) for x in _all_hooks(agent) if x.plugin is plugin))
        yield from ignored_attributes(plugin, used)
    for name in sorted(set(agent.findings.stats) & set(_REPORTED)):
        yield (
            f"The stat {name!r}, from {agent.hooks.blame('stats_fn')}, is not logged, as each "
            "report has a metric of that name. Rename it."
        )


def _model_problems(
    agent: Agent, ledger: Ledger, names: Mapping[int, str], unused: set[int]
) -> Problems:
    model = agent.networks.model
    own = set(map(id, model.trainable_variables))
    if forgotten := unused & own:
        sentence = (
            f"No objective of {plugin_label(agent.algorithm)} trains the policy's own "
            f"{listed(names, forgotten)}. Add policy.model to one, or set trainable=False."
        )
        yield sentence, forgotten == own and agent.exploration.is_used
    # Batch statistics and random seeds are variables, which only a training pass moves.
    is_moved = any(map(ledger.is_written, model.non_trainable_variables))
    if is_moved and ledger.loss_reads & {"action_logp", "action_prob"}:
        sentence = (
            f"The model from {agent.hooks.blame('make_model')} gives other outputs in training "
            "than in acting, as BatchNormalization and Dropout do. The loss compares the two "
            "through action_logp, so its ratios are off even at the same weights. Use "
            "LayerNormalization, and no dropout."
        )
        yield sentence, _training_changes_actions(agent.networks)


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


def _uncalled_hooks(agent: Agent) -> Iterator[str]:
    """These hooks are called by other hooks, which a user may have replaced."""
    own = read_specs(agent.algorithm.hookspecs or object)
    for hook in sorted({"action_distribution_fn", *own} - agent.hooks.called):
        for each in agent.hooks.implementations(hook):
            if any(each.plugin is plugin for plugin in agent.extensions):
                yield (
                    f"{each.label} is never called, as no loss or other hook that is in use "
                    "asks for it. `hookrl explain` shows which hooks are in use."
                )


def _ignored_models(agent: Agent) -> Iterator[str]:
    if not agent.networks.asks_for_other_models:
        return
    answering = agent.hooks.answering("action_distribution_fn")
    for each in agent.hooks.implementations("action_distribution_fn"):
        if each.label in answering and not each.wrapper and "model" not in each.arguments:
            yield (
                f"{each.label} is also asked about another model, such as the target network, and "
                "gives the same answer for it. Take the argument `model`, and pass it to "
                "policy.forward."
            )


def _priority_problems(agent: Agent, ledger: Ledger) -> Problems:
    replay = agent.config.get("replay_buffer_config", {})
    if not replay.get("prioritized_replay"):
        return
    # On zeros, rows that were added look like rows that were rearranged.
    agent.learner.checks_order = bool(ledger.rearrangers)
    is_weighted = any(beta for _, beta in course_of(replay["prioritized_replay_beta"])[0])
    if is_weighted and "weights" not in agent.schema.train_reads:
        sentence = (
            f'{agent.hooks.blame("loss")} does not read train_batch["weights"], so nothing '
            "corrects the bias of prioritised replay. Multiply each row's loss by its weight, or "
            "set replay_buffer_config.prioritized_replay_beta to 0."
        )
        yield sentence, True
