"""How PyYAML reads a config: scalars stay text, as the config knows their types."""

import re
from typing import Any

import yaml

from hookrl.core.base.typed_text import Bare
from hookrl.core.config.limits import CONFIG_DEPTH, CONFIG_VALUES


class MappingWithLines(dict[str, Any]):
    """A mapping, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


def _refusal(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


class TextLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, and a file beyond the limits while it is being parsed."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0

    def _count(self, values: int, where: Any) -> None:
        self._values += values
        if self._values > CONFIG_VALUES.most:
            raise _refusal(f"it has over {CONFIG_VALUES.most:,} values", where)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._count(1, event)
        if self._depth > CONFIG_DEPTH.most:
            raise _refusal(f"it is nested deeper than {CONFIG_DEPTH.most} levels", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_any(self, node: Any) -> Any:
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise _refusal(f"the tag {node.tag} is not supported", node)
        if isinstance(node, yaml.MappingNode):
            return self._construct_table(node)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if node.tag.endswith(":null"):
            return None
        return node.value if node.style else Bare(node.value)

    def _construct_table(self, node: Any) -> MappingWithLines:
        table, own = MappingWithLines(), set()
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be text", key)
            value = self.construct_object(value_node, deep=True)
            if key.value == "<<" and isinstance(value, MappingWithLines):
                self._count(len(value), key)
                for name in [name for name in value if name not in own]:
                    table[name], table.lines[name] = value[name], value.lines[name]
            elif key.value in own:
                raise _refusal(f"the key {key.value} is given twice", key)
            else:
                own.add(key.value)
                table[key.value], table.lines[key.value] = value, key.start_mark.line + 1
        return table


def _without_quotes(dumper: Any, text: Bare) -> Any:
    tag = dumper.resolve(yaml.ScalarNode, text, (True, False))
    return dumper.represent_scalar(tag, str(text))


yaml.SafeDumper.add_representer(Bare, _without_quotes)
# One constructor for every tag, in place of those that turn text into numbers and dates.
TextLoader.yaml_constructors = {None: TextLoader.construct_any}
