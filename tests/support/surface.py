"""The public names, with their objects."""

import inspect

import hookrl

# Other names for the types of Python and TensorFlow.
ALIASES = {"hookrl.Outputs", "hookrl.Seed", "hookrl.Tensor"}


def public_objects(module=hookrl):
    """Each public name with its object, and then those of a class's members."""
    for name in module.__all__:
        thing = getattr(module, name)
        yield (path := f"{module.__name__}.{name}"), thing
        if inspect.ismodule(thing):
            yield from public_objects(thing)
        elif inspect.isclass(thing):
            yield from ((f"{path}.{member}", value) for member, value in _members(thing).items())


def _members(cls):
    members = {}
    for base in reversed([base for base in cls.__mro__ if base.__module__.startswith("hookrl")]):
        members |= dict.fromkeys(inspect.get_annotations(base), ...)
        members |= {name: getattr(cls, name, ...) for name in vars(base)}
    if issubclass(cls, hookrl.Config):  # Its keys have lines of their own.
        members = {name: value for name, value in members.items() if name not in cls._options}
    return {name: value for name, value in sorted(members.items()) if not name.startswith("_")}
