"""Finds an environment's entry in a file of RL Baselines3 Zoo, and translates it."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import gymnasium as gym

from hookrl._cli.foreign import sb3
from hookrl._cli.foreign.translation import Translated, Translation, section
from hookrl.core.base.errors import ConfigError, did_you_mean, shell_word
from hookrl.core.base.text import TRUTH, read_python
from hookrl.core.base.user_code import Call
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import STABLE_BASELINES3
from hookrl.core.config.options import Config, dotted
from hookrl.core.config.presets import DEFAULT_STEPS
from hookrl.core.config.values import coerce
from hookrl.core.envs.ids import ATARI, TENSOR_PREFIX, EnvId

# The Zoo asks for both in every entry.
_MARKS = ("n_timesteps", "policy")
_EXPRESSIONS = ("policy_kwargs", "normalize", "replay_buffer_kwargs", "env_kwargs")
# The Zoo's own wrappers need PyTorch. These are gymnasium's that do the same, with their keywords.
_IN_GYMNASIUM = {
    "rl_zoo3.wrappers.FrameSkip": ("RepeatAction", {"skip": "num_repeats"}),
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": ("ResizeObservation", {"shape": "shape"}),
}
# What hookrl's preprocessing of Atari games does, in the keywords of their AtariWrapper.
_OUR_ATARI = {"noop_max": 30, "frame_skip": 4, "screen_size": 84}


def entries(keys: Sequence[str]) -> list[str]:
    """Their names. A file that is only one entry's keys has the name `""`."""
    parts = [key.rpartition(".") for key in keys]
    return list(dict.fromkeys(n for n, _, last in parts if last in _MARKS and "config" not in n))


def translate(
    file: ConfigFile,
    names: list[str],
    algorithm: str,
    config: Config,
    env_id: str,
    steps: int | None,
    flags: Mapping[str, Any],
) -> Translated:
    name = _entry_for(env_id, names, file)
    entry = section(file, f"{name}." if name else "")
    try:
        entry = _with_expressions_read(entry)
        is_recurrent = "Lstm" in str(entry.values.get("policy"))
        defaults = _defaults(
            f"{algorithm}_lstm" if is_recurrent and algorithm == "ppo" else algorithm
        )
        keys = Translation(entry, config, defaults, flags)
        in_file = keys.take("n_timesteps", int)
        steps = steps or in_file or DEFAULT_STEPS
        keywords = keys.take_keywords("env_kwargs.")
        wrappers = _wrappers(keys, keywords)
        hooks = sb3.take_hooks(keys)
        arguments = [keywords, *(Call.parse(call).keywords for _, call in wrappers)]
        limits = [each.get("max_episode_steps") for each in arguments]
        sb3.translate(keys, steps, min((x for x in limits if isinstance(x, int)), default=None))
    except ConfigError as error:
        raise entry.locate(error) from None
    origin = f"translated from the RL Zoo's keys{f', entry {name}' if name else ''}"
    ours = keys.finish(STABLE_BASELINES3)
    return Translated(ours, origin, steps, EnvId("", keywords), hooks, wrappers)


def check_wrappers(translated: Translated, given: Sequence[str]) -> None:
    """A wrapper is code, so the command must name it. One of the same name may stand in for it."""

    def name_of(call: str) -> str:
        return Call.parse(call).target.rpartition(":")[2]

    names = set(map(name_of, given))
    if not all({name, name_of(call)} & names for name, call in translated.wrappers):
        flags = " ".join(f"--wrapper {shell_word(call)}" for _, call in translated.wrappers)
        raise ConfigError(
            f"{translated.file.path} has an env_wrapper, and no code is taken from a file. "
            f"Pass {flags}"
        )


def _entry_for(env_id: str, names: list[str], file: ConfigFile) -> str:
    """Its own, that of another version of it, or the Zoo's for its kind."""
    wanted = env_id.removeprefix(TENSOR_PREFIX).rpartition(":")[2]
    versions = [name for name in names if _unversioned(name) == _unversioned(wanted)]
    kind = ["atari"] if ATARI.fullmatch(wanted) else []
    for name in [wanted, *sorted(versions, reverse=True), *kind, "default"]:
        if name in names:
            return name
    if len(names) == 1:
        return names[0]
    raise ConfigError(f"{file.path} has no entry for {wanted!r}.{did_you_mean(wanted, names)}")


def _unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _defaults(algorithm: str) -> dict[str, Any]:
    text = resources.files(__package__).joinpath("sb3_defaults.toml").read_text("utf-8")
    tables = tomllib.loads(text)
    own = tables.get(algorithm, {})
    return {**tables["all"], **tables.get(own.get("like"), own)}


def _with_expressions_read(entry: ConfigFile) -> ConfigFile:
    values, lines = dict(entry.values), dict(entry.lines)
    for key in _EXPRESSIONS:
        text = values.get(key)
        if isinstance(text, str) and text.lower() not in TRUTH:
            del values[key]
            try:
                parts = read_python(text)
            except ValueError as error:
                raise ConfigError(f"{key} cannot be read: {error}.", key) from None
            if not isinstance(parts, Mapping):
                raise ConfigError(f"{key} must be a plain dict, and is {text[:80]!r}.", key)
            values |= dotted(parts, f"{key}.")
            lines |= dict.fromkeys(dotted(parts, f"{key}."), lines[key])
    return ConfigFile(entry.path, values, lines)


def _wrappers(keys: Translation, keywords: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """Those that the command must pass. `keywords` are the environment's, which it may add to."""
    given = keys.take("env_wrapper", Any) or []
    wrappers = []
    for wrapper in given if isinstance(given, list) else [given]:
        named = wrapper if isinstance(wrapper, dict) else {str(wrapper): {}}
        if len(named) != 1:
            raise ConfigError(
                f"env_wrapper has {wrapper}. Indent a wrapper's arguments under its name.",
                "env_wrapper",
            )
        ((path, arguments),) = named.items()
        arguments = dict(coerce(arguments or {}, Mapping[str, Any], "env_wrapper"))
        name = path.rpartition(".")[2]
        if name == "AtariWrapper":
            _atari(keys, arguments, keywords)
        else:
            wrappers.append((name, _call(path, arguments)))
    return tuple(wrappers)


def _call(path: str, arguments: dict[str, Any]) -> str:
    module, _, name = path.rpartition(".")
    like, renamed = _IN_GYMNASIUM.get(path, ("", {}))
    if hasattr(gym.wrappers, like) and arguments.keys() == renamed.keys():
        module, name = "gymnasium.wrappers", like
        arguments = {renamed[key]: value for key, value in arguments.items()}
    if module.startswith("gymnasium.wrappers") and hasattr(gym.wrappers, name):
        module = "gymnasium.wrappers"  # The modules inside it come and go.
        if isinstance(arguments.get("shape"), list):  # It insists on a tuple, which YAML lacks.
            arguments["shape"] = tuple(arguments["shape"])
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"{module}:{name}" + (listed and f"({listed})")


def _atari(keys: Translation, arguments: dict[str, Any], keywords: dict[str, Any]) -> None:
    keys.set("clip_rewards", bool(arguments.pop("clip_reward", True)), "env_wrapper")
    if arguments.pop("terminal_on_life_loss", True):
        keys.remark("env_wrapper", "hookrl's own preprocessing ends no episode at a lost life.")
    if sticky := arguments.pop("action_repeat_probability", 0):
        keywords["repeat_action_probability"] = sticky
    for name, value in arguments.items():
        if value != _OUR_ATARI.get(name):
            keys.refuse(
                "env_wrapper",
                f"AtariWrapper has {name}={value}, and hookrl's preprocessing has {_OUR_ATARI}. "
                "For another, make the game in a function, and give that as ENV.",
            )
