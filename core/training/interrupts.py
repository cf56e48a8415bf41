"""Holds back Ctrl-C and SIGTERM until training is at a point from which it can go on."""

import contextlib
import signal
import socket
import threading
import time
from types import FrameType
from typing import Any, Self

_POLL_SECONDS = 0.05


class Interrupts:
    """Notes a signal while it is entered, and raises it again on leaving. A second Ctrl-C raises.

    Python runs handlers only on the main thread, which may be waiting for a compiled program. So
    `pending` reads the wake-up socket, which the interpreter writes to at once.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._handled = 0
        self._handlers: dict[int, Any] = {}
        self._next_poll = 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._reader, self._writer = socket.socketpair()
            self._reader.setblocking(False)
            self._writer.setblocking(False)
            self._outer_socket = signal.set_wakeup_fd(
                self._writer.fileno(), warn_on_full_buffer=False
            )
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle)
            self._listening = True
        else:
            self._listening = False
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number
        self._handled += 1
        # Inside the callback's own frames, ctypes would swallow the exception.
        in_callback = frame is not None and frame.f_globals.get("__name__", "").startswith(
            __package__
        )
        if self._handled > 1 and number == signal.SIGINT and not in_callback:
            raise KeyboardInterrupt

    def pending(self) -> bool:
        """Whether a signal has come. Cheap enough for every step, on any thread."""
        if self._received is None and (now := time.monotonic()) >= self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            if self._listening:
                with contextlib.suppress(BlockingIOError):
                    caught = [n for n in self._reader.recv(64) if n in self._handlers]
                    self._received = self._received or next(iter(caught), None)
        return self._received is not None

    def __exit__(self, kind: Any, *details: Any) -> None:
        if self._listening:
            signal.set_wakeup_fd(self._outer_socket)
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            self._reader.close()
            self._writer.close()
        if self._received is not None and kind is None:
            signal.raise_signal(self._received)
