"""The record of one policy's parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.audit.findings import Findings
from hookrl.core.agent.counters import Counters, RandomStreams
from hookrl.core.agent.hook_caller import HookCaller
from hookrl.core.agent.learner import Learner
from hookrl.core.agent.networks import Networks
from hookrl.core.agent.observer import Observer
from hookrl.core.agent.scopes import Scopes
from hookrl.core.agent.state import State
from hookrl.core.agent.teammates import Teammates
from hookrl.core.base.errors import WarnOnce
from hookrl.core.batch.clipping import RewardClipper
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.models.exploration import Exploration
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.callbacks.python_calls import PythonCalls
from hookrl.core.xla.faults import Faults


@dataclasses.dataclass(eq=False)
class Agent:
    """What `build` wired. Functions pick parts from it to wire or inspect them; no part keeps it.

    Attributes:
        extensions: the plugins that the user gave as `hooks`.
        device: where its variables are; `None` on a machine without a GPU.
        findings: what the dummy pass found.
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
    findings: Findings = dataclasses.field(default_factory=Findings)
    warn_once: WarnOnce = dataclasses.field(default_factory=WarnOnce)

    def acting_variables(self) -> dict[str, Any]:
        """Those that a copy needs in order to act as this policy does, beside the counters."""
        return self.state.weights() | self.state.others()["exploration"]
