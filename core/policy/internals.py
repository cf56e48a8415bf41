"""What a `Policy` holds, and users don't see."""

import dataclasses
from typing import Any, Self

import numpy as np

from hookrl.core.agent.parts import Agent
from hookrl.core.base.errors import PolicyInUseError
from hookrl.core.datasets.columns import DatasetReader
from hookrl.core.policy.numpy_actor import NumpyActor
from hookrl.core.policy.numpy_learner import NumpyLearner
from hookrl.core.policy.provenance import Provenance


@dataclasses.dataclass
class Activity:
    """What is going on with a policy, which both it and its training need to know."""

    in_fused_program: bool = False
    stop_requested: bool = False


@dataclasses.dataclass(eq=False)
class Internals:
    """The policy's parts, and the faces that they show to NumPy values.

    Attributes:
        resolver: answers questions about installed plugins.
        slot: whatever `train` keeps for its next call. This package never looks into it.
    """

    agent: Agent
    provenance: Provenance
    resolver: Any
    activity: Activity = dataclasses.field(default_factory=Activity)
    slot: Any = None
    acting: NumpyActor = dataclasses.field(init=False)
    learning: NumpyLearner = dataclasses.field(init=False)
    datasets: DatasetReader = dataclasses.field(init=False)

    def finish(self) -> None:
        """Call once the hooks have set the agent up."""
        agent = self.agent
        config, schema, codecs = agent.config, agent.schema, agent.codecs
        counters, faults = agent.counters, agent.faults
        eager = config.execution == "eager"
        self.acting = NumpyActor(agent.actor, schema, codecs, counters, faults, eager)
        self.learning = NumpyLearner(
            agent.learner,
            agent.networks,
            agent.clipper,
            codecs,
            counters,
            faults,
            config,
            agent.teammates.agents,
        )
        state = [np.array(part) for part in agent.networks.initial_state()]
        # A run of the first release must find the same episodes again.
        strict = agent.networks.units.edition.number == 1
        self.datasets = DatasetReader(schema, codecs, state, strict)

    def idle(self) -> Self:
        """Refuses a caller that is an environment inside this policy's own program."""
        if self.activity.in_fused_program:
            raise PolicyInUseError(
                "The policy was used while its fused training program was running, which would "
                'deadlock. Give the environment a policy of its own, or set execution="stepwise".'
            )
        return self
