"""Registers a C function with XLA, through C++ symbols that TensorFlow does not promise."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

_GLOBAL = "_ZN3xla24CustomCallTargetRegistry6GlobalEv"
_REGISTER = "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt"
_LIBCXX_STRING = "3__112basic_stringIcNS{0}_11char_traitsIcEENS{0}_9allocatorIcEEE"


class _LibstdcxxString(ctypes.Structure):
    """libstdc++'s C++11 `std::string`, for reading only."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


def libstdcxx_string(text: str) -> Any:
    return _LibstdcxxString(text.encode(), len(text))


def libcxx_string(text: str, library: str = "libc++.1.dylib") -> Any:
    """libc++ fills it itself, as its layout differs between processors. Zeros are empty in all."""
    string = (ctypes.c_size_t * 3)()
    assign = ctypes.CDLL(library)[f"_ZNSt{_LIBCXX_STRING.format('')}6assignEPKcm"]
    assign.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]
    assign(ctypes.byref(string), text.encode(), len(text))
    return string


class Build(NamedTuple):
    """What differs between TensorFlow's wheels. That for Windows exports neither symbol."""

    library: str
    register: str
    string: Callable[[str], Any]


BUILDS = {
    "linux": Build(
        "libtensorflow_cc.so.2",
        f"{_REGISTER}7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPvS8_",
        libstdcxx_string,
    ),
    "darwin": Build(
        "libtensorflow_cc.2.dylib", f"{_REGISTER}{_LIBCXX_STRING.format(1)}EPvS9_", libcxx_string
    ),
}


def register(name: str, target: Any) -> None:
    build = BUILDS[sys.platform]
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / build.library))
    registry, add = library[_GLOBAL], library[build.register]
    registry.restype = ctypes.c_void_p
    add.argtypes, add.restype = [ctypes.c_void_p] * 4, None
    symbol, platform = build.string(name), build.string("Host")
    add(registry(), ctypes.byref(symbol), target, ctypes.byref(platform))
