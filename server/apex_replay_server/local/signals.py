"""Holds signal handlers back while a table changes.

Python runs a handler between any two calls. One that raises, as Ctrl-C's does, would leave half an
insert or trim behind, and a notebook's user would go on to draw wrong items from it.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

# Those with which programs are interrupted, timed out or told to save.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def run_uninterrupted(function: Callable[[], Result]) -> Result:
    """Runs a function, and then the handlers of any signals that have arrived meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs handlers
        return function()
    handlers: dict[int, Any] = {n: h for n in _SIGNALS if callable(h := signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    is_over = False

    def hold(number: int, frame: FrameType | None) -> None:
        if is_over:  # another handler has raised before this one was put back
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, hold)
        return function()
    finally:
        is_over = True
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            _run_handlers(handlers, arrived)


def _run_handlers(handlers: dict[int, Any], arrived: dict[int, FrameType | None]) -> None:
    """All of them, even if one raises."""
    if arrived:
        number, frame = arrived.popitem()
        try:
            handlers[number](number, frame)
        finally:
            _run_handlers(handlers, arrived)
