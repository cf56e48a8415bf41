"""A gated recurrent unit (Cho et al. 2014) as the memory."""

from typing import Any, ClassVar

import keras

from hookrl import Extension, hookimpl


class GRU(Extension):
    """Gives the actor and the critics a GRU of `model.lstm_cell_size` units."""

    name = "gru"
    algorithm_defaults: ClassVar = {"model.use_lstm": True}

    @hookimpl
    def make_memory(self, config: Any) -> Any:
        return keras.layers.GRUCell(config.model.lstm_cell_size)
