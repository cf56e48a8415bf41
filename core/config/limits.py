"""The sizes beyond which input is refused before anything is built. docs/limits.md shows them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from hookrl.core.base.errors import ConfigError, HookRLError
from hookrl.core.base.text import parse_number


class Limit(NamedTuple):
    """At most `most` of `what`."""

    most: int
    what: str

    def check(self, size: float, subject: str, error: type[HookRLError] = ConfigError) -> None:
        if size > self.most:
            asked = f"{int(size):,} {self.what}"
            message = f"{subject} asks for {asked}, and the limit is {self.most:,}."
            raise ConfigError(message, subject) if error is ConfigError else error(message)


BY_KEY = {
    "num_envs": Limit(2**19, "copies of an environment"),
    "num_env_runners": Limit(10_000, "runners"),
    "num_devices": Limit(1024, "devices"),
    "rollout_fragment_length": Limit(10**8, "steps in a fragment"),
    "train_batch_size": Limit(10**8, "steps in a minibatch"),
    "num_epochs": Limit(10**6, "passes over a rollout"),
    **dict.fromkeys(["n_step", "dataset_n_step"], Limit(10_000, "steps in a return")),
    "model.framestack": Limit(10_000, "stacked frames"),
    "model.max_items": Limit(100_000, "elements of an observation"),
    "model.max_edges": Limit(10**6, "edges of a graph"),
    "model.element_size": Limit(2**14, "features of an element"),
    "model.element_layers": Limit(1000, "layers over elements"),
    "model.max_seq_len": Limit(100_000, "steps in a sequence"),
    "model.lstm_cell_size": Limit(2**14, "units in an LSTM"),
    "replay_buffer_config.replay_burn_in": Limit(100_000, "steps of burn-in"),
}
PROCESSES = Limit(4096, "async copies of an environment")
LAYERS = Limit(10_000, "layers in a built-in model")
WEIGHTS = Limit(2**31, "weights in one layer of a built-in model")
CHOICES = Limit(2**31, "values of one discrete element of a space")
VIEW_STEPS = Limit(10_000, "steps in one view")
SEEDS = Limit(10_000, "seeds in one range")
RUNS = Limit(10_000, "runs in one sweep")
TRIALS = Limit(100_000, "trials in one study")
CONFIG_BYTES = Limit(1_000_000, "bytes in a config file")
CONFIG_DEPTH = Limit(32, "levels in a config file")
CONFIG_VALUES = Limit(100_000, "values in a config file, with its aliases expanded")


def check_config(config: Mapping[str, Any]) -> None:
    """Takes nested keys, parsed or as the user wrote them. Wrong types are left to the config."""
    for key, limit in BY_KEY.items():
        limit.check(_number(_find(config, key)), key)
    if config.get("gym_env_vectorize_mode") == "async" or config.get("overlap_updates") is True:
        PROCESSES.check(_number(config.get("num_envs")), "num_envs")
    widths = _find(config, "model.fcnet_hiddens")
    if isinstance(widths, list | tuple):
        LAYERS.check(len(widths), "model.fcnet_hiddens")
        for inputs, outputs in itertools.pairwise([1, *widths]):
            WEIGHTS.check(_number(inputs) * _number(outputs), "model.fcnet_hiddens")


def _find(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def _number(value: Any) -> int:
    return int(parse_number(value) or 0)
