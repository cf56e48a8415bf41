"""The other agents of a dummy pass, which takes place before a policy has met any."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.agent.parts import Agent
from hookrl.core.base.errors import HookError, did_you_mean
from hookrl.core.batch.other_batches import OtherBatches
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.distributions import DiagGaussian
from hookrl.core.models.space_distributions import distribution_for
from hookrl.core.spaces.agents import has_spaces
from hookrl.core.spaces.codecs import Codecs


class StandIns:
    """An agent with the policy's own spaces is taken to have the policy itself.

    A policy that was not told its agents takes any id to be such an agent.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self._agents = agent, agent.teammates.agents

    def _other_codecs(self, other: Any) -> Codecs | None:
        """Those of an agent whose spaces are not the policy's."""
        agents, own = self._agents, self._agent.codecs
        if agents is None:
            return None
        if other not in agents.ids:
            raise KeyError(
                f"There is no agent {other!r}.{did_you_mean(str(other), map(str, agents))}"
            )
        if has_spaces(agents, other, own.observation_space, own.action_space):
            return None
        return Codecs.of(agents.observation_spaces[other], agents.action_spaces[other])

    def policy(self, other: Any) -> Any:
        self._agent.schema.other_reads.runs_teammates = True
        codecs = self._other_codecs(other)
        return _StandIn(codecs, self._agent) if codecs else self._agent.hooks.policy()

    def accompany(
        self, batch: SampleBatch, use: str, zeros: Callable[[dict[str, Any]], SampleBatch]
    ) -> None:
        """Give a batch others from `zeros(specs)`, whose reads go to `other_reads.<use>`."""
        own, reads = self._agent.schema, set[str]()

        def note_asked() -> None:
            setattr(own.other_reads, use, reads)

        def make(other: Any) -> SampleBatch:
            if codecs := self._other_codecs(other):
                rows = zeros(
                    Schema(codecs.observations.specs, codecs.actions.specs).learning_specs()
                )
            else:
                rows = self._agent.clipper(zeros(own.learning_specs()))
            contents_of(rows).reads = reads
            return rows

        ids = ["another agent"] if self._agents is None else self._agents.ids
        contents = contents_of(batch)
        contents.others, contents.on_others = OtherBatches(ids, make), note_asked


class _StandIn:
    """A teammate with other spaces, whose models give zeros."""

    model = target_model = None

    def __init__(self, codecs: Codecs, asking: Agent) -> None:
        self.observation_space, self.action_space = codecs.observation_space, codecs.action_space
        self.config, self.agents = asking.config, asking.teammates.agents
        self._dist_class, self.num_outputs = distribution_for(
            codecs.actions.policy_space, asking.algorithm.continuous_distribution or DiagGaussian
        )

    def forward(self, batch: SampleBatch, model: Any = None, **options: Any) -> dict[str, Any]:
        return {DIST_INPUTS: tf.zeros([contents_of(batch).rows(), self.num_outputs])}

    def distribution(self, batch: SampleBatch, model: Any = None, next: bool = False) -> Any:
        return self._dist_class(self.forward(batch)[DIST_INPUTS])

    def __getattr__(self, name: str) -> Any:
        raise HookError(
            f"A teammate with other spaces doesn't exist yet while a policy is built, so it has no "
            f"{name}. Use its distribution, forward, model, target_model, config or spaces."
        )
