"""Copies what fits from one policy's networks into another's, which may be of another algorithm."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.models.catalog import DIST_INPUTS, CatalogModel
from hookrl.core.models.encoder import LeafEncoder
from hookrl.core.models.units import standardizing_layers
from hookrl.core.ops.weights import update_target_network
from hookrl.core.parts.parts import Parts
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.xla.variables import inner_layers, layers_of, variables_of

# Our variable, and the one whose value it gets.
Pairs = list[tuple[Any, Any]]
# Layers of the same shapes compute something else if these differ.
_LAYER_KEYS = ("activation", "strides", "padding")
# The keys of `model` that decide what an actor computes from its weights.
ACTOR_KEYS = (
    *("fcnet_hiddens", "fcnet_activation", "fcnet_use_layernorm", "conv_filters", "framestack"),
    *("use_lstm", "lstm_cell_size", "lstm_use_prev_action", "lstm_use_prev_reward"),
    *("conv_padding", "element_size", "element_layers", "points_at", "bypass_memory"),
)


def warm_start(ours: Parts, theirs: Parts) -> tuple[list[str], list[str]]:
    """The names of our weights that were copied, and of those that were left."""
    weights = ours.state.weights()
    following = set(map(id, ours.networks.targets.following_variables()))
    pairs = _model_pairs(ours.networks.model, theirs.networks.model, _acts_alike(ours, theirs))
    pairs += _tracked_pairs(ours, theirs)
    known = set(map(id, weights.values())) - following
    pairs = [(own, other) for own, other in pairs if id(own) in known]
    if not pairs:
        raise HookRLError(f"No weight of the other policy fits this one.{_advice(ours, theirs)}")
    statistics = _statistics_pairs(ours, theirs, pairs)
    copied = {id(own) for own, _ in pairs}
    copies = [
        (copy, weight)
        for copy, weight in _tracked_copies(ours)
        if id(weight) in copied and not (id(copy) in copied and _is_trained(copy))
    ]
    ours.codecs.restore_statistics(theirs.codecs.statistics_to_json())
    for own, other in pairs:
        own.assign(tf.convert_to_tensor(other))
    for own, other in statistics:
        own.take_over(other)
        copied.update(map(id, [*own.variables, *own.settings]))
    for copy, weight in copies:
        copy.assign(tf.broadcast_to(weight, copy.shape))
    copied |= {id(copy) for copy, _ in copies}
    copied |= _restart_targets(ours, copied)
    if _has_whole_actor(ours, copied):
        _go_on_exploring(ours, theirs)
    else:
        warn(
            "Not all of the actor could be copied, so this policy does not act as the other does."
            + _advice(ours, theirs)
        )
    return (
        [name for name, variable in weights.items() if id(variable) in copied],
        [name for name, variable in weights.items() if id(variable) not in copied],
    )


def _acts_alike(ours: Parts, theirs: Parts) -> bool:
    """Whether the same outputs would mean the same distribution."""
    kinds = [_kind_of(each.networks.dist_class) for each in (ours, theirs)]
    return kinds[0] is kinds[1] and ours.config.normalize_actions == theirs.config.normalize_actions


def _kind_of(dist_class: Any) -> Any:
    return getattr(dist_class, "func", dist_class)


def _pairs(ours: Any, theirs: Any) -> Pairs | None:
    """Those of two layers or other holders of variables. `None` unless they are alike."""
    own, other = variables_of(ours), variables_of(theirs)
    forms = [[(tuple(x.shape), tf.as_dtype(x.dtype)) for x in each] for each in (own, other)]
    if forms[0] != forms[1] or _settings(ours) != _settings(theirs):
        return None
    return list(zip(own, other, strict=True))


def _settings(thing: Any) -> list[Any]:
    """Classes are compared by name, as a hook may define its own anew for each policy."""
    if not isinstance(thing, keras.Layer):
        return []
    values = [getattr(thing, key, None) for key in _LAYER_KEYS]
    own = [type(thing).__name__, *(getattr(value, "__name__", value) for value in values)]
    return own + [_settings(layer) for layer in getattr(thing, "layers", ())]


def _model_pairs(ours: Any, theirs: Any, acts_alike: bool) -> Pairs:
    """A catalog model is copied from its inputs on, as far as the layers are alike."""
    if not (isinstance(ours, CatalogModel) and isinstance(theirs, CatalogModel)):
        return (_pairs(ours, theirs) or []) if acts_alike else []
    pairs: Pairs = []
    their_ways = theirs.layers_by_head()
    for head, layers in ours.layers_by_head().items():
        # A head that the other lacks still gains from its encoder.
        others = their_ways.get(head) or next(iter(their_ways.values()))[:1]
        if head == DIST_INPUTS and not acts_alike:
            others = others[:-1]
        pairs += _common_start(layers, others)
    # Layers that our heads share come from the first, which is the actor's.
    return list({id(own): (own, other) for own, other in reversed(pairs)}.values())


def _common_start(ours: list[Any], theirs: list[Any]) -> Iterator[tuple[Any, Any]]:
    for own, other in zip(ours, theirs, strict=False):
        if (pairs := _pairs(own, other)) is None:
            return
        yield from pairs


def _tracked_pairs(ours: Parts, theirs: Parts) -> Pairs:
    """Models and trained variables of the same name, such as critics. Counters start anew."""
    pairs: Pairs = []
    others = theirs.state.tracked()
    for name, thing in ours.state.tracked().items():
        if name not in others:
            continue
        if isinstance(thing, keras.Model):
            pairs += _model_pairs(thing, others[name], acts_alike=True)
        elif not isinstance(thing, keras.Optimizer):
            # A frozen model belongs with those that were trained against it.
            in_layers = set(map(id, variables_of(layers_of(thing))))
            alike = _pairs(thing, others[name]) or []
            pairs += [pair for pair in alike if _is_trained(pair[0]) or id(pair[0]) in in_layers]
    return pairs


def _is_trained(variable: Any) -> bool:
    return bool(variable.trainable and tf.as_dtype(variable.dtype).is_floating)


def _restart_targets(parts: Parts, copied: set[int]) -> set[int]:
    """Each target of a model that has changed starts as its copy. Returns the ids of new values."""
    targets, followed = parts.networks.targets, set()
    for online, target, *_ in [*targets.pairs, *targets.averages]:
        both = zip(online.weights, target.weights, strict=True)
        if changed := {id(own) for source, own in both if id(source) in copied}:
            update_target_network(online, target)
            followed |= changed
    return followed


def _tracked_copies(parts: Parts) -> Iterator[tuple[Any, Any]]:
    """Each variable in which a hook keeps a copy of a network, or a stack of them, with its weight.

    They are known by their values, which no two networks share by chance.
    """
    things = list(parts.state.tracked().values())
    tracked, networks = variables_of(things), [parts.networks.model, *things]
    for network in (each for each in networks if isinstance(each, keras.Model)):
        for weights in (network.weights, network.trainable_variables):
            if all(np.ptp(weight.numpy()) == 0 for weight in weights):
                continue
            for start in range(len(tracked) - len(weights) + 1):
                pairs = list(zip(tracked[start:], weights, strict=False))
                if all(_is_copy(*pair) for pair in pairs):
                    yield from pairs


def _is_copy(copy: Any, weight: Any) -> bool:
    fits = tuple(weight.shape) in (tuple(copy.shape), tuple(copy.shape)[1:])
    return copy is not weight and fits and bool(np.all(copy.numpy() == weight.numpy()))


def _has_whole_actor(parts: Parts, copied: set[int]) -> bool:
    model = parts.networks.model
    actor = model.layers_by_head().get(DIST_INPUTS) if isinstance(model, CatalogModel) else model
    return all(id(each) in copied for each in variables_of(actor) if each.trainable)


def _go_on_exploring(ours: Parts, theirs: Parts) -> None:
    """Random first steps stand in for an actor that knows nothing. Keys of its own are obeyed."""
    own, other = ours.config.exploration_config, theirs.config.exploration_config
    usual = ours.algorithm.Config().exploration_config
    if own == other:
        steps = theirs.exploration.head_start + theirs.counters.timestep - ours.counters.timestep
        ours.exploration.head_start.assign(max(1, int(steps)))
    elif own.random_timesteps in (usual.random_timesteps, other.random_timesteps):
        ours.exploration.head_start.assign(1)


def _statistics_pairs(ours: Parts, theirs: Parts, pairs: Pairs) -> Pairs:
    """Ours that copied weights depend on, each with theirs, or `None` if they had none."""
    own, other = ours.networks.units, theirs.networks.units
    found: Pairs = []
    if any(len(variable.shape) > 1 for variable, _ in pairs):
        _check_filters(ours, theirs)
        for name in own.columns.keys() & theirs.schema.train_reads:
            leaves = other.columns[name].leaves if name in other.columns else {}
            for place, statistics in own.columns[name].leaves.items():
                if place not in leaves or leaves[place].mean.shape == statistics.mean.shape:
                    found.append((statistics, leaves.get(place)))
    if other.returns and not own.returns and _gives_values(theirs, [x for _, x in pairs]):
        raise HookRLError(
            "The other policy scales its values, so the copied layers would give other values "
            "here. Set normalize_rewards to true."
        )
    if own.returns and _gives_values(ours, [variable for variable, _ in pairs]):
        found.append((own.returns, other.returns))
    return found


def _gives_values(parts: Parts, variables: list[Any]) -> bool:
    scaled = [x for x in inner_layers(parts.state.things) if getattr(x, "return_scale", None)]
    heads = [each.value_heads() if isinstance(each, CatalogModel) else each for each in scaled]
    return bool(set(map(id, variables_of(heads))) & set(map(id, variables)))


def _check_filters(ours: Parts, theirs: Parts) -> None:
    """The built-in encoder can leave raw what the other's did."""

    def standardizes(parts: Parts) -> tuple[bool, bool]:
        """Anything at all, and the inputs of a user's own layers."""
        layers = standardizing_layers(parts.networks.model, "obs")
        wrapping = (any(isinstance(x, LeafEncoder) for x in inner_layers(y)) for y in layers)
        return bool(layers), not all(wrapping)

    (own, own_users), (other, other_users) = standardizes(ours), standardizes(theirs)
    if other > own or own_users != other_users:
        raise HookRLError(
            "The two policies normalise their observations differently, so the copied layers would "
            f"get other inputs here. Set observation_filter to {theirs.config.observation_filter}."
        )


def _advice(ours: Parts, theirs: Parts) -> str:
    spaces = [each.codecs.observation_space for each in (ours, theirs)]
    if len({tuple(leaf.shape for leaf in leaf_spaces(space)) for space in spaces}) > 1:
        return f" This one observes {spaces[0]}, and the other {spaces[1]}."
    own, other = ours.config.model.to_dict(), theirs.config.model.to_dict()
    if settings := [f"model.{key}={other[key]}" for key in ACTOR_KEYS if own[key] != other[key]]:
        return f" The other has {', '.join(settings)}."
    return " Their output layers differ, or one has a model of your own."
