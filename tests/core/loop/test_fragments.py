import tensorflow as tf

from hookrl.core.batch.schema import FLOAT
from hookrl.core.loop.backlog import FragmentLayout
from hookrl.core.loop.schedule import Step


def test_a_step_comes_back_as_it_was_written_even_with_a_column_called_live():
    layout = FragmentLayout({"live": FLOAT})
    matrices = [tf.Variable(matrix) for matrix in layout.zeros(3, 2)]
    written = Step({"live": tf.constant([0.5, 7.0])}, tf.constant([False, True]))
    layout.write(matrices, tf.constant(1), written)

    columns, live = layout.step(matrices, tf.constant(1))
    assert columns["live"].numpy().tolist() == [0.5, 7.0]
    assert live.numpy().tolist() == [False, True]
    assert not layout.step(matrices, tf.constant(2)).live.numpy().any()
