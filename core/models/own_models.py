"""Lets a user's own model or encoder take and give the environment's units, as the catalog's do.

The object stays what it was, so whoever calls it gets the same as `policy.forward` does.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError
from hookrl.core.models.catalog import DIST_INPUTS, column_specs
from hookrl.core.models.forward import initial_state
from hookrl.core.models.statistics import ReturnScale
from hookrl.core.models.units import ColumnStatistics, Units, leaving_out

# Says from an output's name and width whether it is a value.
IsValue = Callable[[str, int], bool]
# The units of the policies that have each model or encoder.
_USERS = weakref.WeakKeyDictionary[Any, weakref.WeakSet[Units]]()


def serve(layer: Any, units: Units, is_value: IsValue | None = None) -> None:
    """Do what the config asks for. Outputs are scaled only where `is_value` is given."""
    serves = units.serves_own_models
    if serves and not hasattr(layer, "is_own_model") and units.observations().for_own_models:
        _refuse_if_shared(layer, units, "observations")
        _standardize_inputs(layer, units.observations())
    if is_value and (serves or units.edition.is_old) and (scale := units.lend_scale()):
        _refuse_if_shared(layer, units, "values")
        _scale_values(layer, scale, is_value)
    _USERS.setdefault(layer, weakref.WeakSet()).add(units)


def _refuse_if_shared(layer: Any, units: Units, raw: str) -> None:
    if set(_USERS.get(layer, ())) - {units} and not units.edition.is_old:
        raise ConfigError(
            f"Another policy uses this {type(layer).__name__} with raw {raw}, and would act "
            "differently if it were scaled here. Give both the same observation_filter and "
            "normalize_rewards, or give each a model of its own.",
            "observation_filter",
        )


def _standardize_inputs(layer: Any, statistics: ColumnStatistics) -> None:
    views = getattr(layer, "view_requirements", None) or {}
    names = ["obs", *(name for name, view in views.items() if view.data_col == "obs")]
    takes_columns = bool(views or column_specs(layer))
    # Keras would round the raw values to half floats first.
    dtype, layer.autocast = layer.compute_dtype if layer.autocast else None, False

    def cast(x: Any) -> Any:
        return tf.cast(x, dtype) if dtype and tf.is_tensor(x) and x.dtype.is_floating else x

    def standardizing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def standardized(inputs: Any, *more: Any, **keywords: Any) -> Any:
            apply = functools.partial(statistics.standardized, for_own_model=True)
            if takes_columns:
                inputs = {name: apply(x) if name in names else x for name, x in inputs.items()}
            else:
                inputs = apply(inputs)
            inputs, more = tree.map_structure(cast, (inputs, more))
            with leaving_out(statistics.applied(for_own_model=True).values()):
                return method(inputs, *more, **keywords)

        return standardized

    methods = ["encode"] if hasattr(layer, "encode") else []
    if not (methods and initial_state(layer)):  # Else `call` takes what `encode` gave.
        methods.append("call")
    else:
        layer.autocast = dtype is not None
    vars(layer).update({name: standardizing(getattr(layer, name)) for name in methods})
    vars(layer).update(is_own_model=True, column_statistics=statistics)


def _scale_values(model: Any, scale: ReturnScale, is_value: IsValue) -> None:
    call, is_recurrent = model.call, bool(initial_state(model))

    def scaled(name: str, output: Any) -> Any:
        if not tf.is_tensor(output) or output.shape.rank not in (1, 2):
            return output
        width = output.shape[1] if output.shape.rank == 2 else 1
        if not is_value(name, width):
            return output
        return tf.cast(output, tf.float32) * model.return_scale()  # A target's is replaced.

    @functools.wraps(call)
    def scaling(*arguments: Any, **keywords: Any) -> Any:
        result = call(*arguments, **keywords)
        outputs, *state = result if is_recurrent else [result]
        if isinstance(outputs, Mapping):
            outputs = {name: scaled(name, output) for name, output in outputs.items()}
        else:
            outputs = scaled(DIST_INPUTS, outputs)
        return (outputs, *state) if is_recurrent else outputs

    vars(model).update(call=scaling, return_scale=getattr(model, "lagging_scale", scale))
