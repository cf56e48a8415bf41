"""From observations to actions, as a function of tensors, and what an episode remembers for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import INSIDE, SampleBatch, contents_of
from hookrl.core.batch.schema import Schema, ViewRequirement, join_steps, shifts_of
from hookrl.core.hooks.manager import HookManager
from hookrl.core.models.catalog import DIST_INPUTS, mask_at
from hookrl.core.ops.nests import zeros
from hookrl.core.ops.transforms import dimensions, select
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.scopes import Scope, Scopes
from hookrl.core.spaces.codecs import ActionCodec
from hookrl.core.xla.faults import Faults

# A window beside that of `obs`, with 1 where it holds an observation of this episode.
_SEEN = "obs" + INSIDE


class Memory(NamedTuple):
    """What one episode carries from step to step. Users see it flat, as `state`."""

    recurrent: list[Any]
    windows: dict[str, Any]
    carried: dict[str, Any]
    noise: list[Any]


class History:
    """Keeps a window of the latest steps of each column that acting has a view of.

    The `inputs` of a step are `obs`, the `info` columns and `prev_rewards`. `pads_views()` says
    whether models need to know which of the observations in a view are real.
    """

    def __init__(
        self,
        schema: Schema,
        pads_views: Callable[[], bool],
        recurrent_state: Callable[[], list[tf.Tensor]],
        noise_specs: list[tf.TensorSpec],
    ) -> None:
        self._schema, self._pads_views = schema, pads_views
        self._recurrent_state, self.noise_specs = recurrent_state, noise_specs

    def input_specs(self) -> dict[str, Any]:
        return {**self._schema.inputs, "prev_rewards": self._schema.view_spec("prev_rewards")}

    def _views(self) -> dict[str, ViewRequirement]:
        views = self._schema.acting_views()
        return {name: view for name, view in views.items() if name in self._schema.acting_reads}

    def initial_memory(self) -> Memory:
        """The memory of one lane at an episode's start, with no batch axis."""
        depths: dict[str, int] = {}
        for view in self._views().values():
            depth = -min(shifts_of(view))
            if view.data_col == "rewards":
                depth -= 1  # The latest reward arrives as an input.
            depths[view.data_col] = max(depths.get(view.data_col, 0), depth)
        specs = self._schema.step_specs()
        windows = {name: zeros(specs[name], depth) for name, depth in depths.items() if depth}
        if "obs" in windows and self._pads_views():
            windows[_SEEN] = tf.zeros([depths["obs"]])
        return Memory(
            self._recurrent_state(), windows, dict(self._schema.carried), zeros(self.noise_specs)
        )

    def initial_state(self) -> list[tf.Tensor]:
        return list(tree.flatten(self.initial_memory()))

    def memory_of(self, state: list[tf.Tensor]) -> Memory:
        memory: Memory = tree.unflatten_as(self.initial_memory(), state)
        return memory

    def input_dict(self, inputs: dict[str, Any], memory: Memory) -> tuple[SampleBatch, Any]:
        """The batch that hooks see, and the windows with this step's inputs at their ends."""
        windows = self._with_inputs(memory.windows, inputs)
        columns = {name: inputs[name] for name in self._schema.inputs}
        for name, view in self._views().items():
            if name in inputs:
                columns[name] = inputs[name]
                continue
            # The window of an input ends at this step, and any other at the one before.
            offset = 1 if view.data_col in self._schema.inputs else 0
            places = [shift - offset for shift in shifts_of(view)]
            columns[name] = join_steps(view, _at(windows[view.data_col], places))
            if view.data_col == "obs" and _SEEN in windows:
                columns[name + INSIDE] = join_steps(view, _at(windows[_SEEN], places)) > 0
        return self.as_batch(columns | memory.carried, memory.recurrent), windows

    def _with_inputs(self, earlier: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
        windows = dict(earlier)
        if "prev_actions" in inputs and "actions" in windows:
            older = tree.map_structure(lambda x: x[:, :-1], windows["actions"])
            windows["actions"] = _append(older, inputs["prev_actions"])
        latest = {name: inputs[name] for name in self._schema.inputs}
        latest["rewards"] = inputs["prev_rewards"]
        for name in {view.data_col for view in self._views().values()} & latest.keys():
            windows[name] = _append(windows.get(name), latest[name])
        if _SEEN in windows:
            windows[_SEEN] = _append(windows[_SEEN], tf.ones_like(inputs["prev_rewards"]))
        return windows

    def as_batch(self, columns: dict[str, Any], recurrent: list[tf.Tensor]) -> SampleBatch:
        """Columns as the acting hooks get them."""
        batch = SampleBatch({**columns, "state_in": recurrent} if recurrent else columns)
        contents = contents_of(batch)
        contents.columns["seq_lens"] = tf.ones([contents.rows()], tf.int32)
        return batch


def moved_on(memory: Memory, windows: dict[str, Any], decided: dict[str, Any]) -> dict[str, Any]:
    """The windows for the next step, from those of `input_dict` and the columns that followed."""
    windows = {n: _append(x, decided[n]) if n in decided else x for n, x in windows.items()}
    return {name: tree.map_structure(lambda x: x[:, 1:], windows[name]) for name in memory.windows}


def _at(window: Any, places: list[int]) -> list[Any]:
    return [tree.map_structure(lambda x, i=place: x[:, i], window) for place in places]


def _append(window: Any, latest: Any) -> Any:
    latest = tree.map_structure(lambda x: x[:, None], latest)
    if window is None:
        return latest
    return tree.map_structure(lambda old, new: tf.concat([old, new], 1), window, latest)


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
        windows = moved_on(memory, windows, {**decision.extra, "actions": decision.actions})
        carried = {name: outputs[name] for name in memory.carried}
        following = Memory(decision.state, windows, carried, outputs["noise"])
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
        if self._networks.pointed:
            self._check_pointer(mask_at(input_dict["obs"], self._networks.pointed[1]), actions)
        for name in self._networks.schema.carried:
            old = contents.columns[name]
            outputs[name] = _like(name, extra.pop(name, outputs.get(name, old)), old)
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

    def _check_pointer(self, mask: tf.Tensor, actions: tf.Tensor) -> None:
        self._faults.check(
            select(mask, actions) > 0,
            "The action points at no element. The part that model.points_at names must have one "
            "that may be chosen, at each step before the last: add one that stands for waiting.",
        )
        if mask.shape[1] > (count := self._networks.num_outputs):
            message = f"model.points_at has more elements to choose from than the {count} actions."
            self._faults.check(mask[:, count:] == 0, message)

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


def _like(name: str, value: Any, old: tf.Tensor) -> tf.Tensor:
    """The next value of what `add_state` has added."""
    value = tf.convert_to_tensor(value, dtype_hint=old.dtype)
    if value.dtype != old.dtype or not (value.shape.rank == 0 or value.shape[1:] == old.shape[1:]):
        raise HookError(
            f"The state {name!r} is {old.dtype.name} of the shape {old.shape[1:]} in each row, and "
            f"a hook has set it to {value.dtype.name} of the shape {value.shape} for all rows."
        )
    return tf.broadcast_to(value, dimensions(old))
