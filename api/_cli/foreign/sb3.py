"""What each setting of Stable-Baselines3 means in hookrl's keys."""

import math
from typing import Any

from hookrl._cli.foreign.translation import Translation
from hookrl.core.config.coerce import coerce

_RENAMED = {
    "n_envs": "num_envs",
    "n_epochs": "num_epochs",
    "gae_lambda": "lambda_",
    "vf_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "normalize_advantage": "normalize_advantages",
    "clip_range_vf": "vf_clip_param",
    "frame_stack": "model.framestack",
    "buffer_size": "replay_buffer_config.capacity",
    "target_policy_noise": "target_noise",
    "top_quantiles_to_drop_per_net": "dropped_quantiles",
    "policy_kwargs.n_quantiles": "num_quantiles",
    "policy_kwargs.n_critics": "num_critics",
    "policy_kwargs.lstm_hidden_size": "model.lstm_cell_size",
}
# Its PPO goes on until the KL divergence is this many times its `target_kl`.
_KL_MARGIN = 1.5
# Its Ornstein–Uhlenbeck noise moves in steps of this length.
_OU_DT, _OU_THETA = 0.01, 0.15
_CNN_FEATURES = 512
_EXPLORATION = "exploration_config"


def translate(keys: Translation, steps: int) -> None:
    """`steps` is the run's length, on which its schedules depend."""
    for theirs, ours in _RENAMED.items():
        keys.move(theirs, ours)
    rate = str(keys.theirs.get("learning_rate"))
    _scheduled(keys, "learning_rate", "lr_schedule" if rate.startswith("lin_") else "lr", steps)
    keys.move("device", "device", lambda name: "gpu" if str(name).startswith("cuda") else name)
    if not keys.take("use_sde", bool):
        keys.take("sde_sample_freq")
    else:
        keys.remark("use_sde", "there is no gSDE, so each step's noise is drawn anew.")
    if keys.take("use_rms_prop", bool):
        keys.remark("use_rms_prop", "the optimizer is Adam. An optimizer hook can give RMSprop.")
    _normalizing(keys)
    _model(keys)
    if keys.has("train_batch_size"):
        _replay(keys)
        _exploration(keys, steps)
        _temperature(keys)
    else:
        keys.move("n_steps", "rollout_fragment_length")
        keys.move("batch_size", "minibatch_size")
        keys.move("target_kl", "target_kl", lambda x: _KL_MARGIN * coerce(x, float, "target_kl"))
        _scheduled(keys, "clip_range", "clip_param", steps)
        _scheduled(keys, "ent_coef", "entropy_coeff", steps)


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
    if keys.take("normalize.norm_reward", bool) is not False:
        keys.set("normalize_rewards", True, "normalize")


def _model(keys: Translation) -> None:
    policy = keys.take("policy", str) or ""
    if "Lstm" in policy:
        keys.set("model.use_lstm", True, "policy")
    is_cnn = policy.startswith("Cnn")
    widths = _widths(keys)
    if is_cnn:  # Its CNN ends in a dense layer, after which only actors with critics have more.
        usual = [256, 256] if keys.has("twin_q") else []
        widths = [_CNN_FEATURES, *(usual if widths is None else widths)]
    if widths is not None:
        keys.set("model.fcnet_hiddens", widths, "policy_kwargs.net_arch")
    if is_cnn:
        keys.set("model.fcnet_activation", "relu", "policy")
        if keys.has("vf_share_layers"):
            keys.set("vf_share_layers", True, "policy")
    keys.move("policy_kwargs.activation_fn", "model.fcnet_activation", _activation)
    if keys.take("policy_kwargs.ortho_init", bool) is False:
        keys.set("model.fcnet_kernel_initializer", "fan_in_uniform", "policy_kwargs.ortho_init")
    if keys.has("twin_q") and str(keys.theirs.get("policy_kwargs.n_critics")) in ("1", "2"):
        keys.move("policy_kwargs.n_critics", "twin_q", lambda count: int(count) == 2)


def _activation(name: Any) -> str:
    """From a class of PyTorch, such as `nn.LeakyReLU`."""
    return str(name).rpartition(".")[2].lower().replace("leaky", "leaky_")


def _widths(keys: Translation) -> list[Any] | None:
    """`net_arch` is a list, a dict by network, or in older files a list that ends in a dict."""
    key = "policy_kwargs.net_arch"
    widths = keys.take(key)
    parts = {name: keys.take(f"{key}.{name}") for name in ("pi", "vf", "qf")}
    parts = {name: own for name, own in parts.items() if own is not None}
    if parts:  # In place of the list that may be the default.
        widths = []
    elif isinstance(widths, list) and widths and isinstance(widths[-1], dict):
        *widths, parts = widths
        if widths:
            keys.remark(key, "the actor and the value function each get the shared layers.")
    if not parts:
        return widths
    actor = parts.get("pi", [])
    if any(own != actor for own in parts.values()):
        keys.remark(key, f"every network gets the actor's layers, {actor}.")
    return [*widths, *coerce(actor, tuple[int, ...], key)]


def _replay(keys: Translation) -> None:
    keys.move("batch_size", "train_batch_size")
    keys.move("n_steps", "n_step")
    keys.take("optimize_memory_usage")  # Large frames are always kept once.
    if (starts := keys.take("learning_starts", int)) is not None:
        keys.set("num_steps_sampled_before_learning_starts", starts, "learning_starts")
        keys.set(f"{_EXPLORATION}.random_timesteps", starts, "learning_starts")
    _iteration(keys)
    if not keys.has("twin_q"):
        keys.move("target_update_interval", "target_network_update_freq")
    elif keys.take("target_update_interval", int) not in (None, 1):  # Here it counts updates.
        keys.remark("target_update_interval", "targets move after every update. Lower tau.")


def _iteration(keys: Translation) -> None:
    """`train_freq` counts each copy's steps, and `gradient_steps` -1 is one for each step."""
    period, unit = keys.take("train_freq"), "step"
    if isinstance(period, list):
        period, unit = coerce(period, tuple[int, str], "train_freq")
    updates = keys.take("gradient_steps", int)
    if unit != "step":
        keys.remark("train_freq", "updates don't wait for an episode's end. Each step has one.")
        period, updates = 1, -1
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
        return  # A soft actor draws its own noise, so theirs is left to be named.
    kind, stddev = keys.take("noise_type", str), keys.take("noise_std", float) or 0.0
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
