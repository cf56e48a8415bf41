"""Fitted Q evaluation (Le et al. 2019), as an algorithm that learns another policy's values."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, Policy, SampleBatch, hookimpl
from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.config.options import merge, nest_dotted
from hookrl.core.config.values import whole_number
from hookrl.core.datasets.columns import read_steps
from hookrl.core.datasets.dataset import ENDS, Dataset
from hookrl.core.datasets.files import open_dataset
from hookrl.core.ops.variables import preserved
from hookrl.core.policy.acting import NumpyActor
from hookrl.core.policy.policy import parts_of
from hookrl.ops import select
from hookrl.registry.policies import policy_class

# An exploring policy's probabilities are the shares of this many draws, which suits any sampler.
_DRAWS = 32
_CHUNK_ROWS = 8192
# Each target update looks one step further ahead, and after this many horizons little is left.
_HORIZONS = 10


class FittedQConfig(hookrl.ReplayConfig, hookrl.TargetConfig):
    """The config of fitted Q evaluation."""

    train_batch_size = 256


class FittedQ(hookrl.Algorithm):
    """The column `choice` is the evaluated policy's probabilities, or its action as a vector."""

    Config, source = FittedQConfig, hookrl.Replay
    loss_powers: ClassVar = {"critic": 2}

    @hookimpl
    def setup(self, policy: Policy) -> None:
        policy.model.trainable = False  # Only the critic is used.
        self.discrete = isinstance(policy.action_space, spaces.Discrete)
        self.specs = parts_of(policy).codecs.actions.specs
        self.sizes = [spec.shape.num_elements() for spec in tree.flatten(self.specs)]
        policy.add_info_column("choice", [policy.num_outputs if self.discrete else sum(self.sizes)])
        heads = {"q": policy.num_outputs if self.discrete else 1}
        critic = policy.build_model(heads, with_actions=not self.discrete, values=heads)
        target = policy.build_model(heads, with_actions=not self.discrete, values=heads)
        self.critic = policy.track("critic", critic)
        self.target = policy.track("target", target, target_of=critic)
        policy.add_objective("critic", critic)

    def value(self, policy: Policy, rows: SampleBatch, critic: Any) -> tf.Tensor:
        if self.discrete:
            return tf.reduce_sum(rows["choice"] * policy.forward(rows, critic)["q"], -1)
        parts = zip(tf.split(rows["choice"], self.sizes, 1), tree.flatten(self.specs), strict=True)
        leaves = [tf.cast(tf.reshape(x, [-1, *spec.shape]), spec.dtype) for x, spec in parts]
        chosen = rows.replace(actions=tree.unflatten_as(self.specs, leaves))
        return policy.forward(chosen, critic)["q"][:, 0]

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch) -> tf.Tensor:
        q_values = policy.forward(train_batch, self.critic)["q"]
        q_tm1 = select(q_values, train_batch["actions"]) if self.discrete else q_values[:, 0]
        v_t = tf.stop_gradient(self.value(policy, train_batch.next(), self.target))
        target = train_batch["rewards"] + train_batch["discounts"] * v_t
        return train_batch.mean(tf.square(q_tm1 - target))

    @hookimpl
    def extra_action_out_fn(self, policy: Policy, input_dict: SampleBatch) -> dict[str, Any]:
        return {"value": self.value(policy, input_dict, self.critic)}


def fitted_q_evaluation(
    policy: Policy | Callable[[Any], Any],
    dataset: Any,
    steps: int = 50_000,
    *,
    explore: bool = False,
    config: Mapping[str, Any] | None = None,
) -> float:
    """Estimate a policy's discounted return from a dataset, without an environment.

    It is the mean value of the first observations of the dataset's episodes. Truncated steps
    bootstrap, so no time limit applies. The policy doesn't change.

    Args:
        policy: a policy without memory; or a function from a batch of observations to
            the `[rows, actions]` probabilities of discrete actions.
        dataset: as `train` takes it, with its rows in the order of their episodes.
        steps: how many updates to fit the values for.
        explore: whether to evaluate the policy as it explores, rather than as `evaluate` plays it.
        config: keys for the fit, as for an algorithm with replay and a target network. `gamma` and
            `seed` are by default the policy's.
    """
    dataset, steps = open_dataset(dataset).whole(), whole_number(steps, "steps", 1)
    inputs = parts_of(policy).schema.inputs if isinstance(policy, Policy) else ["obs"]
    dataset = dataset.completed(["terminateds", *(NEXT + name for name in inputs)])
    if isinstance(policy, Policy):
        own = {"gamma": policy.config.gamma, "seed": policy.config.seed}
        own["normalize_actions"] = policy.config.normalize_actions
        own["model"] = {key: policy.config.model[key] for key in ("max_items", "max_edges")}
        if policy.config.model.points_at:
            own["model"]["max_items"] = parts_of(policy).codecs.observations.limits.items
        both = policy.observation_space, policy.action_space
        choices = _policy_choices(policy, dataset, explore)
    else:
        own, choices = {"seed": 0}, _given_choices(policy, dataset)
        actions = dataset.action_space or spaces.Discrete(choices[0].shape[1])
        both = dataset.spaces()[0], actions
    chosen = {"choice": choices[0], "new_choice": choices[1]}
    dataset = dataclasses.replace(dataset, columns=collections.ChainMap(chosen, dataset.columns))
    given = nest_dotted(config or {})
    gamma = FittedQConfig(merge(own, given)).gamma
    horizon = 1 / max(1 - gamma, 1e-3)
    own["target_network_update_freq"] = max(1, int(steps / (_HORIZONS * horizon)))
    if "lr" not in given:
        own["lr_schedule"] = [[0, 2e-3], [steps, 0]]
    fitted = policy_class(FittedQ, "fitted_q", "hookrl")(*both, merge(own, given))
    columns = read_steps(parts_of(fitted), dataset, {"obs", "choice", "t"})
    first = np.flatnonzero(columns["t"] == 0)
    _check_order(dataset, len(first), len(columns["t"]))
    hookrl.train(fitted, dataset, steps)
    starts = tree.map_structure(lambda x: x[first], {n: columns[n] for n in ("obs", "choice")})
    return float(np.mean(fitted.compute_actions_from_input_dict(starts, explore=False)[2]["value"]))


def _check_order(dataset: Dataset, starts: int, rows: int) -> None:
    """In shuffled rows, nearly every observation would be taken for an episode's first."""
    flags = [np.ravel(dataset.column(name)) for name in ENDS if dataset.spelling(name)]
    announced = int(np.any(flags, axis=0).sum()) + 1
    if dataset.spelling("eps_id"):
        announced = max(announced, len(np.unique(dataset.column("eps_id"))))
    if starts - announced > (rows - announced) / 2 > 0:
        raise DataError(
            "Most rows of the dataset do not go on from the one before, so its episodes' first "
            "observations cannot be found. Put the rows in the order of their episodes, or mark "
            "each episode's last row in truncateds."
        )


def _given_choices(function: Any, dataset: Dataset) -> list[Any]:
    if not callable(function):
        raise HookRLError(f"policy must be a policy, or a function; got {function!r}.")
    choices = [np.asarray(function(dataset.column(name)), float) for name in ("obs", "new_obs")]
    for name, probs in zip(("obs", "new_obs"), choices, strict=True):
        if probs.ndim != 2:
            raise DataError(f"The probabilities must be [rows, actions], and are {probs.shape}.")
        fine = (probs >= 0).all(1) & (np.abs(probs.sum(1) - 1) < 1e-3)
        if not fine.all():
            row = np.flatnonzero(~fine)[0]
            raise DataError(f"{probs[row]}, for row {row} of {name}, are no probabilities.")
    return choices


def _policy_choices(policy: Policy, dataset: Dataset, explore: bool) -> list[Any]:
    parts = parts_of(policy).idle()
    schema, acting = parts.schema, NumpyActor(parts)
    views = schema.acting_reads & set(schema.views)
    if views or policy.get_initial_state():
        raise HookRLError(
            "Fitted Q evaluation needs a policy that acts on one observation alone: not on a "
            "recurrent state, stacked frames or earlier steps."
        )
    names = list(schema.inputs)
    columns = read_steps(parts, dataset, {"terminateds", *names, *(NEXT + n for n in names)})
    now, new = ({name: columns[prefix + name] for name in names} for prefix in ("", NEXT))
    # Nothing is chosen after a termination, where an action mask may be empty.
    ended = columns["terminateds"]
    new = tree.map_structure(lambda a, b: np.where(ended, a.T, b.T).T, now, new)
    firsts = range(0, len(ended), _CHUNK_ROWS)
    return [
        np.concatenate([_choose(policy, acting, x, explore, i) for i in firsts]) for x in (now, new)
    ]


def _choose(
    policy: Policy, acting: NumpyActor, inputs: dict[str, Any], explore: bool, tick: int
) -> Any:
    """For one chunk of rows. The number of its first row also seeds it."""
    parts = parts_of(policy)
    inputs = tree.map_structure(lambda x: x[tick : tick + _CHUNK_ROWS], inputs)
    columns = acting.read(inputs, batched=True)
    draws = _DRAWS if explore and isinstance(policy.action_space, spaces.Discrete) else 1
    with preserved(parts.state.variables()):
        drawn = [acting.act(columns, explore, tick + i)[0] for i in range(draws)]
    actions = [parts.codecs.actions.from_env(each) for each in drawn]
    if not isinstance(policy.action_space, spaces.Discrete):
        return np.concatenate([x.reshape(len(x), -1) for x in tree.flatten(actions[0])], 1)
    return np.mean([np.eye(policy.num_outputs, dtype=np.float32)[each] for each in actions], 0)
