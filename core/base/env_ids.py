"""Makes an environment from its id, with errors that say what to do."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra
from hookrl.core.base.zoo_ids import ZOO_MODULES, make_zoo_env, zoo_ids

# An id with this prefix trains on a tensor twin, and stands for gymnasium's own everywhere else.
TENSOR_PREFIX = "tensor/"
_ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")
_ATARI_FRAME = (84, 84)
_MINATAR = "MinAtar/"


@dataclasses.dataclass(frozen=True)
class EnvId:
    """An id with keywords for `gym.make`: a factory that a run folder can record."""

    id: str
    keywords: dict[str, Any]

    def __call__(self) -> gym.Env[Any, Any]:
        return make_env(self.id, self.keywords)


def record_env(env: Any) -> dict[str, Any] | None:
    """What a run folder keeps of an environment: nothing unless it came from an id."""
    env = EnvId(env, {}) if isinstance(env, str) else env
    return {"id": env.id, "keywords": dict(env.keywords)} if isinstance(env, EnvId) else None


def is_env_record(record: Any) -> bool:
    fields = record if isinstance(record, Mapping) else {}
    return isinstance(fields.get("id"), str) and isinstance(fields.get("keywords"), Mapping)


def imports_unknown_code(env_id: str) -> bool:
    return env_id.rpartition(":")[0] not in ("", *ZOO_MODULES)


def recorded_env(record: Mapping[str, Any] | None, folder: object) -> EnvId:
    """The environment that a folder names, unless making it would import a module."""
    if record is None:
        raise HookRLError(f"{folder} names no environment. Give one with --env, or env=.")
    if not is_env_record(record):
        raise HookRLError(
            f"{folder} names its environment as {record!r}, which is no id with keywords."
        )
    if imports_unknown_code(record["id"]):
        raise HookRLError(
            f"{folder} names the environment {record['id']!r}, and no module is imported on a "
            "folder's word. If you trust it, give it with --env, or env=."
        )
    return EnvId(record["id"], dict(record["keywords"]))


def make_env(
    env_id: str, keywords: Mapping[str, Any] | None = None, observation_space: Any = None
) -> gym.Env[Any, Any]:
    """`gym.make`, also for `module:Env-v0`, and for the ids of PettingZoo.

    Atari games get the standard preprocessing, unless a policy's `observation_space` has other
    frames than that gives.
    """
    env_id, keywords = env_id.removeprefix(TENSOR_PREFIX), dict(keywords or {})
    module, _, name = env_id.rpartition(":")
    is_atari = _ATARI.fullmatch(name) and keywords.get("obs_type") != "ram"
    is_atari = is_atari and getattr(observation_space, "shape", _ATARI_FRAME) == _ATARI_FRAME
    if _ATARI.fullmatch(name):
        ale = import_extra("ale_py", "atari", env_id)
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if name.startswith(_MINATAR) and name not in gym.registry:
        _register_minatar(env_id)
    if module in ZOO_MODULES:
        import_extra(module, "pettingzoo", env_id)
    try:
        if module:
            importlib.import_module(module)
    except ImportError as error:
        raise HookRLError(f"Cannot import the module of {env_id}: {error}.") from error
    try:
        if name not in gym.registry and name in zoo_ids():
            return make_zoo_env(name, keywords)
        defaults = {"frameskip": 1} if is_atari else {}
        env = gym.make(name, **{"disable_env_checker": True, **defaults, **keywords})
    except gym.error.DependencyNotInstalled as error:
        extra = next((e for e in ("box2d", "mujoco") if e in str(error).lower()), None)
        advice = f"Install it with: pip install 'hookrl[{extra}]'" if extra else str(error)
        raise HookRLError(f"{env_id} needs a package that is not installed. {advice}") from error
    except gym.error.Error as error:
        if name in gym.registry:
            raise HookRLError(f"Cannot make {env_id}: {error}") from error
        raise HookRLError(f"There is no environment {name!r}.{_suggestion(name)}") from error
    except (TypeError, ValueError, AssertionError) as error:
        if keywords:
            raise HookRLError(f"{env_id} does not take {keywords}: {error}") from error
        raise
    if not is_atari:
        return env
    # A game that skips frames by itself must not have them skipped twice.
    return gym.wrappers.AtariPreprocessing(
        env, frame_skip=4 if keywords.get("frameskip", 1) == 1 else 1
    )


def _register_minatar(env_id: str) -> None:
    """Importing the package doesn't."""
    games = import_extra("minatar.gym", "minatar", env_id)
    if not any(name.startswith(_MINATAR) for name in gym.registry):
        games.register_envs()


def _suggestion(name: str) -> str:
    if "/" in name and (hint := did_you_mean(name, zoo_ids())).startswith(" Did you mean "):
        return hint
    latest = {spec.name: spec.id for spec in gym.registry.values() if spec.namespace is None}
    with contextlib.suppress(gym.error.Error):
        name = gym.envs.registration.parse_env_id(name)[1]
    hint = did_you_mean(name, latest)
    if hint.startswith(" Did you mean "):
        return f" Did you mean {latest[hint.removeprefix(' Did you mean ')[:-1]]}?"
    return " For one that a package registers, write module:Env-v0."
