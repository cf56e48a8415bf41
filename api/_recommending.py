"""`recommend`: an algorithm for an environment's spaces and a budget of steps."""

import dataclasses
import math
from typing import Any

import tree
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from hookrl.core.config.engine_keys import Edition, ModelConfig
from hookrl.core.config.options import nest_dotted
from hookrl.core.config.values import whole_number
from hookrl.core.envs.agent_games import gives_masks
from hookrl.core.envs.ids import has_agents
from hookrl.core.envs.opening import first_copy
from hookrl.core.models.encoder import image_places
from hookrl.core.spaces.agents import spaces_of
from hookrl.core.spaces.padding import slots_of
from hookrl.core.spaces.reader import leaf_spaces

# The most steps for which each is chosen.
_SIMBA, _SAC, _DQN, _DQN_ON_IMAGES = 60_000, 250_000, 500_000, 3_000_000
_LEAST_PIXELS = 32 * 32


@dataclasses.dataclass
class Advice:
    """A choice, with a phrase for each part of it."""

    algorithm: str = ""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    hooks: list[str] = dataclasses.field(default_factory=list)
    reasons: list[str] = dataclasses.field(default_factory=list)
    has_unlike_agents: bool = False

    def choose(self, algorithm: str, reason: str) -> None:
        self.algorithm = algorithm
        self.reasons.append(f"{algorithm}, as {reason}")

    def add(self, hook: str, reason: str) -> None:
        self.hooks.append(hook)
        self.reasons.append(f"{hook}, as {reason}")

    def set(self, key: str, value: Any, reason: str) -> None:
        self.config[key] = value
        self.reasons.append(f"{key}={value}, as {reason}")


def recommend(env: Any, steps: int) -> tuple[str, dict[str, Any], list[str]]:
    """The `(algorithm, config, hooks)` that `hookrl train auto ENV --steps N` would use.

    It goes by the spaces and the number of steps, and never by the environment's name. `env` is
    whatever `train` takes as an environment, and is reset once, to see whether it has masks.
    """
    advice = advise(env, steps)
    return advice.algorithm, nest_dotted(advice.config), advice.hooks


def advise(env: Any, steps: int, has_demonstrations: bool = False) -> Advice:
    steps, advice = whole_number(steps, "steps", 1), Advice()
    with first_copy(env) as first:
        agents, is_game = first.agents, has_agents(first.env)
        has_masks = gives_masks(first.env) or _has(first.env, "action_masks")
        computes_rewards = _has(first.env, "compute_reward")
    if first.factory:
        first.env.close()
    pairs = [spaces_of(agents, x) for x in agents]
    observations, actions = pairs[0]
    advice.has_unlike_agents = any(pair != pairs[0] for pair in pairs)
    keys = observations.keys() if isinstance(observations, spaces.Dict) else ()
    has_goals = computes_rewards and {"achieved_goal", "desired_goal"} <= set(keys)
    is_duel = agents.turn_based and len(agents) == 2 and not advice.has_unlike_agents
    places = image_places(observations, ModelConfig(), Edition().number)
    images = [x.element for i, x in enumerate(tree.flatten(slots_of(observations))) if i in places]

    if is_game and len(agents) > 1 and not (is_duel or has_demonstrations):
        advice.choose("ppo", "old steps mislead while the other agents learn too")
        if agents.state_space.shape[0] and not images:
            advice.add("central_critic", "a value is easier to tell from what all agents see")
        if not advice.has_unlike_agents:
            advice.add("agent_id", "the agents share one policy")
    else:
        need = "goals are relabelled in replay" if has_goals else None
        need = "demonstrations are replayed" if has_demonstrations else need
        need = "replay keeps the games against earlier opponents" if is_duel else need
        _choose_by_steps(advice, actions, steps, bool(images) and not is_game, need)
    if has_goals and advice.algorithm != "ppo":
        advice.add("her", "the observations have goals")
    if has_masks and not all(isinstance(x, spaces.Box) for x in leaf_spaces(actions)):
        advice.add("action_mask", "the environment says which actions are legal")
    if is_duel:
        advice.add("self_play", "two agents take turns")
    if any(map(_is_single_frame, images)):
        advice.set("model.framestack", 4, "one picture shows no motion")
    return advice


def _choose_by_steps(
    advice: Advice, actions: Any, steps: int, has_images: bool, need: str | None
) -> None:
    """`need` says why the algorithm must replay, if it must."""
    boxes = [x for x in leaf_spaces(actions) if isinstance(x, spaces.Box)]
    few = f"{steps:,} steps are few enough to replay each many times"
    if not all(box.is_bounded() for box in boxes):
        advice.choose("ppo", "the actions have no bounds")
    elif not boxes and (need or steps <= (_DQN_ON_IMAGES if has_images else _DQN)):
        advice.choose("dqn", f"the actions are discrete, and {need or few}")
    elif boxes and steps <= _SIMBA and not has_images:
        advice.choose("simba", f"the actions have amounts, and {steps:,} steps are very few")
    elif boxes and (need or steps <= _SAC):
        advice.choose("sac", f"the actions have amounts, and {need or few}")
    else:
        advice.choose("ppo", f"{steps:,} steps are enough for rollouts, which take the least time")


def _is_single_frame(image: spaces.Box) -> bool:
    """A camera's, in grey or in colour, as against a board or a stack of frames."""
    *channels, height, width = sorted(image.shape)
    is_large = height * width >= _LEAST_PIXELS
    return image.dtype == "uint8" and is_large and math.prod(channels) in (1, 3)


def _has(env: Any, name: str) -> bool:
    if isinstance(pool := env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return bool(pool.call("has_wrapper_attr", name)[0])
    return hasattr(env, "has_wrapper_attr") and bool(env.has_wrapper_attr(name))
