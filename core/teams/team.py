"""`Team`: policies by name, each of which acts for some of an environment's agents."""

import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    ReadOnlyCopy,
    did_you_mean,
)
from hookrl.core.envs.agent_games import idle_action, must_wait, refuse_forbidden
from hookrl.core.ops.variables import under
from hookrl.core.policy.assembly import resolve_hooks
from hookrl.core.policy.export import export_by_name
from hookrl.core.policy.loading import restore_policy
from hookrl.core.policy.policy import Policy, check_policy, parts_of
from hookrl.core.spaces.agents import AGENT_INDEX
from hookrl.core.storage.archive import read_arrays, read_manifest
from hookrl.core.storage.run_layout import refuse_run
from hookrl.core.teams.roster import (
    PolicyMapping,
    Roster,
    keys_by_policy,
    mapping_from_json,
    save_roster,
)


class Team:
    """Policies of any algorithms and spaces, which `train` and `evaluate` take as one.

    Args:
        policies: the policies, by name.
        policy_mapping_fn: gives the name of an agent's policy, as a function of the agent's id or
            as a dict. By default an agent gets the policy of its own name, or else the only one.
        policies_to_train: the names of those that learn. Default: all. The others act as they do
            in training, and their weights and statistics stay as they are.
    """

    def __init__(
        self,
        policies: Mapping[str, Policy],
        policy_mapping_fn: Callable[[Any], str] | Mapping[Any, str] | None = None,
        policies_to_train: Iterable[str] | None = None,
    ) -> None:
        _check_policies(policies)
        if isinstance(policies_to_train, str):
            raise ConfigError(f"policies_to_train must be a list: write [{policies_to_train!r}].")
        trained = tuple(policies if policies_to_train is None else policies_to_train)
        for name in trained:
            if name not in policies:
                raise ConfigError(
                    f"policies_to_train has {name!r}, and the team has no such policy."
                    + did_you_mean(str(name), policies)
                )
        mapping = PolicyMapping(policy_mapping_fn, policies)
        self._roster = Roster(dict(policies), mapping, trained)

    @property
    def policies(self) -> dict[str, Policy]:
        """The policies, by name."""
        return ReadOnlyCopy(self._roster.policies, "team.policies", "Make a new Team.")

    def compute_actions(
        self,
        observations: Mapping[Any, Any],
        states: MutableMapping[Any, Any] | None = None,
        *,
        explore: bool | None = None,
        infos: Mapping[Any, Any] | None = None,
        rewards: Mapping[Any, float] | None = None,
    ) -> dict[Any, Any]:
        """An action for each agent that has an observation, as a parallel `step` takes them.

        Policies with memory need `states`: pass an empty dict at an episode's start, and the
        same one at each step. `infos` and the last `rewards` are needed only if a policy reads
        them. `explore` is by default true.
        """
        _check_arguments(observations, states)
        actions, explore = {}, explore is None or explore
        for agent, obs in observations.items():
            policy = self._roster.policies[self._roster.mapping(agent)]
            info = dict((infos or {}).get(agent, {}))
            if must_wait(policy.action_space, obs, info):
                actions[agent] = idle_action(policy.action_space)
                continue
            if states is None or (rewards is None and agent in states):
                _refuse_forgetting(agent, policy, states is not None, explore)
            if policy.agents is not None and agent in policy.agents.ids:
                info[AGENT_INDEX] = policy.agents.ids.index(agent)
            try:
                actions[agent], state, _ = policy.compute_single_action(
                    obs,
                    (states or {}).get(agent),
                    explore=explore,
                    prev_reward=(rewards or {}).get(agent),
                    info=info,
                )
            except DataError as error:
                raise DataError(f"For the agent {agent!r}: {error}") from error
            refuse_forbidden(agent, actions[agent], policy.action_space, obs, info)
            if states is not None:
                states[agent] = state
        return actions

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `hookrl.load` opens, replacing an earlier save there atomically."""
        refuse_run(Path(path))
        save_roster(self._roster, Path(path))

    def export(
        self, path: str | os.PathLike[str], format: str = "saved_model"
    ) -> dict[Path, dict[str, Any]]:
        """Export each policy under its name in the folder `path`, as `Policy.export` does.

        It writes all or none. Returns the specs of each one's inputs, by its path.
        """
        parts = {name: each.idle() for name, each in self._roster.parts.items()}
        return export_by_name(parts, Path(path), format)


def _check_arguments(observations: Any, states: Any) -> None:
    if not isinstance(observations, Mapping):
        raise DataError(
            f"observations must be a dict by agent, not a {type(observations).__name__}. "
            "An environment's reset() gives (observations, infos)."
        )
    if any(isinstance(state, Mapping) for state in (states or {}).values()):
        raise DataError("The second argument is states, and this looks like infos. Write infos=.")


def _refuse_forgetting(agent: Any, policy: Policy, has_states: bool, explore: bool) -> None:
    """For a call without `states`, or one in mid-episode without `rewards`."""
    parts = parts_of(policy)
    if not has_states:
        state = policy.get_initial_state()
        # The state ends with that of the exploration's noise, which a greedy action ignores.
        if len(state) > (0 if explore else len(parts.actor.history.noise_specs)):
            raise DataError(
                f"The policy of {agent!r} has memory, and would forget it at each step. Pass "
                "states={} at an episode's start, and the same dict at each later step."
            )
    views = (parts.schema.view_of(name) for name in parts.schema.acting_reads)
    if has_states and any(view and view.data_col == "rewards" for view in views):
        raise DataError(f"The policy of {agent!r} reads its last reward, so pass rewards= too.")


def _check_policies(policies: Any) -> None:
    if not (isinstance(policies, Mapping) and policies):
        raise ConfigError(f"A Team takes a dict of policies by name, not {policies!r}.")
    names: dict[int, str] = {}
    for name, policy in policies.items():
        if not (isinstance(name, str) and name and isinstance(policy, Policy)):
            raise ConfigError(f"A Team takes policies by name, and was given {name!r}: {policy!r}.")
        if names.setdefault(id(policy), name) != name:
            raise ConfigError(
                f"{names[id(policy)]!r} and {name!r} are the same policy. Give it one name, and "
                "map both agents to that."
            )


def roster_of(subject: Policy | Team) -> Roster:
    """The way into a team or a policy, for the packages that train and play it."""
    if isinstance(subject, Team):
        return subject._roster  # noqa: SLF001
    check_policy(subject)
    return Roster.alone(subject)


def load_checkpoint(
    folder: Path, hooks: Any, resolver: Any, existing_model: Any, changes: Any = None
) -> Policy | Team:
    """For a team, `hooks` and `changes` may be dicts by policy, and `existing_model` must be."""
    if not isinstance(changes, Mapping | None):
        raise ConfigError(f"config must be a dict of the keys to change, not {changes!r}.")
    manifest = read_manifest(folder)
    values = read_arrays(folder, manifest["arrays"]["policy"])
    if "team" not in manifest:
        return restore_policy(folder, manifest, values, hooks, resolver, existing_model, changes)
    saved = manifest["policies"]
    if not isinstance(hooks, Mapping):
        hooks = _shared_out(hooks, saved, resolver)
    models = {} if existing_model is None else existing_model
    if not isinstance(models, Mapping):
        raise CheckpointError("For a team, existing_model is a dict of models by policy.")
    for name in {*hooks, *models} - saved.keys():
        raise CheckpointError(f"The team has no policy {name!r}.{did_you_mean(str(name), saved)}")
    keys = keys_by_policy(changes or {}, saved)
    policies: dict[str, Policy] = {}
    for place, (name, own) in enumerate(saved.items()):
        model = policies[own["model_of"]].model if "model_of" in own else models.get(name)
        own = {**own, "format_version": manifest["format_version"]}
        weights = under(f"{place}/", values)
        policies[name] = restore_policy(
            folder, own, weights, hooks.get(name, ()), resolver, model, keys[name]
        )
    team = manifest["team"]
    return Team(policies, mapping_from_json(team["mapping"]), team["policies_to_train"])


def _shared_out(hooks: Sequence[Any], saved: Mapping[str, Any], resolver: Any) -> dict[str, Any]:
    """Each policy gets the hooks that it had, and all get those that none had."""
    had = {name: {hook["name"] for hook in own["hooks"]} for name, own in saved.items()}
    labels = [record.name for record in resolve_hooks(hooks, resolver)[1]]
    new = set(labels).difference(*had.values())
    return {
        name: [hook for hook, label in zip(hooks, labels, strict=True) if label in own | new]
        for name, own in had.items()
    }
