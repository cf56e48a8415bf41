"""Finds an environment's entry in a file of RL Baselines3 Zoo, and translates it."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from hookrl._cli.foreign import sb3
from hookrl._cli.foreign.expressions import read_expression
from hookrl._cli.foreign.translation import Translated, Translation, section
from hookrl.core.base.env_ids.ids import ATARI, TENSOR_PREFIX, EnvId
from hookrl.core.base.errors import ConfigError, did_you_mean, shell_word
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import STABLE_BASELINES3
from hookrl.core.config.options import Config, dotted
from hookrl.core.config.presets import DEFAULT_STEPS

# The Zoo asks for both in every entry.
_MARKS = ("n_timesteps", "policy")
_EXPRESSIONS = ("policy_kwargs", "normalize", "replay_buffer_kwargs", "env_kwargs")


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
) -> Translated:
    name = _entry_for(env_id, names, file)
    entry = section(file, f"{name}." if name else "")
    try:
        entry = _with_expressions_read(entry)
        keys = Translation(entry, config, _defaults(algorithm))
        in_file = keys.take("n_timesteps", int)
        steps = steps or in_file or DEFAULT_STEPS
        env = EnvId("", keys.take_keywords("env_kwargs."))
        _wrappers(keys)
        sb3.translate(keys, steps)
    except ConfigError as error:
        raise entry.locate(error) from None
    origin = f"translated from the RL Zoo's keys{f', entry {name}' if name else ''}"
    return Translated(keys.finish(STABLE_BASELINES3), origin, steps, env)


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
    return {"n_envs": 1, **tables.get(own.get("like"), own)}


def _with_expressions_read(entry: ConfigFile) -> ConfigFile:
    values, lines = dict(entry.values), dict(entry.lines)
    for key in _EXPRESSIONS:
        text = values.get(key)
        if isinstance(text, str) and text.lstrip().startswith(("dict", "{")):
            del values[key]
            parts = read_expression(text, key)
            if not isinstance(parts, Mapping):
                raise ConfigError(f"{key} must be a plain dict, and is {text[:80]!r}.", key)
            values |= dotted(parts, f"{key}.")
            lines |= dict.fromkeys(dotted(parts, f"{key}."), lines[key])
    return ConfigFile(entry.path, values, lines)


def _wrappers(keys: Translation) -> None:
    """A wrapper is code, so it is only named, as the flag that would apply it."""
    given = keys.take("env_wrapper") or []
    flags = []
    for wrapper in given if isinstance(given, list) else [given]:
        path, arguments = (
            next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})
        )
        module, _, name = str(path).rpartition(".")
        if name == "AtariWrapper":
            keys.set("clip_rewards", True, "env_wrapper")
            keys.remark("env_wrapper", "hookrl's own preprocessing ends no episode at a lost life.")
            continue
        listed = ", ".join(f"{key}={value}" for key, value in dict(arguments or {}).items())
        flags.append(f"--wrapper {shell_word(f'{module}:{name}' + (listed and f'({listed})'))}")
    if flags:
        keys.remark("env_wrapper", f"no code is taken from a file. Pass {' '.join(flags)}")
