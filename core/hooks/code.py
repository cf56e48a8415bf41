"""Reads a hook's code, for what it might do on a path that the dummy pass does not take."""

import contextlib
import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from hookrl.core.hooks.manager import Implementation

_LIBRARIES = ("hookrl.core.", "tensorflow.", "keras.", "numpy.", "tree.")
_BRANCHING_CALLS = {"when", "cond", "case", "switch_case", "while_loop"}
# The dummy pass tries each value of these arguments.
_TRIED = {"objective", "explore"}


def is_built_in(hook: Implementation) -> bool:
    return _module(hook.function).startswith("hookrl.")


def names_in(hook: Implementation) -> set[str]:
    """The attributes and globals that a hook and its helpers name."""
    return {name for code in _code_of(hook) for name in code.co_names}


def may_assign(hook: Implementation) -> bool:
    return any(name.startswith(("assign", "scatter_", "set_weights")) for name in names_in(hook))


def may_branch(hook: Implementation) -> bool:
    """Whether a later call may take another path than those of the dummy pass."""
    return bool(names_in(hook) & _BRANCHING_CALLS) or any(map(_branches, _code_of(hook)))


def _branches(code: CodeType) -> bool:
    tested: set[Any] = set()
    for each in dis.get_instructions(code):
        if "JUMP" in each.opname and "_IF_" in each.opname and tested - _TRIED:
            return True
        if each.opname.startswith(("STORE", "POP", "RETURN", "JUMP")):
            tested = set()
        if "LOAD_" in each.opname and each.opcode not in dis.hasconst:
            tested.add(each.argval)
    return False


def _code_of(hook: Implementation) -> list[CodeType]:
    """That of the hook, and of the functions, methods and objects that it reaches by name."""
    holders: list[Any] = [vars(base) for base in type(hook.plugin).__mro__]
    holders.append(getattr(hook.plugin, "__dict__", {}))
    found: list[CodeType] = []
    waiting, seen = [hook.function], {id(hook.plugin): hook.plugin}
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or _module(thing).startswith(_LIBRARIES):
            continue
        seen[id(thing)] = thing
        if inspect.ismethod(thing) or isinstance(thing, staticmethod | classmethod):
            waiting.append(thing.__func__)
        elif inspect.isfunction(thing):
            codes = list(_nested(thing.__code__))
            found += codes
            names = {name for code in codes for name in code.co_names}
            waiting += [
                each[n] for each in (*holders, thing.__globals__) for n in names & set(each)
            ]
            for cell in thing.__closure__ or ():
                with contextlib.suppress(ValueError):  # It may be empty.
                    waiting.append(cell.cell_contents)
        elif isinstance(thing, property):
            waiting.append(thing.fget)
        else:
            waiting += filter(inspect.isfunction, vars(type(thing)).values())
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _module(thing: Any) -> str:
    is_function = inspect.isfunction(thing) or inspect.ismethod(thing)
    return f"{(thing if is_function else type(thing)).__module__}."
