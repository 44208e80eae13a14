"""Reverb at its best, with its server in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import reverb
import tensorflow as tf

from .. import rollouts
from ..case import BATCH_SIZE, Case, require, require_updates, resident_bytes, td_errors
from ..children import child
from ..packed import Packed
from .reverb_server import TABLE
from .reverb_writer import Writer

# Writer explains its own settings. Each table is laid out for its own case alone.
_WRITING = {"layout": "whole", "chunk": None, "history": None, "backlog": 500}
READING = _WRITING | {
    "dataset": "TimestepDataset",  # needs the layout "whole"
    "workers": 2,
    "in_flight": 4096,  # samples, for each worker
    "prefetch": 2,  # batches
    "merge": 8,  # batches whose updates share a call
    "background": True,  # whether that call is made off the loop
}
_ROLLOUTS = READING | {"form": "string", "in_flight": 256}
_SETTINGS = {
    ("learner", "tiny"): READING,
    ("learner", "vector"): READING,
    ("learner", "atari"): READING | {"dataset": "TrajectoryDataset", "in_flight": 1024, "merge": 4},
    ("actor", "tiny"): _WRITING,
    ("actor", "vector"): _WRITING,
    ("actor", "atari"): _WRITING | {"layout": "shared", "history": 32},
    ("actor64", "tiny"): _WRITING,
}


class _Served(Case):
    def serve(self) -> None:
        job = self.job
        self.settings = self.facts["settings"] = _SETTINGS[job.case, job.workload] | job.options
        server = self.enter_context(child("systems.reverb_server", job.items))
        self.packed = Packed(job.tape_folder)
        self.address = f"127.0.0.1:{int(server.stdout.readline())}"
        self.client = reverb.Client(self.address)
        self.writer = Writer(self.client, self.packed, self.settings)
        written = self.table().current_size
        empty_bytes = resident_bytes(server.pid)
        while written < job.items:
            written += self.writer.write(job.items - written)
            self.writer.flush()  # or a backlog would count as the table's memory
        self.note_fill(self.table().current_size, resident_bytes(server.pid) - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("dm-reverb", "tensorflow")}

    def table(self) -> reverb.reverb_types.TableInfo:
        return self.client.server_info()[TABLE]

    def fresh_samples(self) -> list[reverb.ReplaySample]:
        return list(self.client.sample(TABLE, BATCH_SIZE, emit_timesteps=False))


class Learner(_Served):
    def prepare(self) -> None:
        self.serve()
        items = getattr(reverb, self.settings["dataset"])(
            self.address,
            TABLE,
            tf.uint8,
            tf.TensorShape(self.writer.item_shape),
            max_in_flight_samples_per_worker=self.settings["in_flight"],
            num_workers_per_iterator=self.settings["workers"],
        )
        self._read(items.batch, BATCH_SIZE)

    def _read(self, batched, size: int) -> None:
        batches = batched(size, drop_remainder=True)
        self._batches = iter(batches.prefetch(self.settings["prefetch"]))
        self.callback(delattr, self, "_batches")  # its streams would keep the server from stopping
        self._sender = self.enter_context(ThreadPoolExecutor(1))
        self._sent = self._sender.submit(lambda: None)
        self._errors, self._updates, self._merged = td_errors(size), {}, 0

    def step(self) -> int:
        sample = next(self._batches)
        # The tensor's numpy() would copy.
        self._data = self.packed.unpack(np.asarray(memoryview(sample.data)))
        self._update(sample)
        return BATCH_SIZE

    def _update(self, sample: reverb.ReplaySample) -> None:
        keys, errors = sample.info.key.numpy().tolist(), next(self._errors).tolist()
        self._updates.update(zip(keys, errors, strict=True))
        self._merged += 1
        if self._merged == self.settings["merge"]:
            self._send()

    def settle(self) -> None:
        self._send()
        self._sent.result()

    def _send(self) -> None:
        updates, self._updates, self._merged = self._updates, {}, 0
        if self.settings["background"]:
            self._sent.result()
            self._sent = self._sender.submit(self.client.mutate_priorities, TABLE, updates)
        else:
            self.client.mutate_priorities(TABLE, updates)

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates([sample.info.priority for sample in self.fresh_samples()])
        return self.packed.checkable(self._data)


class Actor(_Served):
    """Ready-made items need no writer for each environment, so this also stands for 64."""

    def prepare(self) -> None:
        self.serve()

    def step(self) -> int:
        return self.writer.write()

    def settle(self) -> None:
        self.writer.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        stored = self.table().rate_limiter_info.insert_stats.completed - self.job.items
        require(stored == items, f"{items} steps gave {stored} items")
        samples = self.fresh_samples()
        batch = np.stack([sample.data[0].reshape(self.writer.item_shape) for sample in samples])
        return self.packed.checkable(self.packed.unpack(batch))


class Rollouts(Learner):
    """An item is one packed column, of the `form` "string" or else "array"."""

    def prepare(self) -> None:
        self.settings = self.facts["settings"] = _ROLLOUTS | self.job.options
        server = self.enter_context(child("systems.reverb_server", self.job.items))
        self.address = f"127.0.0.1:{int(server.stdout.readline())}"
        self.client = reverb.Client(self.address)
        empty_bytes, is_string = resident_bytes(server.pid), self.settings["form"] == "string"
        for number in range(self.job.items):
            packed = np.concatenate([own.view(np.int32) for own in rollouts.rollout(number)])
            self.client.insert(
                np.array(packed.tobytes(), object) if is_string else packed, {TABLE: 1}
            )
        self.note_fill(self.table().current_size, resident_bytes(server.pid) - empty_bytes)
        self.facts["checks_itself"] = True
        items = reverb.TimestepDataset(
            self.address,
            TABLE,
            tf.string if is_string else tf.int32,
            tf.TensorShape([] if is_string else [None]),
            max_in_flight_samples_per_worker=self.settings["in_flight"],
            num_workers_per_iterator=self.settings["workers"],
        )
        self._read(items.batch if is_string else items.ragged_batch, rollouts.BATCH_SIZE)

    def step(self) -> int:
        sample = next(self._batches)
        if isinstance(data := sample.data, tf.RaggedTensor):
            self._rows = np.split(
                np.asarray(memoryview(data.values)), data.row_splits.numpy()[1:-1]
            )
        else:
            self._rows = data.numpy()
        self._update(sample)
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates([sample.info.priority for sample in self.fresh_samples()])
        halves = (np.frombuffer(row, np.int32).reshape(2, -1) for row in self._rows)
        rollouts.check([(tokens, logprobs.view(np.float32)) for tokens, logprobs in halves])
        return {}


CASES = {"rollouts": Rollouts, "learner": Learner, "actor": Actor, "actor64": Actor}
