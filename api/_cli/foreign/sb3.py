"""What each setting of Stable-Baselines3 means in hookrl's keys."""

import math
import re
from typing import Any

from hookrl._cli.foreign.translation import Translation
from hookrl.core.config.values import coerce, whole_number

_RENAMED = {
    "n_envs": "num_envs",
    "n_epochs": "num_epochs",
    "gae_lambda": "lambda_",
    "vf_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "normalize_advantage": "normalize_advantages",
    "frame_stack": "model.framestack",
    "buffer_size": "replay_buffer_config.capacity",
    "target_policy_noise": "target_noise",
    "top_quantiles_to_drop_per_net": "dropped_quantiles",
    "policy_kwargs.n_quantiles": "num_quantiles",
    "policy_kwargs.n_critics": "num_critics",
    "policy_kwargs.lstm_hidden_size": "model.lstm_cell_size",
    "policy_kwargs.renorm_warmup_steps": "renorm_warmup",
}
# These change nothing in what is trained, or only say more about a setting that is dealt with.
_HARMLESS = (
    "verbose tensorboard_log stats_window_size monitor_kwargs* optimize_memory_usage "
    "sde_sample_freq use_sde_at_warmup policy_kwargs.use_expln policy_kwargs.full_std "
    "policy_kwargs.clip_mean policy_kwargs.log_std_init policy_kwargs.ortho_init"
)
# At these values, hookrl does the same without being told.
_USUAL = {
    "normalize.training": True,
    "normalize.clip_obs": 10,
    "normalize.clip_reward": 10,
    "normalize.epsilon": 1e-8,
    "replay_buffer_kwargs.handle_timeout_termination": True,
    "policy_kwargs.normalize_images": True,
    "policy_kwargs.squash_output": False,
    "policy_kwargs.n_lstm_layers": 1,
    "policy_kwargs.shared_lstm": False,
    "policy_kwargs.batch_norm": True,
    "policy_kwargs.batch_norm_eps": 1e-3,
    "policy_kwargs.optimizer_kwargs.weight_decay": 0,
    "policy_kwargs.optimizer_kwargs.alpha": 0.99,
}
_POLICY = re.compile(r"((stable_baselines3|sb3_contrib)[\w.]*\.)?(Mlp|Cnn|MultiInput)(Lstm)?Policy")
# Its PPO goes on until the KL divergence is this many times its `target_kl`.
_KL_MARGIN = 1.5
# Its Ornstein–Uhlenbeck noise moves in steps of this length.
_OU_DT, _OU_THETA = 0.01, 0.15
_CNN_FEATURES = 512
_RMSPROP_EPSILON = 1e-5
_WIDTHS = tuple[int, ...]
_EXPLORATION = "exploration_config"


def translate(keys: Translation, steps: int, time_limit: int | None) -> None:
    """`steps` is the run's length, and `time_limit` that of an episode, if the file gives one."""
    for theirs, ours in _RENAMED.items():
        keys.move(theirs, ours)
    rate = str(keys.theirs.get("learning_rate"))
    _scheduled(keys, "learning_rate", "lr_schedule" if rate.startswith("lin_") else "lr", steps)
    keys.move("device", "device", lambda name: "gpu" if str(name).startswith("cuda") else name)
    if keys.take("use_sde", bool):
        keys.remark("use_sde", "there is no gSDE, so each step's noise is drawn anew.")
    else:  # With gSDE it is the spread of a feature's noise, and not of an action.
        keys.move("policy_kwargs.log_std_init", "log_std_init")
    _optimizer(keys)
    _normalizing(keys)
    if keys.has("train_batch_size"):
        _replay(keys, time_limit)
        _exploration(keys, steps)
        _temperature(keys)
    else:
        _rollouts(keys, steps)
    _model(keys)
    keys.drop(_HARMLESS, _USUAL)


def take_hooks(keys: Translation) -> tuple[str, ...]:
    """The extensions that an entry asks for."""
    if not str(keys.theirs.get("replay_buffer_class")).endswith("HerReplayBuffer"):
        return ()
    keys.drop("replay_buffer_class replay_buffer_kwargs.copy_info_dict")
    key = "replay_buffer_kwargs.goal_selection_strategy"
    keys.move(key, "extensions.her.strategy", lambda name: str(name).rpartition(".")[2])
    key = "replay_buffer_kwargs.n_sampled_goal"
    keys.move(
        key, "extensions.her.relabel_fraction", lambda n: 1 - 1 / (1 + whole_number(n, key, 0))
    )
    return ("her",)


def _rollouts(keys: Translation, steps: int) -> None:
    keys.move("n_steps", "rollout_fragment_length")
    keys.move("batch_size", "minibatch_size")
    keys.move("target_kl", "target_kl", lambda x: _KL_MARGIN * coerce(x, float, "target_kl"))
    _scheduled(keys, "clip_range", "clip_param", steps)
    _scheduled(keys, "clip_range_vf", "vf_clip_param", steps)
    _scheduled(keys, "ent_coef", "entropy_coeff", steps)


def _optimizer(keys: Translation) -> None:
    key = "policy_kwargs.optimizer_class"
    usual = "RMSprop" if keys.take("use_rms_prop", bool) else "Adam"
    name = str(keys.take(key) or usual).rpartition(".")[2]
    epsilon = keys.take("rms_prop_eps", float) or _RMSPROP_EPSILON
    if name == "Adam":
        keys.move("policy_kwargs.optimizer_kwargs.eps", "adam_epsilon")
    elif name in ("RMSprop", "RMSpropTFLike") and keys.has("rmsprop_epsilon"):
        epsilon = keys.take("policy_kwargs.optimizer_kwargs.eps", float) or epsilon
        # PyTorch adds its ε after it has taken the root.
        keys.set("rmsprop_epsilon", epsilon**2 if name == "RMSprop" else epsilon, key)
    else:
        keys.refuse(key, f"for {name}, write an optimizer hook.")


def _scheduled(keys: Translation, theirs: str, ours: str, steps: int) -> None:
    """`lin_0.1` falls from 0.1 to 0 over the run."""

    def convert(value: Any) -> Any:
        number = coerce(str(value).removeprefix("lin_"), float, theirs)
        return [[0, number], [steps, 0]] if str(value).startswith("lin_") else number

    keys.move(theirs, ours, convert)


def _normalizing(keys: Translation) -> None:
    has_parts = any(key.startswith("normalize.") for key in keys.theirs)
    if not (keys.take("normalize", bool) or has_parts):
        return
    if keys.take("normalize.norm_obs", bool) is not False:
        keys.set("observation_filter", "MeanStdFilter", "normalize")
    keys.drop("", {"normalize.gamma": keys.value("gamma", float)})
    if keys.take("normalize.norm_reward", bool) is not False:
        keys.set("normalize_rewards", True, "normalize")


def _model(keys: Translation) -> None:
    policy = keys.take("policy", str) or "MlpPolicy"
    if not _POLICY.fullmatch(policy):
        keys.refuse("policy", f"{policy} is no built-in policy. Port it to a make_model hook.")
    is_cnn, is_recurrent = "Cnn" in policy, "Lstm" in policy
    actor, critic = _widths(keys)
    if is_cnn:  # Its CNN ends in a dense layer, after which only actors with critics have more.
        usual = [256, 256] if keys.has("twin_q") else []
        features = keys.take("policy_kwargs.features_extractor_kwargs.features_dim", int)
        actor = [features or _CNN_FEATURES, *(usual if actor is None else actor)]
        keys.set("model.fcnet_activation", "relu", "policy")
    elif actor is None and keys.has("target_noise"):
        actor = [400, 300]
    if actor is not None:
        keys.set("model.fcnet_hiddens", actor, "policy_kwargs.net_arch")
    if critic is not None and keys.has("critic_hiddens"):
        keys.set("critic_hiddens", critic, "policy_kwargs.net_arch")
    _sharing(keys, is_cnn)
    if is_recurrent:
        _memory(keys)
    keys.move("policy_kwargs.activation_fn", "model.fcnet_activation", _activation)
    key = "policy_kwargs.batch_norm_momentum"
    keys.move(key, "renorm_momentum", lambda share: 1 - coerce(share, float, key))
    if keys.take("policy_kwargs.ortho_init", bool) is False:
        keys.set("model.fcnet_kernel_initializer", "fan_in_uniform", "policy_kwargs.ortho_init")
    if keys.has("twin_q") and str(keys.theirs.get("policy_kwargs.n_critics")) in ("1", "2"):
        keys.move("policy_kwargs.n_critics", "twin_q", lambda count: int(count) == 2)


def _sharing(keys: Translation, is_cnn: bool) -> None:
    """Only its CNN has weights to share."""
    key = "policy_kwargs.share_features_extractor"
    shares = keys.take(key, bool)
    if is_cnn and keys.has("vf_share_layers"):
        keys.set("vf_share_layers", shares is not False, key)
    elif is_cnn and shares:
        keys.set("model.share_encoder", True, key)


def _memory(keys: Translation) -> None:
    keys.set("model.use_lstm", True, "policy")
    if keys.has("minibatch_size"):  # A minibatch of theirs is one stretch of a rollout.
        length = keys.value("rollout_fragment_length", int)
        size = keys.value("minibatch_size", int | None) or length
        keys.set("model.max_seq_len", min(length, size), "batch_size")
    if keys.take("policy_kwargs.enable_critic_lstm", bool) is False:
        keys.remark("policy_kwargs.enable_critic_lstm", "the value function has memory too.")


def _activation(name: Any) -> str:
    """From a class of PyTorch, such as `nn.LeakyReLU`."""
    return str(name).rpartition(".")[2].lower().replace("leaky", "leaky_")


def _widths(keys: Translation) -> tuple[Any, Any]:
    """The actor's and the critic's, or `None`.

    `net_arch` is a list, a dict by network, or in older files a list that ends in a dict.
    """
    key, other = "policy_kwargs.net_arch", "qf" if keys.has("twin_q") else "vf"
    shared = keys.take(key)
    parts = {name: keys.take(f"{key}.{name}") for name in ("pi", other)}
    if isinstance(shared, list) and shared and isinstance(shared[-1], dict):
        *shared, parts = shared
        if shared:
            keys.remark(key, "the actor and the value function each get the shared layers.")
    elif shared is None and not any(own is not None for own in parts.values()):
        return None, None
    actor, critic = (
        [*coerce(shared or [], _WIDTHS, key), *coerce(parts.get(name) or [], _WIDTHS, key)]
        for name in ("pi", other)
    )
    if actor != critic and not keys.has("critic_hiddens"):
        keys.refuse(
            key,
            f"pi is {actor} and {other} is {critic}. Give both the same layers, or build them in a "
            f"{'make_critic' if other == 'qf' else 'make_model'} hook.",
        )
    return actor, critic


def _replay(keys: Translation, time_limit: int | None) -> None:
    keys.move("batch_size", "train_batch_size")
    keys.move("n_steps", "n_step")
    if (starts := keys.take("learning_starts", int)) is not None:
        keys.set("num_steps_sampled_before_learning_starts", starts, "learning_starts")
        keys.set(f"{_EXPLORATION}.random_timesteps", starts, "learning_starts")
    _iteration(keys, time_limit)
    if not keys.has("twin_q"):
        keys.move("target_update_interval", "target_network_update_freq")
        return
    # Here it counts the updates of one iteration, and the first of them always moves the targets.
    interval = keys.take("target_update_interval", int) or 1
    if interval > 1 and keys.value("updates_per_iteration", int) > 1:
        keys.refuse("target_update_interval", "targets move after every update. Lower tau.")


def _iteration(keys: Translation, time_limit: int | None) -> None:
    """`train_freq` counts each copy's steps, and `gradient_steps` -1 is one for each step."""
    period, unit = keys.take("train_freq"), "step"
    if isinstance(period, list):
        period, unit = coerce(period, tuple[int, str], "train_freq")
    updates = keys.take("gradient_steps", int)
    if unit != "step" and updates == -1:
        keys.remark("train_freq", "each step has its update at once, not at the episode's end.")
        period = 1
    elif unit != "step" and time_limit:
        keys.remark("train_freq", f"an episode counts as its time limit, {time_limit} steps.")
        period *= time_limit
    elif unit != "step":
        keys.refuse("train_freq", "updates don't wait for an episode's end. Give it in steps.")
    if period is not None:
        keys.set("rollout_fragment_length", coerce(period, int, "train_freq"), "train_freq")
    if updates == -1:
        updates = keys.value("rollout_fragment_length", int) * keys.value("num_envs", int)
    if updates is not None:
        keys.set("updates_per_iteration", updates, "gradient_steps")


def _exploration(keys: Translation, steps: int) -> None:
    keys.move("exploration_initial_eps", f"{_EXPLORATION}.initial_epsilon")
    keys.move("exploration_final_eps", f"{_EXPLORATION}.final_epsilon")
    if (share := keys.take("exploration_fraction", float)) is not None:
        length = max(1, round(share * steps))
        keys.set(f"{_EXPLORATION}.epsilon_timesteps", length, "exploration_fraction")
    if keys.has("initial_alpha") or "noise_type" not in keys.theirs:
        return  # A soft actor draws its own noise, so theirs is left to be refused.
    kind, stddev = keys.take("noise_type", str), keys.take("noise_std", float) or 0.0
    kind = kind or "normal"
    if "ornstein" in kind:
        keys.set(f"{_EXPLORATION}.type", "OrnsteinUhlenbeckNoise", "noise_type")
        keys.set(f"{_EXPLORATION}.ou_theta", _OU_THETA * _OU_DT, "noise_type")
        stddev *= math.sqrt(_OU_DT)
    else:
        keys.set(
            f"{_EXPLORATION}.type", "GaussianNoise" if "normal" in kind else kind, "noise_type"
        )
    keys.set(f"{_EXPLORATION}.stddev", stddev, "noise_std")


def _temperature(keys: Translation) -> None:
    """`ent_coef` is `auto`, `auto_0.1` to start at that, or a number that stays."""
    if not keys.has("initial_alpha"):
        return
    keys.move("target_entropy", "target_entropy", lambda x: None if x == "auto" else x)
    given = keys.take("ent_coef")
    if given not in (None, "auto"):
        keys.set("initial_alpha", str(given).removeprefix("auto_"), "ent_coef")
        if not str(given).startswith("auto"):
            keys.set("alpha_lr", 0, "ent_coef")
