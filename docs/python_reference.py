"""The pages of the Python API, from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from typing import Any

import hookrl
from hookrl.core.envs.wrappers import TrainingEnvs
from hookrl.core.ops import nests
from hookrl.core.policy.added_datasets import AddedDataset
from hookrl.core.spaces.agents import Agents

# By the end of its file's name: each page's title and names. The page of plugins has the rest.
_TOPICS = {
    "policies": (
        "Policies and teams",
        "get_policy get_extension list_policies register_policy recommend preset load Policy "
        "Team describe_agents",
    ),
    "training": (
        "Training and evaluation",
        "train resume evaluate TrainResult EvalResult Episode make_env TensorEnv HookRLError "
        "HookRLWarning",
    ),
    "experiments": ("Experiments", "sweep tune compare Comparison plot without_secrets"),
    "logs": (
        "Datasets and live systems",
        "collect read_dataset fitted_q_evaluation Live Decision",
    ),
    "replay": ("Sources of minibatches", "Source Replay Rollouts Selection Span Timeline"),
    "plugins": ("Hooks and plugins", ""),
}
# The classes that users get from hookrl, and never import or construct.
_GIVEN = {"policies": [Agents], "training": [TrainingEnvs], "plugins": [AddedDataset]}
_WIDTH = 88


def docstring(text: str) -> str:
    """With each `Args:` or `Attributes:` section as a list."""

    def as_list(section: re.Match[str]) -> str:
        entries = re.sub(r"\n {8}", " ", section[2])
        title = "Arguments" if section[1] == "Args" else section[1]
        return f"{title}:\n\n" + re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", entries)

    return re.sub(r"(?m)^(Args|Attributes):\n((?: {4}.*\n?)+)", as_list, inspect.cleandoc(text))


def annotations(function: Any) -> dict[str, str]:
    """As they are written in the source, which is shorter than their values would print."""
    if function.__code__.co_filename == "<string>":  # A dataclass has made it.
        return {}
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    nodes = {"return": definition.returns, **{each.arg: each.annotation for each in arguments}}
    return {name: ast.unparse(node).strip("'") for name, node in nodes.items() if node}


def signature(name: str, function: Any) -> str:
    function = inspect.unwrap(function)
    types, parts = annotations(function), []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
        text = stars.get(parameter.kind, "") + parameter.name
        if parameter.name in types:
            text += f": {types[parameter.name]}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}"
        if parameter.name not in ("self", "cls"):
            parts.append(text)
    result = "" if function.__name__ == "__init__" else f" -> {types['return']}"
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) > _WIDTH:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return f"```python\n{line}\n```"


def class_entry(path: str, cls: type) -> list[str]:
    parts = []
    maker = next(base for base in cls.__mro__ if "__init__" in vars(base))
    results = hookrl.TrainResult, hookrl.EvalResult, hookrl.Episode, hookrl.Comparison
    results += (hookrl.Decision,)
    is_result = cls in (*results, hookrl.Schedule)
    is_made_by_users = path.startswith("hookrl.") and not is_result
    if is_made_by_users and maker.__module__.startswith("hookrl"):
        parts.append(signature(path, vars(maker)["__init__"]))
    parts.append(docstring(cls.__doc__ or ""))
    public = {*hookrl.__all__, *hookrl.distributions.__all__}
    if bases := [base.__name__ for base in cls.__mro__[1:] if base.__name__ in public]:
        parts.append(f"It inherits from `{bases[0]}`.")
    for name, member in vars(cls).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if name.startswith("_") or not (inspect.isfunction(function) and function.__doc__):
            continue
        parts.append(f"### {cls.__name__}.{name}")
        if not isinstance(member, property):
            parts.append(signature(name, function))
        parts.append(docstring(function.__doc__))
    return parts


def alias_docstring(name: str) -> str | None:
    """It is the string that follows the alias in the source."""
    found = re.search(rf'(?m)^{name}: TypeAlias = .*\n"""(.*)"""', inspect.getsource(nests))
    return found and found[1]


def entry(path: str, thing: Any) -> list[str]:
    heading = f"## {path}"
    if text := alias_docstring(path.rpartition(".")[2]):
        return [heading, text]
    if inspect.isclass(thing):
        return [heading, *class_entry(path, thing)]
    return [heading, signature(path, thing), docstring(thing.__doc__)]


def python_pages() -> dict[str, list[str]]:
    """The parts of each page, by its name."""
    things = {name: getattr(hookrl, name) for name in hookrl.__all__}
    modules = {name: thing for name, thing in things.items() if inspect.ismodule(thing)}
    listed = {name for _, names in _TOPICS.values() for name in names.split()}
    others = sorted(things.keys() - listed - modules.keys(), key=str.lower)
    pages, rows = {}, []
    for topic, (title, own) in _TOPICS.items():
        names, parts = own.split() or others, [f"# {title}"]
        for name in names:
            parts += entry(f"hookrl.{name}", things[name])
        for cls in _GIVEN.get(topic, ()):
            heading, *rest = entry(cls.__name__, cls)
            parts += [heading, "hookrl gives you this, and you never construct it.", *rest]
        pages[f"python-{topic}"] = parts
        rows.append((title, topic, names))
    for name, module in modules.items():
        parts = pages[f"python-{name}"] = [f"# hookrl.{name}", docstring(module.__doc__ or "")]
        for member in module.__all__:
            parts += entry(f"hookrl.{name}.{member}", getattr(module, member))
        rows.append((f"`hookrl.{name}`", name, module.__all__))
    lines = [f"| [{title}](python-{page}.md) | `{'`, `'.join(x)}` |" for title, page, x in rows]
    pages["python"] = [
        "# Python API",
        "These pages have every public name. The keys of the config classes are in "
        "[Config keys](config.md), and the methods that you can write are in the "
        "[hook reference](hooks.md).",
        "\n".join(["| page | names |", "|---|---|", *lines]),
    ]
    return pages
