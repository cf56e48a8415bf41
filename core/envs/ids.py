"""Makes an environment from its id, with errors that say what to do. Imports no TensorFlow."""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra, shell_word
from hookrl.core.base.redacting import HIDDEN, hidden_keys, is_plain, is_secret, without_secrets
from hookrl.core.base.user_code import Call, names_file, with_absolute_path
from hookrl.core.config.values import whole_number
from hookrl.core.envs.pools import POOL_PREFIX, PooledEnv

# The packages of the extra `pettingzoo`. Only these are imported on a run folder's word.
PETTINGZOO_MODULES = ("pettingzoo", "mpe2")
MINIGRID = ("MiniGrid-", "BabyAI-")
# An image holds the numbers of objects, colours and states, though it is declared up to 255.
_HIGHEST = 10
# An id with this prefix trains on a tensor twin, and stands for gymnasium's own everywhere else.
TENSOR_PREFIX = "tensor/"
ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")
_ATARI_FRAME = (84, 84)
_MINATAR, _CONTROL = "MinAtar/", "dm_control/"


def has_agents(env: Any) -> bool:
    """Whether an object is a PettingZoo environment. None can be before that is imported."""
    package = sys.modules.get("pettingzoo")
    return package is not None and isinstance(env, package.AECEnv | package.ParallelEnv)


def is_turn_based(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)


def pettingzoo_ids() -> dict[str, str]:
    """Each registered id with its kind. Where an id has both, the parallel one wins."""
    package = sys.modules.get("pettingzoo")
    if package is None:
        return {}
    turn_based = dict.fromkeys(getattr(package, "aec_registry", ()), "aec")
    return turn_based | dict.fromkeys(getattr(package, "parallel_registry", ()), "parallel")


def make_pettingzoo_env(name: str, keywords: Mapping[str, Any]) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(pettingzoo_ids()[name], name, **keywords)
    except FailedToImport as error:
        raise HookRLError(f"Cannot make {name}: {error}") from error


def _has_mission(env: Any) -> bool:
    space = env.observation_space
    return isinstance(space, spaces.Dict) and {"image", "mission"} <= space.keys()


def with_true_range(env: Any) -> Any:
    if not _has_mission(env):
        return env
    image = env.observation_space["image"]
    narrow = spaces.Box(0, _HIGHEST, image.shape, image.dtype)
    space = spaces.Dict({**env.observation_space.spaces, "image": narrow})
    return gym.wrappers.TransformObservation(env, lambda obs: obs, space)


def without_mission(env: Any) -> Any:
    """Only the image, unless a wrapper has dealt with the text."""
    if not _has_mission(env) or env.observation_space["mission"].shape is not None:
        return env
    space = env.observation_space["image"]
    return gym.wrappers.TransformObservation(env, lambda obs: obs["image"], space)


@dataclasses.dataclass(frozen=True)
class EnvId:
    """A factory that a run folder can record: an id or `file.py:factory`, with its keywords.

    Each of `wrappers` is `module:Class` or `file.py:Class`, which may have arguments.
    """

    id: str
    keywords: dict[str, Any]
    wrappers: tuple[str, ...] = ()

    def __call__(self, observation_space: Any = None) -> gym.Env[Any, Any]:
        """`observation_space` is that of the policy, if there is one yet."""
        for name in hidden_keys({**self.keywords, **{each: each for each in self.wrappers}}):
            raise HookRLError(f"In {name}, write the secret itself in place of {HIDDEN}.")
        if names_file(self.id):
            env = _checked(Call(self.id, (), self.keywords)(), self.id)
        else:
            env = make_registered(self.id, self.keywords, observation_space)
        is_minigrid = self.id.rpartition(":")[2].startswith(MINIGRID)
        env = with_true_range(env) if is_minigrid else env
        for wrapper in self.wrappers:
            env = _checked(Call.parse(wrapper)(env), wrapper)
        return without_mission(env) if is_minigrid else env

    def __repr__(self) -> str:
        return f"EnvId({storable(record_env(self))})"

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "EnvId":
        return cls(record["id"], dict(record["keywords"]), tuple(record.get("wrappers", ())))


def make_env(env_id: str, /, **keywords: Any) -> Any:
    """One copy of the environment that `train` makes of this id, with the same preprocessing.

    Unlike `gym.make`, it knows `file.py:factory` and the ids of DeepMind Control, EnvPool and
    PettingZoo.
    """
    return EnvId(env_id, keywords)()


def is_env(env: Any) -> bool:
    return isinstance(env, gym.Env | gym.vector.VectorEnv) or has_agents(env)


def _checked(env: Any, maker: str) -> Any:
    if not is_env(env):
        raise HookRLError(f"{maker} must give a gymnasium or PettingZoo environment, not {env!r}.")
    return env


def record_env(env: Any) -> dict[str, Any] | None:
    """An environment that came from an id, as JSON. Only its `storable` form may be written."""
    env = EnvId(env, {}) if isinstance(env, str) else env
    if not isinstance(env, EnvId):
        return None
    record: dict[str, Any] = {"id": with_absolute_path(env.id), "keywords": dict(env.keywords)}
    if env.wrappers:
        record["wrappers"] = [with_absolute_path(each) for each in env.wrappers]
    return record


def storable(record: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A record without its secrets."""
    if record is None:
        return None
    stored = {**record, "keywords": without_secrets(record["keywords"])}
    if record.get("wrappers"):
        stored["wrappers"] = list(map(_storable_wrapper, record["wrappers"]))
    return stored


def _storable_wrapper(text: str) -> str:
    call = Call.parse(text)
    arguments, names = list(without_secrets(call.arguments)), _parameter_names(call.target)
    for place, value in enumerate(call.arguments):
        if is_secret(names[place], value) if place < len(names) else not is_plain(value):
            arguments[place] = HIDDEN
    keywords = without_secrets(call.keywords)
    if (tuple(arguments), keywords) == (call.arguments, call.keywords):
        return text
    parts = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{call.target}({', '.join(parts)})"


def _parameter_names(wrapper: str) -> list[str]:
    """Those after the environment. They are known only if the user has had the code imported."""
    place, _, name = wrapper.rpartition(":")
    module = sys.modules.get(PurePath(place).stem if names_file(wrapper) else place)
    try:
        parameters = inspect.signature(getattr(module, name)).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def is_env_record(record: Any) -> bool:
    fields = record if isinstance(record, Mapping) else {}
    wrappers = fields.get("wrappers", [])
    if not (isinstance(wrappers, list) and all(isinstance(each, str) for each in wrappers)):
        return False
    return isinstance(fields.get("id"), str) and isinstance(fields.get("keywords"), Mapping)


def imports_unknown_code(env_id: str) -> bool:
    return env_id.rpartition(":")[0] not in ("", *PETTINGZOO_MODULES) or names_file(env_id)


def flags_for(record: Mapping[str, Any], flag: str = "--env") -> list[str]:
    """The flags that bring the code and the secrets which a recorded environment needs."""
    flags = [f"{flag} {shell_word(record['id'])}"] if imports_unknown_code(record["id"]) else []
    for key in hidden_keys(record["keywords"]):
        value = record["keywords"][key]
        text = value if isinstance(value, str) else json.dumps(value)
        flags.append(f"{flag}-kwargs {shell_word(f'{key}={text}')}")
    wrappers = map(_storable_wrapper, record.get("wrappers", ()))
    return flags + [f"--wrapper {shell_word(each)}" for each in wrappers]


def asking_again(folder: object, flags: list[str], argument: str = "env") -> HookRLError:
    cause = "code, and no module is imported on a folder's word"
    if any(HIDDEN in flag for flag in flags):
        cause = f"a secret in place of {HIDDEN}, and secrets are never stored"
    return HookRLError(
        f"The environment of {folder} needs {cause}. If you trust it, pass it again, "
        f"as {argument}= in Python or with these flags:\n{' '.join(flags)}"
    )


def recorded_env(record: Mapping[str, Any] | None, folder: object) -> EnvId:
    """The environment that a folder names, unless it needs a module or a secret."""
    if record is None:
        raise HookRLError(f"{folder} names no environment. Give one with --env, or env=.")
    if not is_env_record(record):
        raise HookRLError(
            f"{folder} names its environment as {without_secrets(record)!r}, which is no id with "
            "keywords."
        )
    if flags := flags_for(record):
        raise asking_again(folder, flags)
    return EnvId.of(record)


def make_registered(
    env_id: str, keywords: Mapping[str, Any] | None = None, observation_space: Any = None
) -> gym.Env[Any, Any]:
    """`gym.make`, also for `module:Env-v0`, and for the ids of PettingZoo and EnvPool.

    Atari games get the standard preprocessing, unless a policy's `observation_space` has other
    frames than that gives. DeepMind Control takes each action `action_repeat` times.
    """
    env_id, keywords = env_id.removeprefix(TENSOR_PREFIX), dict(keywords or {})
    if env_id.startswith(POOL_PREFIX):
        return PooledEnv(env_id.removeprefix(POOL_PREFIX), keywords)
    module, _, name = env_id.rpartition(":")
    is_atari = ATARI.fullmatch(name) and keywords.get("obs_type") != "ram"
    is_atari = is_atari and getattr(observation_space, "shape", _ATARI_FRAME) == _ATARI_FRAME
    if ATARI.fullmatch(name):
        ale = import_extra("ale_py", "atari", env_id)
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if name.startswith(_MINATAR) and name not in gym.registry:
        _register_minatar(env_id)
    if env_id.startswith(_CONTROL):
        return _make_control_task(env_id, keywords)
    if name.startswith(MINIGRID) and name not in gym.registry and not module:
        import_extra("minigrid", "minigrid", env_id)
    if module in PETTINGZOO_MODULES:
        import_extra(module, "pettingzoo", env_id)
    try:
        if module:
            importlib.import_module(module)
    except ImportError as error:
        raise HookRLError(f"Cannot import the module of {env_id}: {error}.") from error
    try:
        if name not in gym.registry and name in pettingzoo_ids():
            return make_pettingzoo_env(name, keywords)
        defaults = {"frameskip": 1} if is_atari else {}
        env = gym.make(name, **{"disable_env_checker": True, **defaults, **keywords})
    except gym.error.DependencyNotInstalled as error:
        extra = next((e for e in ("box2d", "mujoco") if e in str(error).lower()), None)
        advice = f"Install it with: pip install 'hookrl[{extra}]'" if extra else str(error)
        raise HookRLError(f"{env_id} needs a package that is not installed. {advice}") from error
    except gym.error.Error as error:
        if name in gym.registry:
            raise HookRLError(f"Cannot make {env_id}: {error}") from error
        hint = _suggestion(name)
        if callable(getattr(sys.modules.get(module), name, None)):
            file = module.replace(".", "/") + ".py"
            hint = f" To use that class or function, name its file, as in {file}:{name}."
        raise HookRLError(f"There is no environment {name!r}.{hint}") from error
    except (TypeError, ValueError, AssertionError) as error:
        if keywords:
            # gymnasium's own message repeats the keywords.
            shown = without_secrets(keywords)
            cause = without_secrets(str(error).partition(" was raised from the environment")[0])
            raise HookRLError(f"{env_id} does not take {shown}: {cause}") from (
                error if shown == keywords else None
            )
        raise
    if not is_atari:
        return env
    # A game that skips frames by itself must not have them skipped twice.
    return gym.wrappers.AtariPreprocessing(
        env, frame_skip=4 if keywords.get("frameskip", 1) == 1 else 1
    )


def _make_control_task(env_id: str, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    with warnings.catch_warnings(action="ignore"):  # That there is no display to render on.
        for module in ("dm_control.suite", "shimmy"):
            import_extra(module, "control", env_id)
    repeat = whole_number(keywords.pop("action_repeat", 2), "action_repeat", 1)
    name = env_id if env_id in gym.registry else f"{env_id}-v0"
    if name not in gym.registry:
        hint = did_you_mean(env_id, [x for x in gym.registry if x.startswith(_CONTROL)])
        raise HookRLError(f"There is no environment {env_id!r}.{hint}")
    return gym.wrappers.RepeatAction(make_registered(f"shimmy:{name}", keywords), repeat)


def _register_minatar(env_id: str) -> None:
    """Importing the package doesn't."""
    games = import_extra("minatar.gym", "minatar", env_id)
    if not any(name.startswith(_MINATAR) for name in gym.registry):
        games.register_envs()


def _suggestion(name: str) -> str:
    if "/" in name and (hint := did_you_mean(name, pettingzoo_ids())).startswith(" Did you mean "):
        return hint
    latest = {spec.name: spec.id for spec in gym.registry.values() if spec.namespace is None}
    with contextlib.suppress(gym.error.Error):
        name = gym.envs.registration.parse_env_id(name)[1]
    hint = did_you_mean(name, latest)
    if hint.startswith(" Did you mean "):
        return f" Did you mean {latest[hint.removeprefix(' Did you mean ')[:-1]]}?"
    return " For one that a package registers, write module:Env-v0."
