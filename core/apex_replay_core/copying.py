"""Large copies and decodes on several threads, since one core cannot use all of the memory's speed.

The threads last for one call, so there is none to stop at a fork or at the end of the program.
"""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable

# For less than this each, starting a thread would take much of what it saves.
_THREAD_BYTES = 4 << 20
# More would only wait for the memory, and take cores from the learner's other work.
_MOST_THREADS = 4
# With several parts for each, a thread that starts late or loses its core just takes fewer.
_PARTS_PER_THREAD = 8
_MIN_PART_BYTES = 3 << 19  # the kernels let go of the GIL only for work of over 1 MiB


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
    parts = [slice(rows * n // count, rows * (n + 1) // count) for n in reversed(range(count))]
    errors: list[BaseException] = []

    def take_parts() -> None:
        while True:
            try:
                part = parts.pop()
            except IndexError:
                return
            work(part)

    def help_out(busy: _thread.LockType) -> None:
        with busy:
            try:
                take_parts()
            except BaseException as error:
                errors.append(error)

    locks = [threading.Lock() for _ in range(threads - 1)]
    try:
        for busy in locks:
            # The system may have no more threads, or Python may be shutting down.
            with contextlib.suppress(RuntimeError):
                # Unlike `Thread.start`, this does not wait until the thread has a core.
                _thread.start_new_thread(help_out, (busy,))
        take_parts()
    finally:
        parts.clear()
        for busy in locks:
            with busy:  # a thread that gets it only after this finds no part
                pass
    if errors:
        raise errors[0]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
