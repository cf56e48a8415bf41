"""The parts of the way to fused execution on macOS that can be run on Linux."""

import ctypes
import ctypes.util
import sys

import pytest

from hookrl.core.xla import callback

LIBCXX = ctypes.util.find_library("c++")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKRL_CACHE", str(tmp_path / "cache"))


def test_the_symbol_is_the_one_that_the_wheel_exports():
    assert callback.BUILDS["darwin"].register == (
        "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt3__112basic_stringIcNS1_11char_traitsIcEE"
        "NS1_9allocatorIcEEEEPvS9_"
    )


@pytest.mark.skipif(LIBCXX is None, reason="It needs libc++.")
@pytest.mark.parametrize("text", ["Host", "a name that is too long to lie inside the string"])
def test_libcxx_reads_the_string_that_it_has_built(text):
    symbol = "_ZNKSt3__112basic_stringIcNS_11char_traitsIcEENS_9allocatorIcEEE7compareEPKc"
    compare, string = ctypes.CDLL(LIBCXX)[symbol], callback.libcxx_string(text, LIBCXX)
    assert compare(ctypes.byref(string), text.encode()) == 0
    assert compare(ctypes.byref(string), text[:-1].encode()) > 0


@pytest.mark.parametrize(("ending", "passes"), [("pass", True), ("os._exit(139)", False)])
def test_the_child_is_asked_only_once(ending, passes, tmp_path, monkeypatch):
    marks = tmp_path / "marks"
    child = f"import os; open({str(marks)!r}, 'a').write('x'); {ending}"
    monkeypatch.setattr(callback, "_CHILD", child)
    assert [callback.passes_in_a_child() for _ in range(2)] == [passes] * 2
    assert marks.read_text() == "x"


def test_the_callback_is_never_tried_in_this_process_if_the_child_fails(monkeypatch):
    monkeypatch.setattr(callback, "_CHILD", "raise SystemExit(1)")
    monkeypatch.setattr(callback, "self_test", pytest.fail)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "failed its self-test" in callback.unavailable.__wrapped__()
    monkeypatch.setattr(sys, "platform", "win32")
    assert "needs Linux or macOS" in callback.unavailable.__wrapped__()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform not in callback.BUILDS, reason="There is no callback.")
def test_the_real_child_passes_here():
    assert callback.passes_in_a_child()
