"""Lets a Local's calls run one at a time, whichever threads make them.

A signal handler or the garbage collector can run users' code in the middle of a call. That code may
make no call of its own, but it may postpone one.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from apex_replay_core.errors import InvalidInput
from apex_replay_server.local.signals import run_uninterrupted

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

OTHER_PROCESS = (
    "a Local lives in the process that made it, and neither it nor its clients can be used in "
    "another. To share a table between processes, start an apex_replay_server.Server, and give "
    "the clients its address."
)


class ShardLock:
    """Owns the lock, and the functions that wait to run between calls. Any thread may use it."""

    def __init__(self) -> None:
        self.is_closed = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._postponed: deque[Callable[[], None]] = deque()
        self._holding_thread = 0  # the thread that is in `exclusively`, if any
        self._calling_thread = 0  # the thread that is in a call, if any

    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def is_mid_call(self) -> bool:
        return threading.get_ident() in (self._holding_thread, self._calling_thread)

    def postpone(self, function: Callable[[], None]) -> None:
        self._postponed.append(function)

    def exclusively(self, function: Callable[[], Result]) -> Result:
        """For work that must not be cut short. The work may use `call` and `call_briefly`."""
        if self.is_forked():  # first, since the lock may have been taken at the fork
            raise InvalidInput(OTHER_PROCESS)
        if self.is_mid_call():
            raise self._refusal()

        def run() -> Result:
            with self._lock:
                self._holding_thread = threading.get_ident()
                try:
                    return function()
                finally:
                    self._holding_thread = 0

        if self._postponed:
            self._run_postponed()
        try:
            return run_uninterrupted(run)
        finally:
            if self._postponed:
                self._run_postponed()

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Runs one call on the shard, to its end."""
        if self._holding_thread == threading.get_ident():
            return self.call_briefly(function, *arguments)
        return self.exclusively(lambda: self.call_briefly(function, *arguments))

    def call_briefly(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """For a call that is safe to cut short anywhere, and so need not hold signals back."""
        thread = threading.get_ident()
        if self._calling_thread == thread:
            raise self._refusal()
        if self._postponed:
            self._run_postponed()
        try:
            with self._lock:
                if self.is_closed:
                    raise self._refusal()
                try:
                    self._calling_thread = thread
                    return function(*arguments)
                finally:
                    self._calling_thread = 0
        finally:
            if self._postponed:
                self._run_postponed()

    def _run_postponed(self) -> None:
        while self._postponed and not self.is_mid_call():
            try:
                function = self._postponed.popleft()
            except IndexError:  # another thread has taken it
                return
            function()

    def _refusal(self) -> InvalidInput:
        if self.is_closed:
            return InvalidInput("this Local is closed; make a new one")
        return InvalidInput(
            "a signal handler or a finalizer has called this Local in the middle of another call; "
            "only close() may be called there"
        )
