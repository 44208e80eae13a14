"""Keeps signal handlers from cutting a change of a table short, and leaves them as they are.

Python runs a handler on the main thread, between any two calls. One that raises, as Ctrl-C's does,
would leave half an insert behind, and a notebook's user would go on to draw wrong items from it.

The cheap defence is to put a handler that only takes notes in the place of Python's, for the length
of the change. But `signal.signal` also installs Python's own action in the operating system. That
changes nothing if this very action is there already, as it is in most programs. If C code has put
another there, as ROS 2 and `faulthandler.register` do, nothing is swapped. The change then runs on
a thread of its own, where Python runs no handler.
"""

import _signal  # type: ignore[import-not-found]  # `signal` without its enums, which cost 40 us here
import _thread
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.PyDLL(None).sigaction if sys.platform in ("linux", "darwin") else None
_Action = ctypes.c_char * 256  # more than any system's `struct sigaction`


def run_uninterrupted(function: Callable[[], Result]) -> Result:
    """Runs a function to its end, whatever signal handlers raise meanwhile.

    The function may run on another thread, so it must not need a lock that the caller holds.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function()
    handlers: dict[int, Handler] = {}
    for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        if _sigaction is None or _fingerprint(_action_of(number)) != _pythons_action():
            return _run_on_another_thread(function)
        handlers[number] = _signal.getsignal(number)
    return _run_with_handlers_held(function, handlers)


def _run_with_handlers_held(function: Callable[[], Result], handlers: dict[int, Handler]) -> Result:
    """Runs the function, and then the handlers of the signals that have arrived meanwhile."""
    arrived: dict[int, FrameType | None] = {}
    is_over = False

    def hold(number: int, frame: FrameType | None) -> None:
        if is_over:
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return function()
    finally:
        try:
            _put_back(handlers, hold)
        except BaseException:  # from a handler that is back already
            _put_back(handlers, hold)
            raise
        finally:
            is_over = True
            if arrived:
                _run_handlers(handlers, arrived)


def _put_back(handlers: dict[int, Handler], hold: Handler) -> None:
    """It keeps whatever a finalizer, or C code on another thread, has installed meanwhile."""
    for number, handler in handlers.items():
        if _signal.getsignal(number) is hold:
            action = _action_of(number)
            _signal.signal(number, handler)
            if _fingerprint(action) != _pythons_action():
                _set_action(number, action)


def _run_handlers(handlers: dict[int, Handler], arrived: dict[int, FrameType | None]) -> None:
    """Runs all of them, even if one raises."""
    if arrived:
        number, frame = arrived.popitem()
        try:
            handlers[number](number, frame)
        finally:
            _run_handlers(handlers, arrived)


def _run_on_another_thread(function: Callable[[], Result]) -> Result:
    """Handlers run at once. The error of one is raised when the function has ended.

    It uses bare locks, as `Thread.start` and `Thread.join` are themselves not safe to interrupt.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    is_wanted = True
    running = threading.Lock()
    unfinished = threading.Lock()
    unfinished.acquire()

    def run() -> None:
        with running:
            try:
                if is_wanted:
                    results.append(function())
            except BaseException as error:
                errors.append(error)
            # Logging enters a bare thread here, and a Local would count it as alive for ever.
            # Python 3.13 and later take it out by themselves, so they may drop this private name.
            getattr(threading, "_active", {}).pop(threading.get_ident(), None)
        unfinished.release()

    try:
        if not _start_thread(run):
            return function()
        unfinished.acquire()
    finally:
        is_wanted = False
        with running:
            pass
    if errors:
        raise errors.pop()
    return results[0]


def _start_thread(run: Callable[[], None]) -> bool:
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return False  # from Python 3.12 on, none starts while the process exits
    return True


def _action_of(number: int) -> "ctypes.Array[ctypes.c_char]":
    """What the operating system does with this signal."""
    assert _sigaction is not None
    action = _Action()
    _sigaction(number, None, action)
    return action


def _set_action(number: int, action: "ctypes.Array[ctypes.c_char]") -> None:
    assert _sigaction is not None
    _sigaction(number, action, None)


def _fingerprint(action: "ctypes.Array[ctypes.c_char]") -> bytes:
    """Its function, mask and flags. glibc leaves garbage in the unused part of the mask between."""
    raw = action.raw
    return raw[:16] + raw[136:140]


@functools.cache
def _pythons_action() -> bytes | None:
    """The fingerprint of what `signal.signal` installs, or None if that cannot be found out.

    The only way to see it is to install it. So this borrows for a moment a signal that has no
    handler, and that the process would ignore anyway.
    """
    for number in (signal.Signals["SIGURG"], signal.Signals["SIGWINCH"]):
        before = _action_of(number)
        if _signal.getsignal(number) == signal.SIG_DFL and not any(_fingerprint(before)[:8]):
            try:
                _signal.signal(number, lambda *_: None)
                return _fingerprint(_action_of(number))
            finally:
                _signal.signal(number, _signal.SIG_DFL)
                _set_action(number, before)
    return None
