"""Translates a config of RLlib: its keys alone, or an experiment with `run`, `env` and `stop`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hookrl._cli.foreign.translation import Translated, Translation, section
from hookrl.core.base.errors import ConfigError
from hookrl.core.base.text import typed
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import RLLIB, advice_in, is_among
from hookrl.core.config.options import Config
from hookrl.core.config.values import coerce
from hookrl.core.envs.ids import ATARI, EnvId, imports_unknown_code

_RENAMED = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs",
    "num_envs_per_env_runner": "num_envs",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "lambda": "lambda_",
    "entropy_coeff_schedule": "entropy_coeff",
    "model.vf_share_layers": "vf_share_layers",
    "kl_coeff": "adaptive_kl_coeff",
    "kl_target": "adaptive_kl_target",
    "optimization.actor_learning_rate": "actor_lr",
    "optimization.critic_learning_rate": "critic_lr",
    "optimization.entropy_learning_rate": "alpha_lr",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "replay_buffer_config.learning_starts": "num_steps_sampled_before_learning_starts",
    "prioritized_replay": "replay_buffer_config.prioritized_replay",
    "prioritized_replay_alpha": "replay_buffer_config.prioritized_replay_alpha",
    "prioritized_replay_beta": "replay_buffer_config.prioritized_replay_beta",
    "prioritized_replay_eps": "replay_buffer_config.prioritized_replay_eps",
    "buffer_size": "replay_buffer_config.capacity",
    "burn_in_len": "replay_buffer_config.replay_burn_in",
    "replay_buffer_config.alpha": "replay_buffer_config.prioritized_replay_alpha",
    "replay_buffer_config.beta": "replay_buffer_config.prioritized_replay_beta",
}
_STEP_COUNTS = ("timesteps_total", "num_env_steps_sampled", "num_env_steps_sampled_lifetime")
# Its frameworks, resources, logs and evaluations change nothing in what is trained.
_HARMLESS = """
    framework* torch_* *tf_session_args* enable_* _enable_* eager_* simple_optimizer *_disable_*
    _is_* _prior_* _validate_* _tf_* _dont_* _lr_vf _fake_gpus
    num_cpus_* num_gpus_* num_gpu_* num_learners num_multi_gpu_* num_aggregat* custom_resources_*
    placement_strategy local_gpu_idx extra_python_* create_* *env_runner_state* *in_flight*
    restart_failed_* recreate_failed_* *_restarts* *_failures* *timeout* validate_* disable_env_*
    learner_queue_* minibatch_buffer_size broadcast_interval sample_async sample_collector
    remote_env_batch_wait_ms compress_observations episodes_to_numpy episode_lookback_horizon
    *_worker_filter_stats synchronize_filters add_default_connectors_* worker_side_prioritization
    log_* metrics_* keep_per_episode_* stats_cls_lookup.* sampler_perf_* monitor render_env
    *_per_iteration *_per_reporting min_iter_time_s *evaluation* *offline_eval* *_eval_runner
    *checkpoint* export_* local_dir storage_path verbose policy_map* policy_states_* input_*
    output_* materialize_* prelearner_* ope_* action_mask_key clip_actions shuffle_sequences
    shuffle_batch_per_epoch model.always_check_shapes model.log_std_clip_param model.free_log_std
    model.vf_share_layers model.attention_* model.zero_mean fake_sampler never_skip_update
"""
# At these values, hookrl does the same without being told.
_USUAL = {
    "explore": True,
    "use_critic": True,
    "use_gae": True,
    "vtrace": True,
    "input": "sampler",
    "num_samples": 1,
    "num_epochs": 1,
    "count_steps_by": "env_steps",
    "batch_mode": "truncate_episodes",
    "preprocessor_pref": "deepmind",
    "td_error_loss_fn": "huber",
    "categorical_distribution_temperature": 1,
    "opt_type": "adam",
    "decay": 0.99,
    "model.dim": 84,
    "model.conv_activation": "relu",
    "replay_buffer_config.replay_sequence_length": 1,
    "policies.default_policy": [None] * 4,
}
# So it does while these, or any in the table `RLLIB`, are false, 0 or empty.
_SWITCHES = """
    _* model._* model.no_final_linear soft_horizon no_done_at_end replay_proportion
    replay_buffer_num_slots shuffle_buffer_size postprocess_inputs actions_in_input_normalized
    ignore_final_observation double_q dueling noisy
"""
_ONLY_REMARKED = {
    "stop.*": "training goes on for all of its steps.",
    "evaluation_interval evaluation_config.env*": "see --eval-every and --eval-env.",
}
# Its defaults, for a file that relies on one to complete another setting.
_ATARI_FRAMES, _IMPALA_FRAGMENT, _KL_COEFF, _RMSPROP_EPSILON = 4, 50, 0.2, 0.1
# Its rates are constant, and keys such as `v_max` and `vf_clip_param` are in the reward's units.
_AS_WRITTEN = {"lr_decay": 0, "normalize_rewards": False}
_WIDTHS = tuple[int, ...]


def is_theirs(file: ConfigFile, unknown: Sequence[str], env_id: str) -> bool:
    """From the keys of a file that the algorithm lacks, or a value in a form that only it has."""
    filters, frames = (file.values.get(f"model.{key}") for key in ("conv_filters", "framestack"))
    if filters != _square_filters(filters) or (typed(frames) is True and _is_atari(env_id)):
        return True
    return bool(_experiments(unknown)) or any(advice_in(RLLIB, key) for key in unknown)


def _is_atari(env_id: str) -> bool:
    return bool(ATARI.fullmatch(env_id.rpartition(":")[2]))


def _experiments(keys: Sequence[str]) -> list[str]:
    """The prefix of each."""
    prefixes = [key.removesuffix("run") for key in keys if key.rpartition(".")[2] == "run"]
    return [x for x in prefixes if any(key.startswith((f"{x}config.", f"{x}env")) for key in keys)]


def translate(
    file: ConfigFile, algorithm: str, config: Config, env_id: str, flags: Mapping[str, Any]
) -> Translated:
    file = _flattened(file)
    keys = Translation(file, config, _AS_WRITTEN, flags)
    for key, value in file.values.items():
        # It writes -1 for a key that it has given up.
        is_unset = typed(value) in (None, "auto") or (typed(value) == -1 and not keys.has(key))
        if is_unset and key != "grad_clip" and not key.startswith("env_config."):
            keys.take(key)
    try:
        written_for = keys.take("run", str) or algorithm
        if written_for.lower() != algorithm.replace("_", ""):
            keys.remark("run", f"the file is for {written_for}, and this is {algorithm}.")
        steps, env = _steps(keys), _environment(keys, env_id)
        _new_model_keys(keys)
        for theirs, ours in _RENAMED.items():
            if theirs in keys.theirs and keys.has(ours):
                keys.take(ours)  # RLlib's other name wins where a file has both.
                keys.move(theirs, ours)
        _same_names(keys)
        is_atari = _is_atari(env_id or env.id)
        _preprocessing(keys, is_atari)
        _model(keys, is_atari)
        _resources(keys)
        if keys.has("train_batch_size"):
            _replay(keys, is_auto=file.values.get("rollout_fragment_length") == "auto")
        else:
            _rollouts(keys)
        _leave_out(keys)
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


def _environment(keys: Translation, given: str) -> EnvId:
    env_id = keys.take("env", str) or ""
    if given:
        keys.take("env.grid_search")
    elif imports_unknown_code(env_id):
        keys.refuse("env", f"no code is taken from a file. Give {env_id} as ENV.")
    keywords = keys.take_keywords("env_config.")
    if horizon := keys.take("horizon", int):
        keywords["max_episode_steps"] = horizon
    return EnvId("" if given else env_id, keywords)


def _new_model_keys(keys: Translation) -> None:
    """Those of its new API stack, as the old one names them. It pads the last convolution too."""
    for key in list(keys.theirs):
        outer, _, name = key.partition(".")
        if name and outer in ("model_config", "_model_config", "model_config_dict"):
            keys.theirs[f"model.{name.replace('head_', 'post_')}"] = keys.take(key)
            if name == "conv_filters":
                keys.theirs["model.conv_padding"] = "same"


def _same_names(keys: Translation) -> None:
    """Keys that hookrl has too, with another form or meaning."""
    if "lr_schedule" in keys.theirs:
        keys.take("lr")
    elif isinstance(keys.theirs.get("lr"), list):
        keys.move("lr", "lr_schedule")
    keys.move("vf_clip_param", "vf_loss_limit", lambda x: None if "inf" in str(x).lower() else x)
    if (is_penalised := keys.take("use_kl_loss", bool)) is False:
        keys.ours.pop("adaptive_kl_coeff", None)
    elif (is_penalised or "adaptive_kl_target" in keys.ours) and keys.has("adaptive_kl_coeff"):
        keys.ours.setdefault("adaptive_kl_coeff", _KL_COEFF)
    if not typed(keys.ours.get("adaptive_kl_coeff")):
        keys.ours.pop("adaptive_kl_target", None)
    if keys.has("lambda_") and keys.take("use_gae", bool) is False:
        keys.take("lambda_")
        keys.set("lambda_", 1, "use_gae")
    if keys.has("vtrace_clip_rho_threshold"):  # Its IMPALA halves the squared error first.
        keys.move("vf_loss_coeff", "vf_loss_coeff", lambda x: coerce(x, float, "vf_loss_coeff") / 2)
    if not keys.has("rmsprop_epsilon"):
        keys.move("epsilon", "exploration_config.epsilon_schedule")
        return
    epsilon = keys.take("epsilon") or _RMSPROP_EPSILON
    if keys.theirs.get("opt_type") == "rmsprop":
        keys.move("opt_type", "rmsprop_epsilon", lambda _: epsilon)


def _preprocessing(keys: Translation, is_atari: bool) -> None:
    """It stacks frames only of Atari games, whose rewards it also clips unless told otherwise."""
    frames = keys.take("model.framestack", bool | int)
    if not isinstance(frames, bool | None):
        keys.set("model.framestack", frames, "model.framestack")
    elif is_atari and frames is not False:
        keys.set("model.framestack", _ATARI_FRAMES, "model.framestack")
    if is_atari:
        keys.theirs.setdefault("clip_rewards", True)
        keys.take("model.grayscale")
    if str(keys.theirs.get("observation_filter")).endswith("MeanStdFilter"):
        keys.move("observation_filter", "observation_filter", lambda _: "MeanStdFilter")


def _model(keys: Translation, is_atari: bool) -> None:
    for name in ("fcnet_hiddens", "fcnet_activation", "post_fcnet_hiddens"):
        if (own := keys.take(f"policy_model_config.{name}")) is not None:
            keys.theirs[f"model.{name}"] = own
    has_filters = bool(keys.theirs.get("model.conv_filters"))
    if has_filters:
        keys.move("model.conv_filters", "model.conv_filters", _square_filters)
        keys.theirs.setdefault("model.conv_padding", "same_but_last")
    later = [
        *(keys.take("model.post_fcnet_hiddens", _WIDTHS) or ()),
        *((keys.take("hiddens", _WIDTHS) or ()) if keys.has("target_network_update_freq") else ()),
    ]
    activation = keys.take("model.post_fcnet_activation", str) or "relu"
    if has_filters or (is_atari and later):  # Its convolutions take the place of fcnet_hiddens.
        keys.drop("model.fcnet_hiddens model.fcnet_activation")
        keys.set("model.fcnet_hiddens", later, "model.post_fcnet_hiddens")
        keys.set("model.fcnet_activation", activation, "model.post_fcnet_activation")
    elif later:
        widths = [*keys.value("model.fcnet_hiddens", _WIDTHS), *later]
        keys.take("model.fcnet_hiddens")
        keys.set("model.fcnet_hiddens", widths, "model.fcnet_hiddens")
    for name, kind in (("fcnet_hiddens", _WIDTHS), ("fcnet_activation", str)):
        key = f"q_model_config.{name}"
        if keys.take(key, kind) not in (None, actors := keys.value(f"model.{name}", kind)):
            keys.refuse(key, f"the critics have the actor's, {actors}, but for a make_critic hook.")
    if not keys.value("model.use_lstm", bool):
        keys.drop("model.max_seq_len model.lstm_*")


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


def _batch_size(keys: Translation) -> int | None:
    """The steps that all of its learners take at once."""
    whole, dumped = keys.take("train_batch_size", int), "_train_batch_size_per_learner"
    each = keys.take("train_batch_size_per_learner", int) or keys.take(dumped, int)
    return each * (keys.take("num_learners", int) or 1) if each else whole


def _rollouts(keys: Translation) -> None:
    if keys.theirs.get("batch_mode") == "complete_episodes":
        keys.remark("batch_mode", "a rollout may end inside an episode, and is then bootstrapped.")
    if not (size := _batch_size(keys)):
        return
    length, copies = keys.take("rollout_fragment_length", int), _copies(keys)
    if not keys.has("vtrace_clip_rho_threshold"):
        # It gathers fragments until it has a batch, so the batch decides a rollout's length.
        keys.set("rollout_fragment_length", math.ceil(size / copies), "train_batch_size")
        return
    # Its IMPALA fills a batch from whichever runners are ready, so a fragment keeps its length.
    length = length or _IMPALA_FRAGMENT
    keys.set("rollout_fragment_length", length, "rollout_fragment_length")
    if keys.value("num_env_runners", int) or size != length * copies:
        keys.remark("train_batch_size", "an update takes all the fragments that are ready.")


def _replay(keys: Translation, is_auto: bool) -> None:
    """`is_auto` says that the file's `rollout_fragment_length` is `auto`."""
    if size := _batch_size(keys):
        keys.set("train_batch_size", size, "train_batch_size")
    keys.move(
        "replay_buffer_config.type",
        "replay_buffer_config.prioritized_replay",
        lambda name: "Prioritized" in str(name),
    )
    if keys.theirs.get("batch_mode") == "complete_episodes":
        keys.refuse("batch_mode", "updates don't wait for an episode's end.")
    if is_auto:
        keys.set("rollout_fragment_length", keys.value("n_step", int), "rollout_fragment_length")
    if intensity := keys.take("training_intensity", float):
        # It is the steps that are learnt from, for each one that is collected. RLlib counts its
        # local runner too, and collects several times for one update if that is what it takes.
        length = keys.value("rollout_fragment_length", int)
        copies = (keys.value("num_env_runners", int) + 1) * keys.value("num_envs", int)
        updates = intensity * length * copies / max(1, keys.value("train_batch_size", int))
        keys.set("updates_per_iteration", max(1, round(updates)), "training_intensity")
        if 0 < updates < 1:
            keys.take("rollout_fragment_length")
            keys.set("rollout_fragment_length", length * round(1 / updates), "training_intensity")


def _leave_out(keys: Translation) -> None:
    """The keys that hookrl lacks, and without which it trains the same."""
    for key, value in list(keys.theirs.items()):
        if keys.has(key):
            continue
        is_off = not typed(value) and (advice_in(RLLIB, key) or is_among(_SWITCHES, key))
        is_default_class = key.startswith("callbacks") and "ray.rllib." in str(value)
        is_usual = typed(value) == _USUAL[key] if key in _USUAL else is_off
        if sentence := advice_in(_ONLY_REMARKED, key):
            keys.remark(key, sentence)
        elif is_among(_HARMLESS, key) or is_default_class or is_usual:
            keys.take(key)
