"""Memory straight from the operating system: zeroed, and resident only where it is written."""

import contextlib
import mmap
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from apex_replay_core.arrays import Array

HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1 and later; the mmap module has no name for it
_SMALL_REGION_BYTES = 128 << 10


def allocate(size_bytes: int, huge_pages: bool) -> mmap.mmap:
    """Maps zeroed memory, with huge pages or small ones.

    Draws read all over the memory, so with small pages nearly every read misses the TLB.
    A huge page, though, takes 2 MiB from its first write on.
    """
    if size_bytes > HUGE_PAGE_BYTES:
        size_bytes += -size_bytes % HUGE_PAGE_BYTES
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    _set_page_size(memory, 0, size_bytes, huge_pages)
    return memory


class SparseArray:
    """A zeroed array that may be far longer than the part of it that is in use.

    It owns its mapping, and has no lock.
    """

    def __init__(self, count: int, dtype: DTypeLike) -> None:
        self._allocate(count, dtype)

    def _allocate(self, count: int, dtype: DTypeLike) -> None:
        self._memory = allocate(count * np.dtype(dtype).itemsize, huge_pages=False)
        self.values: Array = np.frombuffer(self._memory, dtype, count)
        self._huge_regions: set[int] = set()  # by their first entry

    def resize(self, count: int, old: Sequence[range], new: Sequence[range]) -> None:
        """Changes the length, and moves the values of the `old` entries to the `new` ones."""
        values = self.values
        self._allocate(count, values.dtype)
        for source, target in matching(old, new):
            if values[source].view(np.uint8).any():
                self.values[target] = values[source]

    def keep_only(self, used: Sequence[range], region: range | None = None) -> None:
        """Returns the unused pages of a region to the system, and fits the page size to the rest.

        `used` counts from the start of the region, which by default is the whole array. Each of the
        region's other entries either keeps its value or becomes 0.
        """
        region = region or range(len(self.values))
        size = self.values.itemsize
        if len(region) * size < _SMALL_REGION_BYTES:
            return
        start, stop = region.start * size, region.stop * size
        spans = sorted((start + run.start * size, start + run.stop * size) for run in used)
        is_huge = self._choose_page_size(region, spans)
        page_bytes = HUGE_PAGE_BYTES if is_huge else mmap.PAGESIZE
        edges = [start, *(edge for span in spans for edge in span), stop]
        for gap_start, gap_stop in zip(edges[::2], edges[1::2], strict=True):
            first = self._round_up(gap_start, page_bytes)
            last = self._round_down(gap_stop, page_bytes)
            if sys.platform != "win32":
                _advise(self._memory, mmap.MADV_DONTNEED, first, last)

    def _choose_page_size(self, region: range, spans: list[tuple[int, int]]) -> bool:
        """Returns True for huge pages. Two thresholds keep it from changing back and forth."""
        was_huge = region.start in self._huge_regions
        size = self.values.itemsize
        used_bytes = sum(stop - start for start, stop in spans)
        # Below these sizes, the partly used pages at its ends would outweigh the array.
        is_huge = used_bytes >= (HUGE_PAGE_BYTES * 3 // 4 if was_huge else HUGE_PAGE_BYTES)
        if is_huge != was_huge:
            self._huge_regions ^= {region.start}
            start = self._round_down(region.start * size, mmap.PAGESIZE)
            _set_page_size(self._memory, start, region.stop * size, is_huge)
            for start, stop in spans if is_huge and sys.platform == "linux" else ():
                # The pages that are already written would otherwise stay small.
                first = max(self._round_down(start, HUGE_PAGE_BYTES), 0)
                _advise(self._memory, _MADV_COLLAPSE, first, self._round_up(stop, HUGE_PAGE_BYTES))
        return is_huge

    def _round_down(self, offset: int, page_bytes: int) -> int:
        address: int = self.values.ctypes.data
        return offset - (address + offset) % page_bytes

    def _round_up(self, offset: int, page_bytes: int) -> int:
        return self._round_down(offset + page_bytes - 1, page_bytes)


def matching(old: Sequence[range], new: Sequence[range]) -> Iterator[tuple[slice, slice]]:
    """Cuts two lists of runs, which have as many entries, into pairs of one length."""
    sources, targets = [run for run in old if run], [run for run in new if run]
    while sources:
        count = min(len(sources[0]), len(targets[0]))
        source, target = sources[0][:count], targets[0][:count]
        yield slice(source.start, source.stop), slice(target.start, target.stop)
        sources = [run for run in (sources[0][count:], *sources[1:]) if run]
        targets = [run for run in (targets[0][count:], *targets[1:]) if run]


def _set_page_size(memory: mmap.mmap, start: int, stop: int, huge_pages: bool) -> None:
    if sys.platform == "linux":
        _advise(memory, mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE, start, stop)


def _advise(memory: mmap.mmap, advice: int, start: int, stop: int) -> None:
    if sys.platform != "win32" and start < stop:
        with contextlib.suppress(OSError):  # the kernel is free to refuse advice
            memory.madvise(advice, start, stop - start)
