"""Imports what a user names on the command line: `file.py:name` or `module:name`."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hookrl.core.base.errors import HookRLError, did_you_mean
from hookrl.core.base.text import Bare, typed


def names_file(text: str) -> bool:
    """Whether it is `file.py` or `file.py:name`."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def with_absolute_path(text: str) -> str:
    """So that it means the same in another working folder. It may end in arguments."""
    file, ending, rest = text.partition(".py:")
    return f"{Path(file).absolute()}{ending}{rest}" if ending else text


def import_file(file: str, error: type[HookRLError] = HookRLError) -> ModuleType:
    """While it runs, it can import the files beside it."""
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise error(f"There is no file {file}.")
    module = sys.modules.get(path.stem)
    if module is not None and getattr(module, "__file__", None) == str(path):
        return module
    module = importlib.util.module_from_spec(spec)
    is_listed = sys.modules.setdefault(path.stem, module) is module
    with _importable(path.parent):
        try:
            spec.loader.exec_module(module)
        except Exception as cause:
            if is_listed:
                del sys.modules[path.stem]
            raise error(f"{file} cannot be imported: {type(cause).__name__}: {cause}") from cause
    return module


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def import_named(text: str, error: type[HookRLError] = HookRLError) -> Any:
    place, _, name = text.rpartition(":")
    if not place or text.endswith(".py"):
        raise error(f"{text!r} must name a class or a function, as module:Name or file.py:Name.")
    try:
        module = import_file(place, error) if names_file(text) else importlib.import_module(place)
    except ImportError as cause:
        raise error(f"Cannot import the module of {text}: {cause}.") from cause
    if not hasattr(module, name):
        choices = [key for key, value in vars(module).items() if callable(value)]
        raise error(f"{place} has no {name}.{did_you_mean(name, choices)}")
    return getattr(module, name)


class _Words(ast.NodeTransformer):
    """Makes literals of `false`, `no`, `null` and their like. Any other name stays one."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = typed(Bare(node.id))
        return node if isinstance(value, str) else ast.Constant(value)


class Call(NamedTuple):
    """`module:Name`, with any arguments that follow it in brackets."""

    target: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def parse(cls, text: str) -> "Call":
        """Only literals are read, so no argument runs code."""
        file, ending, rest = text.partition(".py:")
        name, bracket, inside = (rest if ending else text).partition("(")
        target = file + ending + name if ending else name
        if not bracket:
            return cls(target)
        try:
            call: Any = _Words().visit(ast.parse(f"f({inside}", mode="eval")).body
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            return cls(target, tuple(map(ast.literal_eval, call.args)), keywords)
        except (SyntaxError, ValueError, AttributeError):
            raise HookRLError(
                f"The arguments in {text!r} must be plain Python values, as in Name(3, key='a')."
            ) from None

    def __call__(self, *first: Any) -> Any:
        function, arguments = import_named(self.target), (*first, *self.arguments)
        try:
            inspect.signature(function).bind(*arguments, **self.keywords)
        except TypeError as error:
            raise HookRLError(f"Cannot call {self.target}: {error}.") from None
        try:
            return function(*arguments, **self.keywords)
        except Exception as error:
            if isinstance(error.__cause__, ImportError):  # As gymnasium reports a missing package.
                raise HookRLError(f"Cannot call {self.target}: {error}") from error
            raise
