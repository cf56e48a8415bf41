"""What `sac`, `td3` and `ddpg` share: critics with target networks, and their loss."""

from typing import Any, ClassVar

import keras
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import (
    Algorithm,
    HookRLError,
    ModelConfig,
    Outputs,
    Policy,
    Replay,
    ReplayConfig,
    SampleBatch,
    Schedule,
    TargetConfig,
    hookimpl,
    hookspec,
    option,
)
from hookrl.ops import select
from hookrl.plugins.mixed_actions import boxes_in, leaves_of
from hookrl.plugins.simple_q import TDHooks, renamed


class CriticConfig(ReplayConfig, TargetConfig):
    """The keys of an actor that learns from critics."""

    lr = 1e-3
    lr_decay = 0.3
    tau = 0.01
    n_step = 3
    dataset_n_step = 1
    target_network_update_freq = 0
    train_batch_size = 128
    model = ModelConfig(fcnet_hiddens=(256, 256), fcnet_use_layernorm=True)
    replay_buffer_config = ReplayConfig().replay_buffer_config.replace(capacity=None)
    twin_q: bool = option(True, "Learn two critics, and trust the lower.")
    actor_lr: Schedule | None = option(None, "The actor's own learning rate. None: lr.")
    critic_lr: Schedule | None = option(None, "The critics' own learning rate. None: lr.")


class CriticHooks(TDHooks):
    """The hooks that an algorithm with critics adds."""

    plain_hooks = ("make_critic",)

    @hookspec
    def make_critic(self) -> Any:
        """Return a new model, each of whose outputs is one critic. The target is a second one.

        Make it with `policy.build_model(heads, with_actions=..., role="critic")`. It takes the
        actions, and a critic is then `[rows, 1]`. For `sac` and `iql` with `Discrete` actions, it
        takes none, and a critic is `[rows, actions]`.
        A Keras model of your own gets a dict of `"obs"` and `"actions"` if its attribute
        `view_requirements` is `{"actions": hookrl.ViewRequirement("actions")}`.
        Default: `"q1"`, and with `twin_q` also `"q2"`.
        """

    @hookspec
    def critic_loss(self, train_batch: SampleBatch, outputs: Outputs) -> Any:
        """Return the critics' scalar loss, and set `q_values` and `td_error` in `outputs`.

        Default: half the squared distance of each critic to `td_target`.
        """

    @hookspec
    def critic_values(self, train_batch: SampleBatch, critic: Any) -> Any:
        """Return `[rows, critics]` values of the batch's actions, or if the critic takes none,
        the `[rows, critics, actions]` values of all. `critic` is `policy.tracked["critic"]` or its
        target."""


def is_recurrent(model: Any) -> bool:
    return hasattr(model, "get_initial_state") and len(model.get_initial_state()) > 0


def _lacks_memory(policy: Policy, critic: Any) -> bool:
    """Of a critic from the catalog. One that sees the whole state needs none."""
    if not is_recurrent(policy.model) or is_recurrent(critic) or policy.config.model.use_lstm:
        return False
    return hasattr(critic, "heads") and "global_state" not in getattr(critic, "column_specs", ())


class ActorCritic(Algorithm):
    """The primary objective is `"critic"`. A subclass adds the actor's, and `td_target`."""

    source = Replay
    composite_actions = True
    hookspecs: ClassVar[type] = CriticHooks
    loss_powers: ClassVar = {"critic": 2, "actor": 1}
    has_checked_critic = False
    search_space: ClassVar = {
        "lr": "log:1e-4..3e-3",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "tau": "log:0.002..0.05",
        "train_batch_size": [64, 128, 256],
    }

    @classmethod
    def defaults_for(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
        """An old choice is not near today's, as an old amount is, so a longer return misleads."""
        has_choices = len(boxes_in(action_space)) < len(leaves_of(action_space))
        is_single = isinstance(action_space, spaces.Discrete)
        return {"n_step": 1} if has_choices and not is_single else {}

    @hookimpl
    def validate_spaces(self, action_space: Any, config: CriticConfig) -> None:
        name = type(self).__name__.lower()
        for box in boxes_in(action_space):
            widest = max(abs(float(box.low.min())), abs(float(box.high.max())))
            if widest >= 1e18 or not config.normalize_actions:
                raise HookRLError(
                    f"{name} squashes its actions, so it needs normalize_actions and a Box with "
                    f"finite bounds; the action space is {action_space}. ppo needs neither."
                )

    def values_all_actions(self, policy: Policy) -> bool:
        """Whether a critic has an output for each action, in place of taking one."""
        return isinstance(policy.action_space, spaces.Discrete)

    def add_critics(self, policy: Policy) -> None:
        critic, target = policy.hook.make_critic(), policy.hook.make_critic()
        if not isinstance(critic, keras.Model) or target is critic:
            raise HookRLError(f"make_critic must return a new Keras model each time: {critic!r}.")
        # The state that is stored with each step is the actor's.
        critic.starts_afresh = target.starts_afresh = True
        self.critic = policy.track("critic", critic)
        self.target_critic = policy.track("target_critic", target, target_of=critic)
        policy.add_objective("critic", critic, lr=policy.config.critic_lr)

    @hookimpl(specname="stats_fn")
    def check_critic(self, policy: Policy, train_batch: SampleBatch) -> None:
        """Only its first call does anything, and that is in the trial run."""
        if self.has_checked_critic or (critic := policy.tracked.get("critic")) is None:
            return
        if _lacks_memory(policy, critic):
            policy.refuse(
                "The actor is recurrent, and its critics have no memory, so they cannot tell apart "
                "the states that it acts on. Set model.use_lstm=true, which gives each critic an "
                "LSTM, or make them in a make_critic hook from Keras layers of your own."
            )
        if boxes_in(policy.action_space):
            actions = tree.map_structure(tf.identity, train_batch["actions"])
            amounts = [x for x in tree.flatten(actions) if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(amounts)
                own = train_batch.replace(actions=actions)
                values = policy.hook.critic_values(train_batch=own, critic=critic)
            if all(each is None for each in tape.gradient(values, amounts)):
                policy.refuse(
                    "The critic from make_critic does not depend on the actions, so the actor "
                    "would learn nothing from it. Make it with policy.build_model(heads, "
                    'with_actions=True, role="critic"). Or give your Keras model the attribute '
                    'view_requirements = {"actions": hookrl.ViewRequirement("actions")}, and it '
                    'gets a dict of "obs" and "actions".'
                )
        self.has_checked_critic = True

    @hookimpl
    def make_critic(self, policy: Policy) -> Any:
        discrete = self.values_all_actions(policy)
        names = ["q1", "q2"] if policy.config.twin_q else ["q1"]
        heads = dict.fromkeys(names, policy.num_outputs if discrete else 1)
        return policy.build_model(heads, with_actions=not discrete, role="critic")

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        outputs = policy.forward(train_batch, critic)
        values = [outputs[name] for name in outputs if name != "state_out"]
        if self.values_all_actions(policy):
            return tf.stack(values, 1)
        if values[0].shape[1:] != [1]:
            raise HookRLError(
                f"A critic from make_critic gives {values[0].shape[-1]} numbers for each row. Add "
                "a critic_values hook that makes one value of them."
            )
        return tf.stack([tf.squeeze(each, 1) for each in values], 1)

    @hookimpl
    def critic_loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        q = policy.hook.critic_values(train_batch=train_batch, critic=policy.tracked["critic"])
        q_tm1 = select(q, train_batch["actions"][:, None]) if q.shape.rank == 3 else q
        errors = q_tm1 - tf.stop_gradient(policy.hook.td_target(train_batch=train_batch))[:, None]
        outputs.update(q_values=q, td_error=tf.reduce_mean(errors, 1))
        return train_batch.mean(train_batch["weights"] * 0.5 * tf.reduce_sum(tf.square(errors), 1))

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch, outputs: Outputs) -> dict[str, Any]:
        columns = renamed(outputs, mean_q="q_values", mean_td_error="td_error")
        columns |= renamed(outputs, entropy="entropy", alpha="alpha")
        return {name: train_batch.mean(column) for name, column in columns.items()}

    @hookimpl
    def extra_learn_fetches_fn(self, outputs: Outputs) -> dict[str, Any]:
        return renamed(outputs, td_error="td_error")
