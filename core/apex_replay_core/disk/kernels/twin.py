"""The specification of read.c, which reads without the GIL."""

import os
from collections.abc import Iterator, Sequence
from io import FileIO

from apex_replay_core.arrays import Bytes, Ints

NAME = "numpy"


def read_ranges(
    paths: Sequence[str], counts: Ints, offsets: Ints, sizes: Ints, out: Bytes, progress: Ints
) -> int:
    """Fills `out` with the ranges in order, of which counts[i] are in paths[i].

    It first tells the system of them all, so that the disk can read them side by side. Returns the
    index of a file that is too short, or -1. An OSError has the file's path. progress[0] rises with
    each range, for another thread to watch.
    """
    ranges, rest = list(zip(offsets.tolist(), sizes.tolist(), strict=True)), out.data
    stops = counts.cumsum().tolist()

    def opened() -> Iterator[tuple[int, FileIO, list[tuple[int, int]]]]:
        for index, (path, start, stop) in enumerate(zip(paths, [0, *stops], stops, strict=False)):
            with FileIO(path) as file:
                yield index, file, ranges[start:stop]

    if advise := getattr(os, "posix_fadvise", None):
        for _, file, own in opened():
            for offset, size in own:
                advise(file.fileno(), offset, size, getattr(os, "POSIX_FADV_WILLNEED", 0))
                progress[0] += 1
    for index, file, own in opened():
        for offset, size in own:
            part, rest = rest[:size], rest[size:]
            try:
                file.seek(offset)
                while part and (count := file.readinto(part)):
                    part = part[count:]
            except OSError as error:
                raise OSError(error.errno, error.strerror, paths[index]) from None
            if part:
                return index
            progress[0] += 1
    return -1
