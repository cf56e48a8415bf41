"""From observations to actions, as a function of tensors that keeps nothing itself."""

from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.agent.history import History, Memory, moved_on
from hookrl.core.agent.networks import Networks
from hookrl.core.agent.scopes import Scope, Scopes
from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.hooks.manager import HookManager
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.ops.transforms import dimensions
from hookrl.core.spaces.action_codec import ActionCodec
from hookrl.core.xla.faults import Faults


class Decision(NamedTuple):
    """A batch of actions in both units, what came with them, and the state for the next step."""

    env_actions: Any
    actions: Any
    extra: dict[str, Any]
    state: list[tf.Tensor]


class Actor:
    """Runs the acting hooks on the inputs of one step of some lanes."""

    def __init__(
        self,
        hooks: HookManager,
        scopes: Scopes,
        faults: Faults,
        networks: Networks,
        history: History,
        actions: ActionCodec,
    ) -> None:
        self._hooks, self._scopes, self._faults = hooks, scopes, faults
        self._networks, self.history, self._actions = networks, history, actions

    def act(self, inputs: dict[str, Any], state: list[tf.Tensor], scope: Scope) -> Decision:
        memory = self.history.memory_of(state)
        input_dict, windows = self.history.input_dict(inputs, memory)
        decision, outputs = self.decide(input_dict, memory.noise, scope)
        windows = moved_on(memory, windows, decision.actions)
        following = Memory(decision.state, windows, outputs["noise"])
        return decision._replace(state=tree.flatten(following))

    def distribution(self, inputs: dict[str, Any], state: list[tf.Tensor], scope: Scope) -> Any:
        """The distribution of whichever path leads to the actions."""
        memory = self.history.memory_of(state)
        input_dict, _ = self.history.input_dict(inputs, memory)
        decision, outputs = self.decide(input_dict, memory.noise, scope)
        if DIST_INPUTS not in decision.extra:
            raise HookError(
                f"{self._hooks.blame('action_sampler_fn')} gives no dist_inputs, so there is no "
                "distribution to take log-likelihoods from."
            )
        if "dist_class" in outputs:
            return outputs["dist_class"](decision.extra[DIST_INPUTS])
        with self._scopes.entered(scope):
            return self._networks.dist_class_for(input_dict)(decision.extra[DIST_INPUTS])

    def decide(
        self, input_dict: SampleBatch, noise: list[tf.Tensor], scope: Scope
    ) -> tuple[Decision, dict[str, Any]]:
        """The decision, whose `state` is only the recurrent one, and the hooks' `outputs`."""
        outputs: dict[str, Any] = {"noise": noise}
        with self._scopes.entered(scope):
            actions, extra, state_out = self._sample(input_dict, outputs)
            outputs.update(extra, actions=actions)
            given = {"model": self._networks.model, "input_dict": input_dict, "outputs": outputs}
            extra |= self._hooks.call("extra_action_out_fn", **given)
        env_actions = self._checked_env_actions(actions, outputs)
        contents = contents_of(input_dict)
        state_in = contents.columns.get("state_in", [])
        if len(state_out) != len(state_in):
            raise HookError(
                f"The acting hooks gave {len(state_out)} tensors as state_out, and the model's "
                f"get_initial_state has {len(state_in)}."
            )
        extra = {name: _per_row(name, value, contents.rows()) for name, value in extra.items()}
        return Decision(env_actions, actions, extra, state_out), outputs

    def _sample(
        self, input_dict: SampleBatch, outputs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], list[tf.Tensor]]:
        arguments = self._networks.acting_arguments(input_dict, self._networks.model, outputs)
        answer = self._hooks.call("action_sampler_fn", **arguments)
        sampler = self._hooks.blame("action_sampler_fn")
        if not (isinstance(answer, tuple | list) and len(answer) == 4):
            raise HookError(f"{sampler} must return (actions, logp, dist_inputs, state_out).")
        actions, logp, dist_inputs, state_out = answer
        actions = self._actions.conform(actions, f"The action from {sampler}")
        extra = {} if dist_inputs is None else {DIST_INPUTS: dist_inputs}
        if logp is not None:
            logp = tf.cast(logp, tf.float32)
            extra.update(action_logp=logp, action_prob=tf.exp(logp))
        return actions, extra, list(state_out or [])

    def _checked_env_actions(self, actions: Any, outputs: dict[str, Any]) -> Any:
        if len(self._hooks.implementations("action_sampler_fn")) > 1:
            sampler = self._hooks.blame("action_sampler_fn")
            message = f"{sampler} chose an index that the action space doesn't have."
            self._faults.check(self._actions.indices_exist(actions), message)
        env_actions = self._actions.to_env(actions)
        if "env_actions" in outputs:
            env_actions = self._actions.clip(outputs["env_actions"], 'outputs["env_actions"]')
        for leaf in tree.flatten([actions, outputs.get("env_actions", [])]):
            if tf.as_dtype(leaf.dtype).is_floating:
                self._faults.check(~tf.math.is_nan(leaf), "The policy chose an action that is NaN.")
        return env_actions


def _per_row(name: str, value: Any, rows: Any) -> Any:
    """An extra output with one entry for each action; a scalar is repeated."""

    def spread(x: Any) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        x = tf.fill([rows], x) if x.shape.rank == 0 else x
        length = dimensions(x)[0]
        if isinstance(rows, int) and isinstance(length, int) and length != rows:
            raise HookError(f"The acting output {name!r} has shape {x.shape} for {rows} actions.")
        return x

    return tree.map_structure(spread, value)
