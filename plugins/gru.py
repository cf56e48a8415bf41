"""A gated recurrent unit (Cho et al. 2014) as the memory."""

from typing import Any, ClassVar

import keras

from hookrl import Extension, hookimpl


class GRU(Extension):
    """Gives the actor and the critics a GRU of `model.lstm_cell_size` units."""

    name = "gru"
    # It learns to hold something only for about as long as a sequence.
    algorithm_defaults: ClassVar = {"model.use_lstm": True, "model.max_seq_len": 64}

    @hookimpl
    def make_memory(self, config: Any) -> Any:
        return keras.layers.GRUCell(config.model.lstm_cell_size)
