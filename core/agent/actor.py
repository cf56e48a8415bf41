"""From observations to actions, as a function of tensors that keeps nothing itself."""

from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.agent.runtime import Scope
from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import INSIDE, SampleBatch
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.forward import initial_state
from hookrl.core.ops.nests import zeros
from hookrl.core.ops.transforms import dimensions

if TYPE_CHECKING:
    from hookrl.core.agent.engine import Engine

# A window beside that of `obs`, with 1 where it holds an observation of this episode.
_SEEN = "obs" + INSIDE


class Decision(NamedTuple):
    """A batch of actions in both units, what came with them, and the state for the next step."""

    env_actions: Any
    actions: Any
    extra: dict[str, Any]
    state: list[tf.Tensor]


class Memory(NamedTuple):
    """What one episode carries from step to step. Users see it flat, as `state`."""

    recurrent: list[Any]
    windows: dict[str, Any]
    noise: list[Any]


class Actor:
    """Runs the acting hooks. Its `inputs` are `obs`, the `info` columns and `prev_rewards`."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def _views(self) -> dict[str, Any]:
        schema = self._engine.schema
        return {n: view for n, view in schema.acting_views().items() if n in schema.acting_reads}

    def initial_memory(self) -> Memory:
        """The memory of one environment at an episode's start, with no batch axis."""
        depths: dict[str, int] = {}
        for view in self._views().values():
            # The latest reward arrives as an input, so it needs no place here.
            depth = -min(view._shifts) - (view.data_col == "rewards")
            depths[view.data_col] = max(depths.get(view.data_col, 0), depth)
        specs = self._engine.schema.step_specs()
        windows = {name: zeros(specs[name], depth) for name, depth in depths.items() if depth}
        if "obs" in windows and self._engine.restores_zeros:
            windows[_SEEN] = tf.zeros([depths["obs"]])
        noise = zeros(self._engine.exploration.state_specs)
        return Memory(initial_state(self._engine.model), windows, noise)

    def initial_state(self) -> list[tf.Tensor]:
        return list(tree.flatten(self.initial_memory()))

    def memory(self, state: list[tf.Tensor]) -> Memory:
        memory: Memory = tree.unflatten_as(self.initial_memory(), state)
        return memory

    def act(self, inputs: dict[str, Any], state: list[tf.Tensor], scope: Scope) -> Decision:
        memory = self.memory(state)
        input_dict, history = self._input_dict(inputs, memory)
        decision, outputs = self.decide(input_dict, memory.noise, scope)
        if "actions" in history:
            history["actions"] = _append(history["actions"], decision.actions)
        windows = {
            name: tree.map_structure(lambda x: x[:, 1:], history[name]) for name in memory.windows
        }
        following = Memory(decision.state, windows, outputs["noise"])
        return decision._replace(state=tree.flatten(following))

    def distribution(self, inputs: dict[str, Any], state: list[tf.Tensor], scope: Scope) -> Any:
        """The distribution of whichever path leads to the actions."""
        engine, memory = self._engine, self.memory(state)
        input_dict = self._input_dict(inputs, memory)[0]
        decision, outputs = self.decide(input_dict, memory.noise, scope)
        if DIST_INPUTS not in decision.extra:
            raise HookError(
                f"{engine.answering('action_sampler_fn')} gives no dist_inputs, so there is no "
                "distribution to take log-likelihoods from."
            )
        if "dist_class" not in outputs:
            with engine.runtime.entered(scope):
                outputs["dist_class"] = engine.ask_distribution(input_dict, engine.model, {})[1]
        return outputs["dist_class"](decision.extra[DIST_INPUTS])

    def _input_dict(self, inputs: dict[str, Any], memory: Memory) -> tuple[SampleBatch, Any]:
        """The batch that hooks see, and each viewed column's values up to the latest known."""
        schema, history = self._engine.schema, dict(memory.windows)
        if "prev_actions" in inputs and "actions" in history:
            older = tree.map_structure(lambda x: x[:, :-1], history["actions"])
            history["actions"] = _append(older, inputs["prev_actions"])
        latest = {name: inputs[name] for name in schema.inputs}
        latest["rewards"] = inputs["prev_rewards"]
        for name in {view.data_col for view in self._views().values()} - {"actions"}:
            history[name] = _append(history.get(name), latest[name])
        if _SEEN in history:
            history[_SEEN] = _append(history[_SEEN], tf.ones_like(inputs["prev_rewards"]))
        columns = {name: inputs[name] for name in schema.inputs}
        for name, view in self._views().items():
            if name in inputs:
                columns[name] = inputs[name]
                continue
            offset = 1 if view.data_col in schema.inputs else 0
            places = [shift - offset for shift in view._shifts]
            columns[name] = view._join(_at(history[view.data_col], places))
            if view.data_col == "obs" and _SEEN in history:
                columns[name + INSIDE] = view._join(_at(history[_SEEN], places)) > 0
        return self.as_batch(columns, memory.recurrent), history

    def as_batch(self, columns: dict[str, Any], recurrent: list[tf.Tensor]) -> SampleBatch:
        batch = SampleBatch(columns, **({"state_in": recurrent} if recurrent else {}))
        batch._columns["seq_lens"] = tf.ones([batch._rows()], tf.int32)
        return self._engine.normalize(batch)

    def decide(
        self, input_dict: SampleBatch, noise: list[tf.Tensor], scope: Scope
    ) -> tuple[Decision, dict[str, Any]]:
        engine = self._engine
        outputs: dict[str, Any] = {"noise": noise}
        with engine.runtime.entered(scope):
            arguments = engine.acting_arguments(input_dict, engine.model, outputs)
            answer = engine.hooks.call("action_sampler_fn", **arguments)
            sampler = engine.answering("action_sampler_fn")
            if not (isinstance(answer, tuple | list) and len(answer) == 4):
                raise HookError(f"{sampler} must return (actions, logp, dist_inputs, state_out).")
            actions = engine.actions.conform(answer[0], f"The action from {sampler}")
            extra = {} if answer[2] is None else {DIST_INPUTS: answer[2]}
            if answer[1] is not None:
                logp = tf.cast(answer[1], tf.float32)
                extra.update(action_logp=logp, action_prob=tf.exp(logp))
            outputs.update(extra, actions=actions)
            extra |= engine.hooks.call(
                "extra_action_out_fn", model=engine.model, input_dict=input_dict, outputs=outputs
            )
        if len(engine.hooks.implementations("action_sampler_fn")) > 1:
            message = f"{sampler} chose an index that the action space doesn't have."
            engine.runtime.faults.check(engine.actions.indices_exist(actions), message)
        env_actions = engine.actions.to_env(actions)
        if "env_actions" in outputs:
            env_actions = engine.actions.clip(outputs["env_actions"], 'outputs["env_actions"]')
        for leaf in [*tree.flatten(actions), *tree.flatten(outputs.get("env_actions", []))]:
            if tf.as_dtype(leaf.dtype).is_floating:
                engine.runtime.faults.check(
                    ~tf.math.is_nan(leaf), "The policy chose an action that is NaN."
                )
        state_in, state_out = input_dict._columns.get("state_in", []), list(answer[3] or [])
        if len(state_out) != len(state_in):
            raise HookError(
                f"The acting hooks gave {len(state_out)} tensors as state_out, and the model's "
                f"get_initial_state has {len(state_in)}."
            )
        extra = {name: _per_row(name, value, input_dict._rows()) for name, value in extra.items()}
        return Decision(env_actions, actions, extra, state_out), outputs

    def input_specs(self) -> dict[str, Any]:
        schema = self._engine.schema
        return {**schema.inputs, "prev_rewards": schema.view_spec("prev_rewards")}


def _at(window: Any, places: list[int]) -> list[Any]:
    return [tree.map_structure(lambda x, i=place: x[:, i], window) for place in places]


def _append(window: Any, latest: Any) -> Any:
    latest = tree.map_structure(lambda x: x[:, None], latest)
    if window is None:
        return latest
    return tree.map_structure(lambda old, new: tf.concat([old, new], 1), window, latest)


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
