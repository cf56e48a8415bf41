"""Sets what a dummy pass saw against the parts of a policy, to find those without effect."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hookrl.core.agent import findings as conclusions
from hookrl.core.agent.findings import Findings, listed, named
from hookrl.core.agent.ledger import Ledger
from hookrl.core.agent.state import attribute_variables, preserved
from hookrl.core.hooks.checks import ignored_attributes, plugin_label, read_specs
from hookrl.core.models.forward import run_model
from hookrl.core.xla.variables import variables_of
from hookrl.core.xla.writes import write_marks

if TYPE_CHECKING:
    from hookrl.core.agent.engine import Engine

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


class Audit:
    """Knows each variable of the policy and of its plugins' attributes by name.

    Attributes:
        objectives: the ids of each objective's variables.
        watched: the variables that no objective has, to which hooks may assign.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.objectives = {o.name: set(map(id, o.variables)) for o in engine.learner.objectives}
        self._trained = set().union(*self.objectives.values())
        pairs = list(engine.state.weights().items())
        self._tracked = set(map(id, engine.state.variables().values()))
        for plugin in engine.hooks.plugins:
            for attribute, variables in attribute_variables(plugin).items():
                name = f"{plugin_label(plugin)}.{attribute}"
                pairs += [(name, each) for each in variables if id(each) not in self._tracked]
        targets = set(map(id, variables_of([target for _, target in engine.learner.targets])))
        self._names = {id(variable): name for name, variable in pairs}
        self._variables = [variable for _, variable in pairs if id(variable) not in targets]
        self.watched = [each for each in self._variables if id(each) not in self._trained]

    def new_ledger(self) -> Ledger:
        trainable = [v for v in self._variables if v.trainable and "float" in str(v.dtype)]
        return Ledger(trainable, self._trained)

    def conclude(self, ledger: Ledger, findings: Findings) -> None:
        engine, names = self._engine, self._names
        for term in ledger.terms:
            findings.terms.setdefault(term.implementation.label, []).append(term.objective)
        findings.columns_set = sorted({edit.column for _, edit in ledger.edits})
        untrained = set(ledger.variables) - ledger.with_gradient - ledger.written
        reached = set().union(*(term.reached for term in ledger.terms))
        findings.untrained = named(names, untrained)
        findings.used_untrained = named(names, untrained & reached)
        findings.unsaved = named(names, ledger.written - self._tracked)
        problems = [
            *findings.problems,
            *conclusions.term_problems(ledger, self.objectives, names),
            *conclusions.gradient_problems(ledger, self.objectives, names),
            *conclusions.column_problems(ledger, engine.schema),
            *self._model_problems(untrained - reached),
            *self._priority_problems(ledger),
            *self._uncalled_hooks(),
            *(each for plugin in engine.extensions for each in ignored_attributes(plugin)),
        ]
        for name in set(findings.stats) & set(_REPORTED):
            problems.append(
                f"The stat {name!r}, from {engine.answering('stats_fn')}, is not logged, as each "
                "report has a metric of that name. Rename it."
            )
        findings.problems = list(dict.fromkeys(problems))

    def _model_problems(self, untrained: set[int]) -> Iterator[str]:
        engine = self._engine
        own = set(map(id, engine.model.trainable_variables))
        if forgotten := (own & untrained) - self._trained:
            yield (
                f"No objective of {plugin_label(engine.algorithm)} trains the policy's own "
                f"{listed(self._names, forgotten)}. Add policy.model to one."
            )
        compares = engine.schema.train_reads & {"action_logp", "action_prob"}
        if compares and self._training_changes(engine.model):
            yield (
                f"The model from {engine.answering('make_model')} gives other outputs in training "
                "than in acting, as BatchNormalization and Dropout do. The loss compares the two "
                "through action_logp, so its ratios are off even at the same weights. Use "
                "LayerNormalization, and no dropout."
            )

    def _training_changes(self, model: Any) -> bool:
        """Batch statistics and random seeds are variables, which only a training pass moves."""
        state = {str(i): each for i, each in enumerate(model.non_trainable_variables)}
        if not state:
            return False
        with preserved(state):
            before = write_marks(state.values())
            run_model(model, self._engine.zero_batch(model, rows=2), training=True)
            return write_marks(state.values()) != before

    def _uncalled_hooks(self) -> Iterator[str]:
        """These hooks are called by other hooks, which a user may have replaced."""
        engine = self._engine
        own = read_specs(engine.algorithm.hookspecs or object)
        for hook in sorted({"action_distribution_fn", *own} - engine.hooks.called):
            for each in engine.hooks.implementations(hook):
                if any(each.plugin is plugin for plugin in engine.extensions):
                    yield (
                        f"{each.label} is never called, as no loss or other hook that is in use "
                        "asks for it. `hookrl explain` shows which hooks are in use."
                    )

    def _priority_problems(self, ledger: Ledger) -> Iterator[str]:
        if self._engine.config.get("replay_buffer_config", {}).get("prioritized_replay"):
            for hook in ledger.rearrangers:
                yield (
                    f"{hook.label} adds or rearranges rows, and prioritised replay takes the "
                    'priorities from the first rows of outputs["td_error"]. Keep the sampled steps '
                    "first and in their order, or turn prioritized_replay off."
                )
