"""Memory straight from the operating system: zeroed, used as it is written, returned when freed."""

import contextlib
import mmap
import sys

import numpy as np

from apex_replay_proto.arrays import Array

HUGE_PAGE_BYTES = 2 << 20


def allocate(size_bytes: int) -> mmap.mmap:
    if size_bytes > HUGE_PAGE_BYTES:
        size_bytes += -size_bytes % HUGE_PAGE_BYTES
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Draws read all over the memory, so with small pages nearly every read misses the TLB.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def zeros(count: int, dtype: type[np.generic]) -> Array:
    return np.frombuffer(allocate(count * np.dtype(dtype).itemsize), dtype, count)
