"""Joins many tiny ops, each of which XLA would dispatch as a kernel of its own on a CPU."""

from collections.abc import Callable
from typing import Any

import tree

from hookrl.core.ops.devices import is_on_cpu
from hookrl.core.ops.nests import zeros
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.xla.compiling import is_tracing_for_xla
from hookrl.core.xla.control_flow import results_when


def as_one_kernel(action: Callable[[], Any], specs: Any) -> Any:
    """What `action()` gives, which is a nest of tensors with those specs.

    XLA makes one kernel of a loop that touches little memory, so this is a loop of one turn.
    """
    if not (is_tracing_for_xla() and is_on_cpu()):
        return action()
    always = run_time_number(1) > 0  # XLA would unroll the loop if it knew.
    results = results_when(always, lambda: tree.flatten(action()), tree.flatten(zeros(specs)))
    return tree.unflatten_as(specs, results)
