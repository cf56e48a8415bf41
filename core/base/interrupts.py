"""Holds back Ctrl-C and SIGTERM until training can be saved, but not for ever."""

import ctypes
import dataclasses
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Whom each marked function waits for, and for how many seconds it may.
MAY_HANG: dict[CodeType, tuple[str, float]] = {}
_POLL_SECONDS = 0.05
# How long a user's code may go on after a second Ctrl-C.
_IMPATIENT_SECONDS = 1.0
# How long it then has to let go, before the process ends without a new checkpoint.
_LAST_SECONDS = 2.0
_IN_THE_CALLBACK = ("hookrl.core.xla", "hookrl.core.envs", "hookrl.core.base", "hookrl.core.runs")
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


def may_hang(
    who: str = "The environment", patience: float = 5.0
) -> Callable[[_Function], _Function]:
    """Mark a function that waits for a user's code, and that an exception may safely end.

    After SIGTERM, one call of it may take `patience` seconds.
    """

    def mark(function: _Function) -> _Function:
        MAY_HANG[function.__code__] = who, patience
        return function

    return mark


class Abandoned(BaseException):
    """Raised inside a user's code that has kept a signal waiting for too long."""


class _Wait(NamedTuple):
    """One call of a function that may hang."""

    thread: int
    frame: FrameType


def _waiting_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code not in MAY_HANG:
        frame = frame.f_back
    return frame


def _current_wait() -> _Wait | None:
    for thread, innermost in sys._current_frames().items():  # noqa: SLF001
        if frame := _waiting_frame(innermost):
            return _Wait(thread, frame)
    return None


@dataclasses.dataclass
class _FirstSignal:
    """An object of its own, so that a feed which asks for it holds on to nothing else."""

    number: int | None = None

    def has_come(self) -> bool:
        return self.number is not None


class Interrupts:
    """Notes a signal while it is entered, and raises it again on leaving.

    Python runs handlers only on the main thread, which may be waiting for a compiled program. So
    a thread reads the wake-up socket, which the interpreter writes to at once. It also ends a call
    that hangs. `last_saved` gives a sentence on what is safe.

    Attributes:
        pending: tells whether a signal has come.
        was_forced: whether a third Ctrl-C raised, wherever the program was.
    """

    def __init__(self, last_saved: Callable[[], str]) -> None:
        self._last_saved = last_saved
        self._first = _FirstSignal()
        self.pending = self._first.has_come
        self._handlers: dict[int, Any] = {}
        self._handled = 0
        self._abandoned: _Wait | None = None
        self._culprit = ""
        self._watcher: threading.Thread | None = None
        self.was_forced = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._reader, self._writer = socket.socketpair()
            self._writer.setblocking(False)
            self._outer_socket = signal.set_wakeup_fd(
                self._writer.fileno(), warn_on_full_buffer=False
            )
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle)
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._first.number = self._first.number or number
        if self._abandoned and self._abandoned.frame is _waiting_frame(frame):
            raise Abandoned
        if number == signal.SIGINT:
            self._handled += 1
        # Inside the callback's own frames, ctypes would swallow the exception.
        is_own = frame is not None and frame.f_globals.get("__package__") in _IN_THE_CALLBACK
        if self._handled > 2 and not is_own:
            self.was_forced = True
            raise KeyboardInterrupt

    def _watch(self) -> None:
        signals: list[int] = []
        wait, since = None, 0.0
        while (caught := self._next_signals(block=not signals)) is not None:
            signals += caught
            self._first.number = self._first.number or next(iter(signals), None)
            if (current := _current_wait() if signals else None) != wait:
                wait, since = current, time.monotonic()
            if wait is None or signals == [signal.SIGINT]:
                continue
            waited = time.monotonic() - since
            patience = MAY_HANG[wait.frame.f_code][1]
            if signal.SIGINT in signals[1:]:
                patience = _IMPATIENT_SECONDS
            if wait == self._abandoned and waited > _LAST_SECONDS:
                self._exit()
            elif wait != self._abandoned and waited > patience:
                self._abandon(wait)
                since = time.monotonic()

    def _next_signals(self, block: bool) -> list[int] | None:
        """`None` once the other end of the socket is shut."""
        self._reader.settimeout(None if block else _POLL_SECONDS)
        try:
            numbers = self._reader.recv(64)
        except TimeoutError:
            return []
        return [number for number in numbers if number in self._handlers] if numbers else None

    def _abandon(self, wait: _Wait) -> None:
        self._abandoned, self._culprit = wait, MAY_HANG[wait.frame.f_code][0]
        if wait.thread == threading.main_thread().ident and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(wait.thread, self._first.number or 0)  # This ends a sleep too.
        else:
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(wait.thread), ctypes.py_object(Abandoned))

    def _exit(self) -> None:
        """Unless the program has a handler of its own, and so may not want to end."""
        number = self._first.number or signal.SIGTERM
        if self._handlers[number] in _DEFAULT_HANDLERS:
            self._say_what_is_saved()
            os._exit(128 + number)

    def _say_what_is_saved(self) -> None:
        who = f"{self._culprit} did not return, and was given up. " if self._culprit else ""
        print(f"{who}{self._last_saved()}", file=sys.stderr, flush=True)

    def __exit__(self, kind: Any, *details: Any) -> bool:
        if self._watcher is not None:
            signal.set_wakeup_fd(self._outer_socket)
            self._writer.shutdown(socket.SHUT_WR)
            self._watcher.join()
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            self._reader.close()
            self._writer.close()
        self._abandoned = None
        if self._culprit or self.was_forced:
            self._say_what_is_saved()
        if self._first.number is not None and kind in (None, Abandoned):
            signal.raise_signal(self._first.number)
        return kind is Abandoned
