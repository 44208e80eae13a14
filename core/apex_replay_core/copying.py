"""Large copies and decodes on several threads, since one core cannot use all of the memory's speed.

The threads last for one call, so there is none to stop at a fork or at the end of the program.
"""

import _thread
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable

# For less than this each, starting a thread would take much of what it saves.
_THREAD_BYTES = 4 << 20
# More would only wait for the memory, and take cores from the learner's other work.
_MOST_THREADS = 4
# With several parts for each, a thread that starts late or loses its core just takes fewer.
_PARTS_PER_THREAD = 4
_MIN_PART_BYTES = 3 << 19  # the kernels let go of the GIL only for work of over 1 MiB

_Parts = list[functools.partial[None]]


def is_worth_threads(size_bytes: int) -> bool:
    return size_bytes >= 2 * _THREAD_BYTES


def in_parts(work: Callable[[slice], None], rows: int, size_bytes: int) -> None:
    """Calls `work` with slices that cover the rows, perhaps at once. It should let go of the GIL.

    When this returns or raises, no call is under way, unless Ctrl-C has ended the wait for one.
    """
    threads = min(size_bytes // _THREAD_BYTES, rows, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, _cores())) < 2:
        work(slice(0, rows))
        return
    count = min(threads * _PARTS_PER_THREAD, size_bytes // _MIN_PART_BYTES, rows)
    edges = [rows * number // count for number in range(count + 1)]
    # Only the parts refer to `work`, so a thread that outlasts this call holds none of its memory.
    parts = [functools.partial(work, slice(*ends)) for ends in itertools.pairwise(edges)]
    errors: list[BaseException] = []
    locks = [threading.Lock() for _ in range(threads - 1)]
    try:
        for busy in locks:
            # The system may have no more threads, or Python may be shutting down.
            with contextlib.suppress(RuntimeError):
                # Unlike `Thread.start`, this does not wait until the thread has a core.
                _thread.start_new_thread(_help, (parts, busy, errors))
        _run_all(parts)
    finally:
        parts.clear()
        for busy in locks:
            with busy:  # a thread that gets it only after this finds no part
                pass
    if errors:
        raise errors[0]


def _run_all(parts: _Parts) -> None:
    while True:
        try:
            part = parts.pop()
        except IndexError:  # a test for an empty list could be outdated by the time of `pop`
            return
        part()


def _help(parts: _Parts, busy: _thread.LockType, errors: list[BaseException]) -> None:
    with busy:
        try:
            _run_all(parts)
        except BaseException as error:
            errors.append(error)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
