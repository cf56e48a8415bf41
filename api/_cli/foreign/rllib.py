"""Translates a config of RLlib: its keys alone, or an experiment with `run`, `env` and `stop`."""

import math
from collections.abc import Sequence
from typing import Any

from hookrl._cli.foreign.translation import Translated, Translation, section
from hookrl.core.base.env_ids.ids import EnvId, imports_unknown_code
from hookrl.core.base.errors import ConfigError
from hookrl.core.config.coerce import coerce
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import RLLIB, advice_in
from hookrl.core.config.options import Config

_RENAMED = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs",
    "num_envs_per_env_runner": "num_envs",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "lambda": "lambda_",
    "entropy_coeff_schedule": "entropy_coeff",
    "epsilon": "exploration_config.epsilon_schedule",
    "model.vf_share_layers": "vf_share_layers",
    "policy_model_config.fcnet_hiddens": "model.fcnet_hiddens",
    "policy_model_config.fcnet_activation": "model.fcnet_activation",
    "optimization.actor_learning_rate": "actor_lr",
    "optimization.critic_learning_rate": "critic_lr",
    "optimization.entropy_learning_rate": "alpha_lr",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "buffer_size": "replay_buffer_config.capacity",
    "burn_in_len": "replay_buffer_config.replay_burn_in",
    "replay_buffer_config.alpha": "replay_buffer_config.prioritized_replay_alpha",
    "replay_buffer_config.beta": "replay_buffer_config.prioritized_replay_beta",
}
_STEP_COUNTS = ("timesteps_total", "num_env_steps_sampled", "num_env_steps_sampled_lifetime")
# In RLlib these ask for the default.
_UNSET = (None, "auto")


def is_theirs(unknown: Sequence[str]) -> bool:
    """From the keys of a file that the algorithm lacks."""
    return bool(_experiments(unknown)) or any(advice_in(RLLIB, key) for key in unknown)


def _experiments(keys: Sequence[str]) -> list[str]:
    """The prefix of each."""
    prefixes = [key.removesuffix("run") for key in keys if key.rpartition(".")[2] == "run"]
    return [x for x in prefixes if any(key.startswith((f"{x}config.", f"{x}env")) for key in keys)]


def translate(file: ConfigFile, algorithm: str, config: Config) -> Translated:
    file = _flattened(file)
    keys = Translation(file, config, {})
    for key, value in file.values.items():
        if value in _UNSET and key != "grad_clip":
            keys.take(key)
    try:
        written_for = keys.take("run", str) or algorithm
        if written_for.lower() != algorithm.replace("_", ""):
            keys.remark("run", f"the file is for {written_for}, and this is {algorithm}.")
        steps, env = _steps(keys), _environment(keys)
        for theirs, ours in _RENAMED.items():
            if theirs in keys.theirs and keys.has(ours):
                keys.take(ours)  # RLlib's other name wins where a file has both.
                keys.move(theirs, ours)
        _same_names(keys)
        _resources(keys)
        (_replay if keys.has("train_batch_size") else _rollouts)(keys)
    except ConfigError as error:
        raise file.locate(error) from None
    return Translated(keys.finish(RLLIB), "translated from RLlib's keys", steps, env)


def _flattened(file: ConfigFile) -> ConfigFile:
    """An experiment's `config` beside its other keys."""
    found = _experiments(list(file.values))
    if len(found) > 1:
        names = ", ".join(each.rstrip(".") for each in found)
        raise ConfigError(f"{file.path} has the experiments {names}. Keep one in the file.")
    if not found:
        return file
    whole = section(file, found[0])
    values = {key.removeprefix("config."): value for key, value in whole.values.items()}
    lines = {key.removeprefix("config."): line for key, line in whole.lines.items()}
    return ConfigFile(file.path, values, lines)


def _steps(keys: Translation) -> int | None:
    counts = [key for key in keys.theirs if key.startswith("stop.") and key.endswith(_STEP_COUNTS)]
    return min((keys.take(key, int) for key in counts), default=None)


def _environment(keys: Translation) -> EnvId:
    env_id = keys.take("env", str) or ""
    if imports_unknown_code(env_id):
        keys.remark("env", f"no code is taken from a file. Give {env_id} as ENV.")
        env_id = ""
    return EnvId(env_id, keys.take_keywords("env_config."))


def _same_names(keys: Translation) -> None:
    """Keys that hookrl has too, with another form or meaning."""
    if "lr_schedule" in keys.theirs:
        keys.take("lr")
    elif isinstance(keys.theirs.get("lr"), list):
        keys.move("lr", "lr_schedule")
    if "vf_clip_param" in keys.theirs:
        keys.remark("vf_clip_param", "not used. RLlib's limits the loss, and hookrl's the value.")
    keys.move("model.conv_filters", "model.conv_filters", _square_filters)
    if not coerce(keys.theirs.get("model.use_lstm", False), bool, "model.use_lstm"):
        for key in ("model.max_seq_len", "model.lstm_cell_size"):
            keys.take(key)


def _square_filters(filters: Any) -> Any:
    """RLlib may give both sides of a kernel. Any other mistake is left for the config to name."""

    def side(size: Any) -> Any:
        is_square = isinstance(size, list) and len(size) == 2 and size[0] == size[1]
        return size[0] if is_square else size

    if not isinstance(filters, list) or not all(isinstance(each, list) for each in filters):
        return filters
    return [[side(size) for size in each] for each in filters]


def _resources(keys: Translation) -> None:
    if keys.take("remote_worker_envs", bool):
        keys.set("gym_env_vectorize_mode", "async", "remote_worker_envs")
    gpus = keys.take("num_gpus", float)
    if gpus == 0:
        keys.set("device", "cpu", "num_gpus")
    elif gpus and gpus > 1:
        keys.set("num_devices", math.ceil(gpus), "num_gpus")
    if "num_envs" not in keys.ours and "num_envs" not in keys.theirs:
        keys.set("num_envs", 1, "num_envs_per_env_runner")


def _copies(keys: Translation) -> int:
    return int(max(1, keys.value("num_env_runners", int)) * max(1, keys.value("num_envs", int)))


def _rollouts(keys: Translation) -> None:
    """RLlib gathers fragments until it has a batch, so the batch decides a rollout's length."""
    for key in ("train_batch_size", "train_batch_size_per_learner"):
        if (size := keys.take(key, int)) is not None:
            keys.take("rollout_fragment_length")
            keys.set("rollout_fragment_length", math.ceil(size / _copies(keys)), key)


def _replay(keys: Translation) -> None:
    if "train_batch_size_per_learner" in keys.theirs:
        keys.take("train_batch_size")
        keys.move("train_batch_size_per_learner", "train_batch_size")
    keys.move(
        "replay_buffer_config.type",
        "replay_buffer_config.prioritized_replay",
        lambda name: "Prioritized" in str(name),
    )
    if (intensity := keys.take("training_intensity", float)) is not None:
        # It is the steps that are learnt from, for each one that is collected.
        collected = keys.value("rollout_fragment_length", int) * _copies(keys)
        updates = round(intensity * collected / max(1, keys.value("train_batch_size", int)))
        keys.set("updates_per_iteration", max(1, updates), "training_intensity")
