import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hookrl.core.base.text import decoded

WESTERN = st.text("abc 123,;\näöüé€°µ£", max_size=40)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@given(WESTERN)
@example("episode\nBär\nBör\n")
@example("Ä,Ö\nÜ,ß\n")
def test_text_comes_back_as_it_was_written(encoding, text):
    assert decoded(text.encode(encoding)) == text


def test_utf_8_that_is_also_windows_1252_is_utf_8():
    assert decoded("r\n−3\n".encode()) == "r\n−3\n"


def test_other_bytes_are_no_text():
    assert decoded(bytes(range(256))) is None
