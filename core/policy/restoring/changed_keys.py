"""Decides which saved values a policy keeps when it is loaded under changed keys.

A plugin's keys are unknown here, so what a key does is found by building the policy with it.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hookrl.core.base.errors import ConfigError, HookRLError, warn
from hookrl.core.config.options import dotted
from hookrl.core.ops.values import read_values
from hookrl.core.policy.policy import Policy, internals_of

Values = dict[str, Any]


class ChangedKeys:
    """`build(changes)` makes a new policy with the saved config and those changes."""

    def __init__(self, changes: Mapping[str, Any], build: Callable[[Mapping[str, Any]], Policy]):
        self._changes, self._build = dotted(changes), build
        # Another seed changes every first value, which would hide what the other keys do.
        self._seed = {"seed": self._changes.pop("seed")} if "seed" in self._changes else {}
        if self._seed.get("seed", 0) is None:
            raise ConfigError("To change the seed, give a number.", "seed")
        self._before = self._first_values({})

    def _first_values(self, changes: Mapping[str, Any]) -> Values:
        with warnings.catch_warnings(action="ignore"):
            return _values_of(self._build({**changes, **self._seed}))

    def overrides(self, policy: Policy, saved: Values) -> Values:
        """The new policy's values that win over the saved ones.

        Those are its optimizers' settings, and single numbers that training has left as they were.
        """
        after = _values_of(policy)
        if misfit := _misfit(self._before, after):
            keys = self._keys_that(lambda values: bool(_misfit(self._before, values)))
            raise ConfigError(
                f"{keys} cannot be changed in a saved policy: {misfit}. Make a new policy, and "
                "copy what fits with policy.warm_start, or train --init-from.",
                keys,
            )
        changed = _differing(self._before, after)
        settings = {name for name in changed if name.startswith("optimizers/")}
        if firsts := changed - settings:
            # A hook may draw a variable's first value without the policy's seed.
            firsts -= _differing(self._before, self._first_values({}))
        learnt = _differing(self._before, saved) | {name for name in after if after[name].ndim}
        if learnt := firsts & learnt:
            keys = self._keys_that(lambda values: bool(learnt & _differing(self._before, values)))
            warn(f"{keys} sets the first value of {min(learnt)}, which keeps its saved value here.")
        return {name: after[name] for name in settings | (firsts - learnt)}

    def _keys_that(self, is_to_blame: Callable[[Values], bool]) -> str:
        """Those that do something alone, or else all of them."""
        found = []
        for key, value in self._changes.items() if len(self._changes) > 1 else ():
            try:
                if is_to_blame(self._first_values({key: value})):
                    found.append(key)
            except HookRLError:
                continue  # It is valid only together with another.
        return " and ".join(found or self._changes)


def _values_of(policy: Policy) -> Values:
    return read_values(internals_of(policy).agent.state.variables())


def _misfit(before: Values, after: Values) -> str | None:
    for name in {**before, **after}:
        if name not in after or name not in before:
            return f"the variable {name} would be {'new' if name in after else 'gone'}"
    for name in before:
        if before[name].shape != after[name].shape:
            return f"{name} would go from the shape {before[name].shape} to {after[name].shape}"
    return None


def _differing(before: Values, after: Values) -> set[str]:
    return {n for n in before.keys() & after.keys() if not np.array_equal(before[n], after[n])}
