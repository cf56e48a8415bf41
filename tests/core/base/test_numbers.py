import pytest

from hookrl.core.base.text import format_return


@pytest.mark.parametrize(
    ("value", "beside", "text"),
    [(0.9612, 0, "0.961"), (-8.816, 0, "-8.82"), (487.26, 0, "487.3"), (0.04, -250, "0.0")],
)
def test_a_small_return_keeps_its_digits(value, beside, text):
    assert format_return(value, beside) == text
