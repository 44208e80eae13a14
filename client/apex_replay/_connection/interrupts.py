"""Keeps Ctrl-C out of the middle of a change of state."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back the handlers of SIGINT and SIGTERM, which may raise. Not for code that waits.

    A program that is interrupted still closes its clients, and they then send what they hold.
    """
    caught: list[tuple[int, Any]] = []
    held: dict[int, Any] = {}
    number: int
    try:
        if threading.current_thread() is threading.main_thread():  # where alone handlers run
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    held[number] = handler
                    signal.signal(number, lambda *arguments: caught.append(arguments))
        yield
    finally:
        for number, handler in reversed(held.items()):
            signal.signal(number, handler)
        for number, frame in caught:
            held[number](number, frame)
