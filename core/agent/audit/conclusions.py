"""Sets what a dummy pass saw against the parts of a policy, to find those without effect."""

from collections.abc import Iterable, Iterator, Mapping

from hookrl.core.agent.audit.findings import (
    Findings,
    column_problems,
    gradient_problems,
    listed,
    named,
    term_problems,
)
from hookrl.core.agent.audit.ledger import Ledger
from hookrl.core.agent.networks import Networks, Targets
from hookrl.core.agent.objectives import Objectives
from hookrl.core.agent.parts import Agent
from hookrl.core.agent.state import State, attribute_variables
from hookrl.core.hooks.checks import ignored_attributes, plugin_label, read_specs
from hookrl.core.models.forward import run_model
from hookrl.core.ops.values import preserved
from hookrl.core.xla.writes import write_marks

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
        saved: the ids of the variables that a checkpoint holds.
        watched: the variables that no objective has, to which hooks may assign.
    """

    def __init__(
        self, state: State, plugins: Iterable[object], objectives: Objectives, targets: Targets
    ) -> None:
        self.objectives = {each.name: set(map(id, each.variables)) for each in objectives}
        self.trained = set().union(*self.objectives.values())
        self.saved = set(map(id, state.variables().values()))
        pairs = list(state.weights().items())
        for plugin in plugins:
            for attribute, variables in attribute_variables(plugin).items():
                name = f"{plugin_label(plugin)}.{attribute}"
                pairs += [(name, each) for each in variables if id(each) not in self.saved]
        followers = set(map(id, targets.following_variables()))
        self.names = {id(variable): name for name, variable in pairs}
        self._variables = [variable for _, variable in pairs if id(variable) not in followers]
        self.watched = [each for each in self._variables if id(each) not in self.trained]

    def new_ledger(self) -> Ledger:
        trainable = [v for v in self._variables if v.trainable and "float" in str(v.dtype)]
        return Ledger(trainable, self.trained)


def conclude(agent: Agent, inventory: Inventory, ledger: Ledger, findings: Findings) -> None:
    """Fill in what `findings` says of terms, variables and problems."""
    names = inventory.names
    for term in ledger.terms:
        findings.terms.setdefault(term.implementation.label, []).append(term.objective)
    findings.columns_set = sorted({edit.column for _, edit in ledger.edits})
    untrained = set(ledger.variables) - ledger.with_gradient - ledger.written
    reached = set().union(*(term.reached for term in ledger.terms))
    findings.untrained = named(names, untrained)
    findings.used_untrained = named(names, untrained & reached)
    findings.unsaved = named(names, ledger.written - inventory.saved)
    problems = [
        *findings.problems,
        *term_problems(ledger, inventory.objectives, names),
        *gradient_problems(ledger, inventory.objectives, names),
        *column_problems(ledger, agent.schema),
        *_model_problems(agent, names, untrained - reached - inventory.trained),
        *_priority_problems(agent, ledger),
        *_ignored_models(agent),
        *_uncalled_hooks(agent),
        *(each for plugin in agent.extensions for each in ignored_attributes(plugin)),
    ]
    for name in set(findings.stats) & set(_REPORTED):
        problems.append(
            f"The stat {name!r}, from {agent.hooks.blame('stats_fn')}, is not logged, as each "
            "report has a metric of that name. Rename it."
        )
    findings.problems = list(dict.fromkeys(problems))


def _model_problems(agent: Agent, names: Mapping[int, str], unused: set[int]) -> Iterator[str]:
    if forgotten := unused & set(map(id, agent.networks.model.trainable_variables)):
        yield (
            f"No objective of {plugin_label(agent.algorithm)} trains the policy's own "
            f"{listed(names, forgotten)}. Add policy.model to one."
        )
    compares = agent.schema.train_reads & {"action_logp", "action_prob"}
    if compares and _training_changes_outputs(agent.networks):
        yield (
            f"The model from {agent.hooks.blame('make_model')} gives other outputs in training "
            "than in acting, as BatchNormalization and Dropout do. The loss compares the two "
            "through action_logp, so its ratios are off even at the same weights. Use "
            "LayerNormalization, and no dropout."
        )


def _training_changes_outputs(networks: Networks) -> bool:
    """Batch statistics and random seeds are variables, which only a training pass moves."""
    model = networks.model
    state = {str(i): each for i, each in enumerate(model.non_trainable_variables)}
    if not state:
        return False
    with preserved(state):
        before = write_marks(state.values())
        run_model(model, networks.zero_batch(model, rows=2), training=True)
        return write_marks(state.values()) != before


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


def _priority_problems(agent: Agent, ledger: Ledger) -> Iterator[str]:
    replay = agent.config.get("replay_buffer_config", {})
    if replay.get("prioritized_replay"):
        if "weights" not in agent.schema.train_reads:
            yield (
                f'{agent.hooks.blame("loss")} does not read train_batch["weights"], so nothing '
                "corrects the bias of prioritised replay, and prioritized_replay_beta has no "
                "effect. Multiply each row's loss by its weight."
            )
        for hook in ledger.rearrangers:
            yield (
                f"{hook.label} adds or rearranges rows, and prioritised replay takes the "
                'priorities from the first rows of outputs["td_error"]. Keep the sampled steps '
                "first and in their order, or turn prioritized_replay off."
            )
