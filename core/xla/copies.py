"""Runs a graph on copies of its variables. XLA locks the variables of a program while it runs."""

from typing import Any

import tensorflow as tf

from hookrl.core.xla.compiling import Compiled


class Copies:
    """Those of the graph that was last given to `use_in`."""

    def __init__(self) -> None:
        self._refresh = Compiled(lambda: None, eager=True, jit=False)

    def use_in(self, graph: Any) -> Any:
        pairs = [
            (tf.Variable(each.read_value(), trainable=False), each) for each in graph.variables
        ]
        handles = {id(original.handle): copy.handle for copy, original in pairs}
        graph.set_external_captures([handles.get(id(x), x) for x in graph.captured_inputs])
        graph.copies = pairs  # A graph holds its variables only weakly.

        def refresh() -> None:
            for copy, original in pairs:
                copy.assign(original)

        self._refresh = Compiled(refresh, eager=False, jit=False)
        return graph

    def refresh(self) -> None:
        self._refresh()
