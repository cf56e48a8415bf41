"""Lets a user's own model or encoder take and give the environment's units, as the catalog's do.

The object stays what it was, so whoever calls it gets the same as `policy.forward` does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.models.catalog import DIST_INPUTS, column_specs
from hookrl.core.models.forward import initial_state
from hookrl.core.models.statistics import ReturnScale
from hookrl.core.models.units import ColumnStatistics, in_place

# Says from an output's name and width whether it is a value.
IsValue = Callable[[str, int], bool]


def standardize_inputs(layer: Any, statistics: ColumnStatistics) -> None:
    if hasattr(layer, "is_own_model") or not statistics.for_own_models:
        return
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
            with in_place({id(statistics.leaves[i]): None for i in statistics.for_own_models}):
                return method(inputs, *more, **keywords)

        return standardized

    methods = ["encode"] if hasattr(layer, "encode") else []
    if not (methods and initial_state(layer)):  # Else `call` takes what `encode` gave.
        methods.append("call")
    else:
        layer.autocast = dtype is not None
    vars(layer).update({name: standardizing(getattr(layer, name)) for name in methods})
    vars(layer).update(is_own_model=True, column_statistics=statistics)


def scale_values(model: Any, scale: ReturnScale, is_value: IsValue) -> None:
    call, is_recurrent = model.call, bool(initial_state(model))

    def scaled(name: str, output: Any) -> Any:
        if not tf.is_tensor(output) or output.shape.rank not in (1, 2):
            return output
        width = output.shape[1] if output.shape.rank == 2 else 1
        return tf.cast(output, tf.float32) * scale() if is_value(name, width) else output

    @functools.wraps(call)
    def scaling(*arguments: Any, **keywords: Any) -> Any:
        result = call(*arguments, **keywords)
        outputs, *state = result if is_recurrent else [result]
        if isinstance(outputs, Mapping):
            outputs = {name: scaled(name, output) for name, output in outputs.items()}
        else:
            outputs = scaled(DIST_INPUTS, outputs)
        return (outputs, *state) if is_recurrent else outputs

    vars(model).update(call=scaling, return_scale=scale)
