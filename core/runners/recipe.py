"""All that a worker needs to build a runner: the policy's plugins, and its environment."""

import linecache
import warnings
from typing import Any

import gymnasium as gym

from hookrl.core.agent.build import building_as, excusing
from hookrl.core.agent.parts import Agent
from hookrl.core.base.env_ids.ids import record_env
from hookrl.core.base.errors import ConfigError
from hookrl.core.base.pickling import Pickled
from hookrl.core.policy.model_origins import origin_of_shared_model
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.policy.provenance import HookRecord
from hookrl.core.policy.restoring.loading import remake_model
from hookrl.core.runners.runner import Runner


class RunnerRecipe:
    """Installed plugins travel by name, and the user's own as they were before their `setup`."""

    def __init__(self, policy: Policy, env: Any) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise ConfigError(
                "num_env_runners needs an id or a factory, from which each runner makes its own "
                "environments, and not an environment object.",
                "num_env_runners",
            )
        internals = internals_of(policy)
        _refuse_acting_writes(internals.agent)
        provenance, self._resolver = internals.provenance, internals.resolver
        self._origin = provenance.algorithm, provenance.distribution
        self._algorithm = None
        if not self._resolver.is_installed(*self._origin):
            label = f"The algorithm {self._origin[0]}"
            self._algorithm = Pickled.of(label, policy.algorithm).checked()
        self._hooks = [
            each.checked() if isinstance(each, Pickled) else each
            for each in provenance.hooks_to_send
        ]
        self._origin_of_model = self._model = None
        if provenance.shares_model:
            self._origin_of_model = origin_of_shared_model(policy.model, provenance)
            if self._origin_of_model is None:
                self._model = _pack_model(policy.model)
        self._edition = internals.agent.networks.units.edition
        self._spaces = policy.observation_space, policy.action_space
        self._config = {**policy.config.to_dict(), "num_devices": 1}
        if policy.config.device == "gpu":  # Ray gives a runner none.
            self._config["device"] = "cpu"
        # A worker doesn't know the ids that were registered in this process.
        spec = gym.registry.get((record_env(env) or {}).get("id", ""))
        parts = [env, spec and spec.entry_point]
        self._env = Pickled.of("The environment", (env, spec), parts).checked()
        # AutoGraph reads a hook's source, which a notebook keeps only in memory.
        self._sources = {
            file: linecache.getlines(file) for file in internals.agent.caller.rewritten_files()
        }

    def build(self, index: int) -> Runner:
        for file, lines in self._sources.items():
            linecache.cache[file] = (0, None, lines, file)
        if self._algorithm is not None:
            self._resolver.register(self._origin[0], self._algorithm.open())
        hooks = [
            self._resolver.extension_name(each.name, each.distribution)
            if isinstance(each, HookRecord)
            else each.open()
            for each in self._hooks
        ]
        # The learner has been judged, and has given the warnings.
        with warnings.catch_warnings(action="ignore"), excusing(self._config, faults=True):
            policy_class = self._resolver.policy_class(*self._origin)
            model = self._model and self._model.open()
            if self._origin_of_model:
                model = remake_model(self._origin_of_model, hooks, self._resolver)
            with building_as(self._edition):
                given = {"hooks": hooks, "existing_model": model}
                policy = policy_class(*self._spaces, self._config, **given)
        env, spec = self._env.open()
        if spec is not None:
            gym.registry.setdefault(spec.id, spec)
        return Runner(policy, env, index)


def _refuse_acting_writes(agent: Agent) -> None:
    for name, variable in agent.state.weights().items():
        if hook := agent.findings.acting_writes.get(id(variable.handle)):
            raise ConfigError(
                f"{hook} changes {name} while acting, and what a runner writes never reaches the "
                "learner. Return the value from extra_action_out_fn, and write it in "
                "postprocess_trajectory; or leave num_env_runners at 0.",
                "num_env_runners",
            )


def _pack_model(model: Any) -> Pickled:
    pickled = Pickled.of("existing_model", model)
    try:
        pickled.checked().open()
    except Exception as error:  # Keras fails in many ways, on a class that it doesn't know.
        raise ConfigError(
            "existing_model cannot be sent to the runners, as Keras cannot build it again. Make "
            "the model in a make_model hook instead, or leave num_env_runners at 0.",
            "num_env_runners",
        ) from error
    return pickled
