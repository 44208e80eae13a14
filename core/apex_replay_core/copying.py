"""Large copies on two threads, since one core cannot use all of the memory's bandwidth."""

import os
import threading
from collections.abc import Callable

# Below this, starting a thread would take much of what it saves.
_SHARED_FROM_BYTES = 8 << 20


def in_halves(copy: Callable[[slice], None], rows: int, size_bytes: int) -> None:
    """Calls `copy` with slices that cover the rows, perhaps at once. It should let go of the GIL.

    The thread lasts for this call, so there is none to stop at a fork or at the end of the program.
    """
    if size_bytes < _SHARED_FROM_BYTES or rows < 2 or _cores() < 2:
        copy(slice(0, rows))
        return
    errors: list[BaseException] = []

    def copy_second_half() -> None:
        try:
            copy(slice(rows // 2, rows))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=copy_second_half, name="apex-replay-copy", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the system has no more threads, or Python is shutting down
        copy(slice(0, rows))
        return
    try:
        copy(slice(0, rows // 2))
    finally:
        thread.join()
    if errors:
        raise errors[0]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
