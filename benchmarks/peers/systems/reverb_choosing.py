"""Reverb at its best where items leave by priority or by use, each one packed in one column."""

from importlib.metadata import version

import numpy as np
import reverb
import tensorflow as tf

from ..case import BATCH_SIZE, require, resident_bytes
from ..children import child
from ..choosing import ROW_BYTES, Drained, Rows
from . import reverb as plain
from .reverb_server import TABLE

_CHUNKS = {"evict": 64, "heap": 64, "uses": 8}  # the fastest of 1, 8 and 64 rows


class _Filled(plain.Learner):
    is_rising = False

    def fill(self) -> None:
        job = self.job
        own = {"chunk": _CHUNKS[job.case]}
        self.settings = self.facts["settings"] = plain.READING | own | job.options
        server = self.enter_context(child("systems.reverb_server", job.items, job.case))
        self.address = f"127.0.0.1:{int(server.stdout.readline())}"
        self.client = reverb.Client(self.address)
        self.rows = Rows(job.items)
        # Only this writer takes a priority for each item.
        chunk = self.settings["chunk"]
        self._writer = self.client.trajectory_writer(chunk, validate_items=False)
        self._writer.configure((0,), num_keep_alive_refs=chunk, max_chunk_length=chunk)
        empty_bytes = resident_bytes(server.pid)
        self.refill()
        self.note_fill(self.table().current_size, resident_bytes(server.pid) - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("dm-reverb", "tensorflow")}
        self.facts["checks_itself"] = True

    def refill(self) -> None:
        lacking = self.job.items - self.table().current_size
        for done in range(0, lacking, BATCH_SIZE):
            self.insert(min(lacking - done, BATCH_SIZE))
        self._writer.flush()

    def insert(self, count: int) -> None:
        numbers, priorities = self.rows.next(count, self.is_rising)
        rows = np.repeat(numbers[:, None], ROW_BYTES // 8, axis=1).view(np.uint8)
        writer = self._writer
        for row, priority in zip(rows, priorities.tolist(), strict=True):
            writer.append([row])
            writer.create_item(TABLE, priority, writer.history[0][-1])
        writer.flush(self.settings["backlog"])


class Evicting(_Filled):
    is_rising = True

    def prepare(self) -> None:
        self.fill()

    def step(self) -> int:
        self.insert(BATCH_SIZE)
        return 1

    def settle(self) -> None:
        self._writer.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        stored = self.table().rate_limiter_info.insert_stats.completed
        require(stored == self.rows.made, f"{self.rows.made} rows gave {stored} items")
        return {}


class Used(_Filled, Drained):
    def prepare(self) -> None:
        self.fill()
        items = getattr(reverb, self.settings["dataset"])(
            self.address,
            TABLE,
            tf.uint8,
            tf.TensorShape([ROW_BYTES]),
            max_in_flight_samples_per_worker=self.settings["in_flight"],
            num_workers_per_iterator=self.settings["workers"],
        )
        self._read(items.batch, BATCH_SIZE)
        self.wear_in()

    def step(self) -> int:
        self._sample = next(self._batches)
        self._data = np.asarray(memoryview(self._sample.data))
        if self.job.case == "uses":
            self._update(self._sample)
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        uses = set(self._sample.info.times_sampled.numpy())
        require(uses == ({1, 2} if self.job.case == "uses" else {1}), f"the uses are {uses}")
        return {}


CASES = {"evict": Evicting, "heap": Used, "uses": Used}
