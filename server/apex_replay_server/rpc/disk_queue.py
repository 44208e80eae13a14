"""Runs DiskWork with its own code on the event loop, and its disk calls on another thread.

Work that has begun always runs to its end, even if its caller has gone or given up. Otherwise a
record could be in the log while its items were not in the table.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from apex_replay_core.errors import ReplayError
from apex_replay_server.shard.operation import GivesUp, Stalled
from apex_replay_server.storage.disk_work import DiskCall, DiskWork, MustRestart, Result, attempt

log = logging.getLogger("apex_replay_server")


class _Job(NamedTuple):
    work: DiskWork[Any]
    outcome: asyncio.Future[Any]
    gives_up: GivesUp
    is_bulk: bool


class DiskQueue:
    """Owns a queue of work, which it runs one piece at a time, and a thread for the disk calls.

    Only the event loop uses it, with no lock. The thread takes calls from a thread-safe queue, and
    hands each result back to the loop.
    """

    def __init__(
        self,
        name: str,
        stall_s: float,
        on_stall_change: Callable[[bool], None],
        progress: Callable[[], int] | None = None,
    ) -> None:
        """A call has stalled once it has gone `stall_s` with no change in `progress`."""
        self._progress = progress or (lambda: 0)
        self._last_progress = 0
        self.is_stalled = False
        self._stall_s = stall_s
        self._on_stall_change = on_stall_change
        self._loop = asyncio.get_running_loop()
        self._waiting = deque[_Job]()
        self._current: _Job | None = None  # it is waiting for a disk call
        self._called_at = 0.0
        self._has_timer = False
        self._calls = queue.SimpleQueue[DiskCall]()
        threading.Thread(target=self._make_calls, name=name, daemon=True).start()

    @property
    def call_age_s(self) -> float:
        """How long the disk call that is under way has taken, or 0 if there is none."""
        return self._loop.time() - self._called_at if self._current else 0.0

    def run(
        self, work: DiskWork[Result], gives_up: GivesUp, is_bulk: bool = False
    ) -> asyncio.Future[Result]:
        """The work's result, or Stalled. Cancelling it withdraws work that has not begun.

        Other work goes ahead of bulk work, so that a flood of inserts holds up no draw or save.
        """
        job = _Job(work, self._loop.create_future(), gives_up, is_bulk)
        if self.is_stalled and gives_up != "never":
            job.outcome.set_exception(Stalled())
            return job.outcome
        if is_bulk:
            self._waiting.append(job)
        else:
            ahead = list(itertools.takewhile(lambda other: not other.is_bulk, self._waiting))
            self._waiting.insert(len(ahead), job)
        self._start_waiting()
        return job.outcome

    def _start_waiting(self) -> None:
        while self._waiting and self._current is None:
            if not (job := self._waiting.popleft()).outcome.done():
                self._advance(job, None, None)

    def _advance(self, job: _Job, result: object, error: Exception | None) -> None:
        """Runs the job up to its next disk call, or to its end."""
        try:
            call = job.work.throw(error) if error else job.work.send(result)
        except StopIteration as stop:
            if not job.outcome.done():
                job.outcome.set_result(stop.value)
        except MustRestart as failure:
            log.critical("%s; this shard ends, to be restored from its data directory", failure)
            os._exit(1)  # with nothing more written
        except Exception as failure:
            if not job.outcome.done():
                job.outcome.set_exception(failure)
            elif not isinstance(failure, ReplayError):  # a bug, which no caller is left to report
                context = {"message": "work on the disk failed", "exception": failure}
                self._loop.call_exception_handler(context)
        else:
            self._current = job
            self._called_at = self._loop.time()
            self._last_progress = self._progress()
            self._calls.put(call)
            self._set_timer()

    def _make_calls(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while True:
                self._loop.call_soon_threadsafe(self._on_return, *attempt(self._calls.get()))

    def _on_return(self, result: object, error: Exception | None) -> None:
        job = self._current
        assert job is not None
        self._current = None
        if self.is_stalled:
            self.is_stalled = False
            self._on_stall_change(False)
        self._advance(job, result, error)
        self._start_waiting()

    def _set_timer(self) -> None:
        """One timer serves all calls, since a timer for each would slow inserts."""
        if not self._has_timer:
            self._has_timer = True
            self._loop.call_at(self._called_at + self._stall_s, self._on_timer, self._called_at)

    def _on_timer(self, called_at: float) -> None:
        self._has_timer = False
        if self._current is None:
            return
        if called_at == self._called_at and self._progress() != self._last_progress:
            self._called_at = self._loop.time()
            self._last_progress = self._progress()
        if called_at != self._called_at:
            self._set_timer()
            return
        self.is_stalled = True
        self._on_stall_change(True)
        leaving = [job for job in self._waiting if job.gives_up != "never"]
        self._waiting = deque(job for job in self._waiting if job.gives_up == "never")
        if self._current.gives_up == "always":
            leaving.append(self._current)
        for job in leaving:
            if not job.outcome.done():
                job.outcome.set_exception(Stalled())
