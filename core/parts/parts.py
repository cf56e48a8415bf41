"""`Parts`: the engine's record of one policy."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

from hookrl.core.base.errors import PolicyInUseError, WarnOnce
from hookrl.core.base.pickling import Pickled
from hookrl.core.batch.derived import RewardClipper
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.models.exploration import Exploration
from hookrl.core.parts.actor import Actor
from hookrl.core.parts.hook_caller import HookCaller, Observer
from hookrl.core.parts.learner import Learner
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.scopes import Scopes, Teammates
from hookrl.core.parts.state import Counters, RandomStreams, State
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.callback import PythonCalls
from hookrl.core.xla.faster_ops import Convolutions
from hookrl.core.xla.faults import Faults


@dataclasses.dataclass(frozen=True)
class HookRecord:
    """How a checkpoint knows a hook: by its entry point if it is installed, else by its label.

    A callback has only hooks that `train` calls at its reports, so `load` can do without it.
    """

    name: str
    distribution: str | None = None
    is_callback: bool = False
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a checkpoint or a runner needs to know, beside the config and the spaces.

    Attributes:
        algorithm: the name of its algorithm, which `distribution` offers.
        hooks: a record of each of the user's plugins.
        hooks_to_send: the same for runners, with those that are not installed packed up.
        shares_model: whether it was given an `existing_model`.
    """

    algorithm: str
    distribution: str
    hooks: list[HookRecord]
    hooks_to_send: list[HookRecord | Pickled]
    shares_model: bool


@dataclasses.dataclass
class Activity:
    """What is going on with a policy, which both it and its training need to know."""

    is_training: bool = False
    in_fused_program: bool = False
    stop_requested: bool = False
    live_thread: threading.Thread | None = None


@dataclasses.dataclass
class Findings:
    """What the dummy pass found, beside what it wrote into the schema.

    Attributes:
        stats: the names of the learner's stats.
        convolutions: the hardest kind that the hooks use.
        constants: a digest of the numbers that the hooks have put into their graph, if it has all.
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
    constants: bytes | None = None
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


@dataclasses.dataclass(eq=False)
class Parts:
    """What `build` wired. Functions pick parts from it to wire or inspect them; no part keeps it.

    Attributes:
        extensions: the plugins that the user gave as `hooks`.
        device: where its variables are; `None` on a machine without a GPU.
        resolver: answers questions about installed plugins.
        findings: what the dummy pass found.
        slot: whatever `train` and `evaluate` keep for their next calls.
        warn_once: gives each warning about this policy once.
    """

    config: AlgorithmConfig
    algorithm: Algorithm
    extensions: Sequence[object]
    device: str | None
    codecs: Codecs
    schema: Schema
    state: State
    counters: Counters
    streams: RandomStreams
    faults: Faults
    scopes: Scopes
    caller: HookCaller
    observer: Observer
    hooks: HookManager
    clipper: RewardClipper
    exploration: Exploration
    networks: Networks
    python_calls: PythonCalls
    teammates: Teammates
    actor: Actor
    learner: Learner
    provenance: Provenance
    resolver: Any
    activity: Activity = dataclasses.field(default_factory=Activity)
    findings: Findings = dataclasses.field(default_factory=Findings)
    warn_once: WarnOnce = dataclasses.field(default_factory=WarnOnce)
    slot: Any = None

    @property
    def agents(self) -> Agents | None:
        """What the policy was told of its environment's agents, if anything."""
        return self.teammates.agents

    @property
    def reads_agents(self) -> bool:
        """Whether its hooks depend on the agents that it was told of."""
        return self.agents is not None and bool(
            self.schema.agent_columns or self.schema.other_reads
        )

    @property
    def needs_dataset(self) -> bool:
        """Unless a hook puts other actions in the place of the policy's own, as an expert does."""
        return self.algorithm.needs_dataset and "actions" not in self.schema.postprocessed

    def idle(self) -> Self:
        """Refuses a caller that is an environment inside its own program, or not its learner."""
        if self.activity.live_thread not in (None, threading.current_thread()):
            raise PolicyInUseError(
                "This policy is learning in a Live. Close that first, or use hookrl.load on its "
                "run folder."
            )
        if self.activity.in_fused_program:
            raise PolicyInUseError(
                "The policy was used while its fused training program was running, which would "
                'deadlock. Give the environment a policy of its own, or set execution="stepwise".'
            )
        return self

    def acting_variables(self) -> dict[str, Any]:
        """Those that a copy needs in order to act as this policy does, beside the counters."""
        return self.state.weights() | self.state.others()["exploration"]
