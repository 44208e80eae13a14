"""A shard on a simulated disk, and all that a crash at each of its disk calls would leave."""

import collections
import itertools
import random

from apex_replay_server.storage import column_files, column_records, log, records, state_file
from apex_replay_server.table.store import pages, piece_checksums
from simulated_disk import Disk
from stored_shard import StoredShard, insert_request


def use_small_files(monkeypatch):
    """So that a few items fill several files, slices and records."""
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    monkeypatch.setattr(records, "MIN_SKIMMED_BYTES", 100)
    monkeypatch.setattr(piece_checksums, "PIECE_BYTES", 64)
    monkeypatch.setattr(log, "RESERVE_BYTES", 100)
    monkeypatch.setattr(state_file, "MIN_REWRITE_BYTES", 100)
    monkeypatch.setattr(column_files, "MIN_FILE_BYTES", 600)
    monkeypatch.setattr(column_files, "SLICE_BYTES", 1500)
    monkeypatch.setattr(column_records, "RECORD_BYTES", 1500)
    monkeypatch.setattr(pages.mmap, "MADV_HUGEPAGE", pages.mmap.MADV_NORMAL, raising=False)


class Crashes:
    """A shard, and the disks that a crash at each step since the last look would have left."""

    share = 1  # of the steps, at which it crashes

    def __init__(self, seed, options):
        self.rng, self.options = random.Random(seed), options
        self.counts, self._left = collections.Counter(), []
        self.points = 0  # at which a crash was checked
        self.ids = itertools.count(1)
        self.start(Disk())

    def start(self, disk):
        def step(what):
            self.counts[what] += 1
            if self.share == 1 or self.rng.random() < self.share:
                self._left.append((disk.killed(), disk.unpowered(self.rng)))

        self.disk, disk.on_step = disk, step
        self.shard = StoredShard(disk, **self.options)

    def restarts(self):
        """Shards started after a kill and after a loss of power, at each step and just now."""
        self.disk.on_step("rest")
        left, self._left = self._left, []
        self.points += len(left)
        for pair in left:
            yield tuple(StoredShard(disk, **self.options) for disk in pair)

    def new_request(self, most, writer_id):
        ids = [next(self.ids) for _ in range(self.rng.randint(1, most))]
        return ids, insert_request(ids, ids, writer_id, sequence=ids[0])
