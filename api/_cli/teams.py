"""Builds the policies of a PettingZoo environment from the command line's flags."""

import dataclasses
from typing import Any

import hookrl

_MASKS = "action_mask"


@dataclasses.dataclass(frozen=True)
class Lineup:
    """An environment's agents, and whether it gives them action masks."""

    agents: Any
    has_masks: bool


def line_up(env: Any) -> Lineup:
    from hookrl.core.envs.agent_games import gives_masks

    return Lineup(hookrl.describe_agents(env), gives_masks(env))


def lineup_of_dataset(dataset: Any) -> Lineup:
    from hookrl.core.envs.agent_games import action_mask

    steps = dataset.by_agent().values()
    masks = [action_mask(own.column("obs"), own.columns) for own in steps]
    return Lineup(dataset.agents, any(mask is not None for mask in masks))


def build(
    policy_class: Any, lineup: Lineup, config: dict[str, Any], hooks: list[Any], each: bool
) -> Any:
    """One policy for all agents, or a team with one for `each`."""
    from hookrl.core.envs.host_envs import env_seeds
    from hookrl.core.teams.roster import keys_by_policy

    agents = lineup.agents
    if lineup.has_masks and _MASKS not in hooks:
        hooks = [_MASKS, *hooks]

    def policy_for(agent: Any, config: dict[str, Any]) -> Any:
        if each:
            config = keys_by_policy(config, list(map(str, agents)))[str(agent)]
        spaces = agents.observation_spaces[agent], agents.action_spaces[agent]
        return policy_class(*spaces, config, hooks=hooks, agents=agents)

    first, *others = agents
    policies = {str(first): policy_for(first, config)}
    if not each:
        return policies[str(first)]
    seeds = env_seeds(len(others), policies[str(first)].config.seed)
    for agent, seed in zip(others, seeds, strict=True):
        policies[str(agent)] = policy_for(agent, {**config, "seed": seed})
    return hookrl.Team(policies)


def policies_of(policy: Any) -> dict[str, Any]:
    """A team's by name. A policy that is alone has the name `""`."""
    return dict(policy.policies) if isinstance(policy, hookrl.Team) else {"": policy}
