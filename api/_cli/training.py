"""What `train`, `sweep` and `tune` share: the flags of one run, and setting it up."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from hookrl._cli import building, common, environments
from hookrl._experiments.runs import FINAL_EPISODES, Setup
from hookrl.core.base.errors import HookRLError
from hookrl.core.config.limits import SEEDS
from hookrl.core.config.presets import DEFAULT_STEPS
from hookrl.registry.policies import register_policy, registered

ALGORITHM_HELP = "a name from hookrl list, file.py:Class, or auto to have one chosen"


def add_subject(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help=ALGORITHM_HELP)
    parser.add_argument("env", metavar="ENV", nargs="?", help=environments.ENV_HELP)


def add_flags(parser: argparse.ArgumentParser, eval_episodes: int = 5) -> None:
    steps = f"steps, or updates on a dataset (default: the preset's, else {DEFAULT_STEPS:,})"
    common.add_count(parser, "--steps", 1, steps)
    building.add_config_flags(parser)
    environments.add_eval_flags(parser)
    episodes = f"episodes in each evaluation (default: {eval_episodes})"
    common.add_count(parser, "--eval-episodes", 1, episodes, eval_episodes)
    limit = "cut each evaluation episode there (default: never)"
    common.add_count(parser, "--eval-max-episode-steps", 1, limit)
    common.add_repeatable(
        parser, "--info-key", "KEY", "log the mean of this key of each episode's last info"
    )
    final = f"with several runs, new episodes for each final policy (default: {FINAL_EPISODES})"
    common.add_count(parser, "--final-episodes", 1, final, FINAL_EPISODES)
    common.add_count(parser, "--jobs", 1, "runs to make at once (default: one for each core)")
    common.add_json_flag(parser)


def add_period_flags(parser: argparse.ArgumentParser) -> None:
    every = "steps between evaluations; 0 for none (default: a tenth, with --out or --eval-env)"
    common.add_count(parser, "--eval-every", 0, every)
    parser.add_argument(
        "--checkpoint-seconds", metavar="S", help="time between checkpoints (default: 60)"
    )


def parse_seeds(text: str) -> list[int]:
    """`0-4`, `1,5,9`, or both together."""
    seeds: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span:
            raise argparse.ArgumentTypeError(f"{text!r} is not like 0-4 or 1,5,9")
        SEEDS.check(span.stop - span.start, "--seeds", HookRLError)
        seeds += span
    return list(dict.fromkeys(seeds))


def eval_env_of(arguments: argparse.Namespace, built: building.Built) -> Any:
    """Where the policy is evaluated. On a dataset that may be nowhere."""
    return environments.new_eval_env(arguments, built.env) or built.env


def setup_of(arguments: argparse.Namespace, built: building.Built) -> Setup:
    env = eval_env_of(arguments, built)
    runners = next(iter(built.policies.values())).config.num_env_runners
    common.join_ray(getattr(arguments, "ray_address", None), runners)
    own = ("eval_every", "eval_episodes", "eval_max_episode_steps", "checkpoint_seconds")
    settings = {name: getattr(arguments, name, None) for name in own}
    settings["eval_env"] = env if built.dataset or env is not built.env else None
    settings["info_keys"] = arguments.info_key
    settings["demonstrations"] = built.demonstrations
    data = built.dataset or built.env
    return Setup(built.policy, data, built.steps, env, settings, arguments.final_episodes)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Sets up a run in a worker, which knows nothing that was registered in this process.

    The run whose seed is `speaker` says where its settings came from.
    """

    arguments: argparse.Namespace
    keys: Mapping[str, Any]
    speaker: int | None
    algorithm: Any
    env_specs: list[Any]

    @classmethod
    def of(
        cls, arguments: argparse.Namespace, keys: Mapping[str, Any], speaker: int | None = None
    ) -> Self:
        import gymnasium

        ids = [env for env in (arguments.env, arguments.eval_env) if isinstance(env, str)]
        specs = [gymnasium.registry[env] for env in ids if env in gymnasium.registry]
        return cls(arguments, keys, speaker, registered(arguments.algorithm), specs)

    def set_up(self, seed: int, more_hooks: tuple[Any, ...] = ()) -> Setup:
        import gymnasium

        for spec in self.env_specs:
            gymnasium.registry.setdefault(spec.id, spec)
        if self.algorithm is not None:
            register_policy(self.arguments.algorithm, self.algorithm)
        keys = {**self.keys, "seed": seed}
        built = building.build(self.arguments, keys, self.arguments.steps, more_hooks)
        if seed == self.speaker:
            print(*built.notes, sep="\n", flush=True)
        return setup_of(self.arguments, built)
