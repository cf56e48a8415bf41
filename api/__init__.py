"""Reinforcement learning for TensorFlow: every algorithm a plugin, every part of it a hook.

Names are imported when they are first used, so that `import hookrl` doesn't import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hookrl.core.base.starting import xla_flags as _xla_flags

if TYPE_CHECKING:
    from hookrl import distributions as distributions
    from hookrl import ops as ops
    from hookrl import testing as testing
    from hookrl._fitted_q import fitted_q_evaluation as fitted_q_evaluation
    from hookrl._loading import load as load
    from hookrl._loading import resume as resume
    from hookrl._plots.drawing import plot as plot
    from hookrl._presets import preset as preset
    from hookrl.core.base.errors import HookRLError as HookRLError
    from hookrl.core.base.errors import HookRLWarning as HookRLWarning
    from hookrl.core.base.redacting import without_secrets as without_secrets
    from hookrl.core.batch.sample_batch import SampleBatch as SampleBatch
    from hookrl.core.batch.views import ViewRequirement as ViewRequirement
    from hookrl.core.config.engine_keys import AlgorithmConfig as AlgorithmConfig
    from hookrl.core.config.engine_keys import ExplorationConfig as ExplorationConfig
    from hookrl.core.config.engine_keys import ModelConfig as ModelConfig
    from hookrl.core.config.engine_keys import ReplayConfig as ReplayConfig
    from hookrl.core.config.engine_keys import RolloutConfig as RolloutConfig
    from hookrl.core.config.engine_keys import TargetConfig as TargetConfig
    from hookrl.core.config.options import Config as Config
    from hookrl.core.config.options import option as option
    from hookrl.core.config.schedules import Schedule as Schedule
    from hookrl.core.datasets.files import read_dataset as read_dataset
    from hookrl.core.envs.multi_agent.describing import describe_agents as describe_agents
    from hookrl.core.envs.tensor_env import TensorEnv as TensorEnv
    from hookrl.core.hooks.marks import hookimpl as hookimpl
    from hookrl.core.hooks.marks import hookspec as hookspec
    from hookrl.core.hooks.plugins import Algorithm as Algorithm
    from hookrl.core.hooks.plugins import Extension as Extension
    from hookrl.core.loop.tallies import Episode as Episode
    from hookrl.core.ops.aliases import Outputs as Outputs
    from hookrl.core.ops.aliases import Seed as Seed
    from hookrl.core.ops.aliases import Tensor as Tensor
    from hookrl.core.policy.policy import Policy as Policy
    from hookrl.core.replay.sources import Replay as Replay
    from hookrl.core.replay.sources import Rollouts as Rollouts
    from hookrl.core.replay.sources import Selection as Selection
    from hookrl.core.replay.sources import Source as Source
    from hookrl.core.replay.store import Span as Span
    from hookrl.core.replay.timeline import Timeline as Timeline
    from hookrl.core.runs.playing.collect import collect as collect
    from hookrl.core.runs.playing.eval_result import EvalResult as EvalResult
    from hookrl.core.runs.playing.evaluate import evaluate as evaluate
    from hookrl.core.runs.train import train as train
    from hookrl.core.runs.train_call import TrainResult as TrainResult
    from hookrl.core.teams.team import Team as Team
    from hookrl.registry.policies import get_policy as get_policy
    from hookrl.registry.policies import list_policies as list_policies
    from hookrl.registry.policies import register_policy as register_policy

__version__ = "0.1.0"

_xla_flags.offer_flags()

_NAMES_BY_MODULE = {
    "_fitted_q": ["fitted_q_evaluation"],
    "_loading": ["load", "resume"],
    "_plots.drawing": ["plot"],
    "_presets": ["preset"],
    "core.config.options": ["Config", "option"],
    "core.base.errors": ["HookRLError", "HookRLWarning"],
    "core.base.redacting": ["without_secrets"],
    "core.config.engine_keys": [
        "AlgorithmConfig",
        "ExplorationConfig",
        "ModelConfig",
        "ReplayConfig",
        "RolloutConfig",
        "TargetConfig",
    ],
    "core.config.schedules": ["Schedule"],
    "core.batch.sample_batch": ["SampleBatch"],
    "core.batch.views": ["ViewRequirement"],
    "core.replay.sources": ["Replay", "Rollouts", "Selection", "Source"],
    "core.replay.timeline": ["Timeline"],
    "core.replay.store": ["Span"],
    "core.hooks.plugins": ["Algorithm", "Extension"],
    "core.hooks.marks": ["hookimpl", "hookspec"],
    "core.ops.aliases": ["Outputs", "Seed", "Tensor"],
    "core.policy.policy": ["Policy"],
    "core.runs.playing.collect": ["collect"],
    "core.runs.playing.eval_result": ["EvalResult"],
    "core.runs.playing.evaluate": ["evaluate"],
    "core.loop.tallies": ["Episode"],
    "core.runs.train_call": ["TrainResult"],
    "core.datasets.files": ["read_dataset"],
    "core.envs.tensor_env": ["TensorEnv"],
    "core.runs.train": ["train"],
    "core.teams.team": ["Team"],
    "core.envs.multi_agent.describing": ["describe_agents"],
    "registry.policies": ["get_policy", "list_policies", "register_policy"],
}
_SUBMODULES = ["distributions", "ops", "testing"]
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted([*_MODULES, *_SUBMODULES])  # noqa: PLE0605

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"hookrl.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'hookrl' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"hookrl.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
