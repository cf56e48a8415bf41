"""What a plugin is written with: the marks of hooks and specs, and the base classes."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeVar, cast, overload

import pluggy

from hookrl.core.base.errors import HookError
from hookrl.core.config import options as configs
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.config.options import nest_dotted, updated

PROJECT = "hookrl"
HOOK_API_VERSION = 2

Results = Literal["first", "all", "summed", "merged", "chained", "lcm"]
_Function = TypeVar("_Function", bound=Callable[..., Any])
# Not the function's own type: an override may ask for other arguments than its parent's.
_Hook = Callable[..., Any]


@overload
def hookimpl(function: _Hook, **options: Any) -> _Hook: ...


@overload
def hookimpl(function: None = None, **options: Any) -> Callable[[_Hook], _Hook]: ...


def hookimpl(function: Any = None, **options: Any) -> Any:
    """Mark a method, or a module's function, as the hook of its name.

    With `@hookimpl(wrapper=True)` it is a generator: `result = yield` gives the combined result of
    the others, and it returns that or another. `specname="loss"` lets it have any name.
    """
    return pluggy.HookimplMarker(PROJECT)(function, **options)


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a hook is called."""

    results: Results = "first"
    traced: bool = True
    none_answers: bool = False
    # A dict that an implementation returns joins the argument `result`.
    extends_result: bool = False
    # A chained hook passes on a value, where others change a batch in place.
    passes_value: bool = False
    # Only `train` calls it, so a policy is the same without it.
    is_callback: bool = False


def spec_with(results: Results, **rules: bool) -> Callable[[_Function], _Function]:
    """Marks a spec whose results combine in that way, with any other fields of `Rules`."""

    def mark(function: _Function) -> _Function:
        function.rules = Rules(results, **rules)  # type: ignore[attr-defined]
        return function

    return mark


def hookspec(function: _Function) -> _Function:
    """Declare a hook of an algorithm's own, in the class that its `hookspecs` names.

    The hook is traced, its first result other than `None` counts, and the algorithm calls it as
    `policy.hook.name(argument=...)`. Like every traced hook it offers `policy` and `seed`.

    The hooks that the class names in its attribute `plain_hooks` are not traced, so they can make
    models.
    """
    return spec_with("first")(function)


class Algorithm:
    """A class of `@hookimpl` methods that makes an algorithm. Each policy has its own instance.

    Its class method `defaults_for` may change the defaults of its config by the spaces.

    Attributes:
        Config: its config class.
        source: where its data comes from: `Replay`, `Rollouts`, or another `Source` class.
        needs_dataset: whether it learns only from logged steps, so that environments are refused.
        target_network: whether the policy has a `target_model`.
        acts_on_q_values: whether `model` gives a Q-value for each action, in place of logits.
        loss_powers: by objective, the power of the reward's unit in its loss, such as 2 for a
            squared error of values. Gradients are of the loss over that power of `return_scale`.
        action_spaces: the space classes that it can act in; empty for all.
        composite_actions: whether it also takes actions of several parts, which are those of a
            `MultiDiscrete`, `MultiBinary`, `Dict` or `Tuple`.
        continuous_distribution: the distribution of `Box` actions; `None` for `DiagGaussian`.
        hookspecs: a class of `@hookspec` methods: the hooks that it adds.
        presets: a TOML file with a table of `steps` and `config` for each environment id.
        search_space: what `hookrl tune` searches. Each config key has a list of choices, or a range
            such as `"0.9..0.99"` or `"log:1e-5..1e-2"`.
        hook_api_version: the version of the hooks that it was written for.
    """

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    source: ClassVar[Any] = None
    needs_dataset: ClassVar[bool] = False
    target_network: ClassVar[bool] = False
    acts_on_q_values: ClassVar[bool] = False
    loss_powers: ClassVar[Mapping[str, int]] = MappingProxyType({})
    action_spaces: ClassVar[tuple[type, ...]] = ()
    composite_actions: ClassVar[bool] = False
    continuous_distribution: ClassVar[Any] = None
    hookspecs: ClassVar[type | None] = None
    presets: ClassVar[Path | None] = None
    search_space: ClassVar[Mapping[str, Any]] = MappingProxyType({"lr": "log:1e-5..1e-2"})
    hook_api_version: ClassVar[int] = 1

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _refuse_lower_case_config(cls)

    @classmethod
    def defaults_for(cls, observation_space: Any, action_space: Any) -> Mapping[str, Any]:
        """Other defaults for these spaces. Those of extensions and the user's keys win."""
        return {}


class Extension:
    """A named set of hooks with a config, for any algorithm that it fits.

    `self.config` holds the constructor's keywords, with the policy's `extensions.<name>` keys laid
    over them.

    Attributes:
        name: its key under `extensions`; for an installed one, the name of its entry point.
        Config: its config class.
        config: its keys.
        algorithm_defaults: other defaults for the algorithm, such as `{"n_step": 1}`. The user's
            keys win, and a key that the algorithm doesn't have is left out.
        sends_data: whether it sends a run's data elsewhere, as a tracker does. A saved policy gets
            it back only if the user names it again, and what it tracks is not among the weights.
        hook_api_version: the version of the hooks that it was written for.
    """

    name: ClassVar[str]
    Config: ClassVar[type[configs.Config]] = configs.Config
    algorithm_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    sends_data: ClassVar[bool] = False
    hook_api_version: ClassVar[int] = 1
    config: Any

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _refuse_lower_case_config(cls)

    def __init__(self, **config: Any) -> None:
        self.config = self.Config(config)


def _refuse_lower_case_config(plugin: "type[Algorithm | Extension]") -> None:
    given = vars(plugin).get("config")
    if isinstance(given, type) and issubclass(given, configs.Config) and given is not plugin.Config:
        raise HookError(f"{plugin.__name__}.config has no effect. Write Config = {given.__name__}.")


# The attribute that keeps an extension's config before and after a policy's keys were laid over it.
_CONFIGS = "_configs"


def lay_keys_over(extension: Extension, keys: Mapping[str, Any], path: str) -> None:
    """Give an extension one policy's keys, in place of those of any policy before it."""
    config = getattr(extension, "config", None) or extension.Config()
    own, laid_over = getattr(extension, _CONFIGS, (None, None))
    if config is not laid_over:
        own = config
    extension.config = updated(cast(configs.Config, own), nest_dotted(keys), path)
    setattr(extension, _CONFIGS, (own, extension.config))
