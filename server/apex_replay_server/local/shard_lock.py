"""Lets a Local's calls run one at a time, whichever threads and signal handlers make them."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from apex_replay_proto.errors import InvalidInput
from apex_replay_server.local.signals import run_uninterrupted

Result = TypeVar("Result")

OTHER_PROCESS = (
    "a Local lives in the process that made it, and neither it nor its clients can be used in "
    "another. To share a table between processes, start an apex_replay_server.Server, and give "
    "the clients its address."
)


class ShardLock:
    """Owns the lock, and the functions that wait to run between calls. Any thread may use it."""

    def __init__(self) -> None:
        self.is_closed = False
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._postponed: deque[Callable[[], None]] = deque()
        # The thread that is in `exclusively`, and the one that is in `briefly`; or 0.
        self._exclusive_thread = self._brief_thread = 0

    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def is_mid_call(self) -> bool:
        return self._brief_thread == threading.get_ident()

    def postpone(self, function: Callable[[], None]) -> None:
        self._postponed.append(function)

    def exclusively(self, function: Callable[[], Result]) -> Result:
        """For work that must not be cut short. It may make further calls of this method."""
        thread = threading.get_ident()
        if self._exclusive_thread == thread:
            return function()
        if self.is_forked():  # first, since the lock may have been taken at the fork
            raise InvalidInput(OTHER_PROCESS)
        if self._brief_thread == thread:
            raise self._refusal()

        def run() -> Result:
            with self._lock:
                if self.is_closed:
                    raise self._refusal()
                self._exclusive_thread = thread
                try:
                    return function()
                finally:
                    self._exclusive_thread = 0

        self._run_postponed()
        return run_uninterrupted(run)

    def briefly(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For work that is safe to cut short anywhere. It spares the cost of holding signals back.

        A signal handler that interrupts it may make no call, but may postpone one.
        """
        if self._brief_thread and self.is_mid_call():
            raise self._refusal()
        if self._postponed:
            self._run_postponed()
        try:
            with self._lock:
                if self.is_closed:
                    raise self._refusal()
                try:
                    self._brief_thread = threading.get_ident()
                    return function(*arguments)
                finally:
                    self._brief_thread = 0
        finally:
            if self._postponed:
                self._run_postponed()

    def _run_postponed(self) -> None:
        while self._postponed:
            try:
                function = self._postponed.popleft()
            except IndexError:  # another thread has taken it
                return
            function()

    def _refusal(self) -> InvalidInput:
        if self.is_closed:
            return InvalidInput("this Local is closed; make a new one")
        return InvalidInput(
            "a signal handler has called this Local in the middle of a draw or an update; only "
            "close() may be called there"
        )
