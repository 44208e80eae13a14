"""What `Client.info` returns."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from apex_replay._table_view import ShardView, TableView
from apex_replay_core import pace
from apex_replay_core.codec.nest import BYTES, OBJECTS, TEXT
from apex_replay_core.codec.schema import Schema
from apex_replay_core.health import reasons
from apex_replay_proto.v1 import replay_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class _Counts:
    size: int
    size_bytes: int
    disk_bytes: int
    inserted: int
    sampled: int
    trimmed: int
    stale_updates: int
    refusals: int
    total_sample_age_s: float
    mass: float
    max_priority: float
    episodes: int = 0
    deleted: int = 0
    cold_bytes: int = 0
    used_up: int = 0
    written: int = 0
    stale_writes: int = 0


@dataclass(frozen=True, kw_only=True)
class ShardInfo(_Counts):
    """One shard's part of a table: see TableInfo. The numbers of a shard that is down are 0.

    Attributes:
        address: where this client reaches it.
        up: whether it answered.
        kernels: "c", or "numpy" if it runs on the slower ones.
        resident_bytes: the memory of its process, for all tables.
        cpu_s: the processor time that its process has used.
        disk_problem: why its data directory last failed to write or to read, or "".
    """

    address: str
    up: bool
    kernels: str
    resident_bytes: int
    cpu_s: float
    disk_problem: str


@dataclass(frozen=True, kw_only=True)
class TableInfo(_Counts):
    """A table, over the shards that are up. Counters count from the start or the last clear().

    Attributes:
        size: the live items.
        size_bytes: their stored size, after sharing and compression.
        cold_bytes: the part of that which is not in memory, in a table with max_disk_bytes.
        disk_bytes: what they take in the data directory, or 0 if there is none.
        capacity: the size that a trim leaves.
        min_size: the size from which batches are drawn.
        ready: whether that size is reached.
        samples_per_insert: the ratio that the table keeps, if any.
        waiting: the side that is waiting for the other, if any.
        waiting_for: what each waiting learner lacks, in words; the longest wait first.
        leaving: the rules by which items leave and how many have, in words.
        inserted, sampled, trimmed, deleted: counts of items.
        used_up: items that left after max_uses draws. They are not among the trimmed or deleted.
        written, stale_writes: keys in writes whose items were live, and gone, since the start.
        stale_updates: keys in updates whose items were gone.
        refusals: requests that were refused as invalid.
        total_sample_age_s: the sum, over sampled items, of their age when drawn.
        mass: the total mass of the live items.
        max_priority: their highest priority, or 0 if there are none.
        episodes: in a table of steps, the episodes that have a live one.
        shards: each shard's part.
        fields: the dtype and the shape of each, by its name, as in "obs.pixels". The dtype of text
            is `str`, of bytes `bytes` and of Objects `object`. A Ragged has None for its length.
        options: the table's, by the names that `serve` has for them, with the defaults filled in.
    """

    capacity: int
    min_size: int
    ready: bool
    samples_per_insert: float | None
    waiting: Literal["actors", "learners"] | None
    shards: tuple[ShardInfo, ...]
    fields: dict[str, tuple[np.dtype[Any], tuple[int | None, ...]]] = field(
        hash=False, default_factory=dict
    )
    options: dict[str, Any] = field(hash=False, default_factory=dict)
    waiting_for: tuple[str, ...] = ()
    leaving: str = ""


_DTYPES: dict[int, type] = {TEXT: str, BYTES: bytes, OBJECTS: object}
_COUNTS = tuple(_Counts.__dataclass_fields__)


def table_info(view: TableView[ShardView], answered: Collection[ShardView]) -> TableInfo:
    shards = []
    for shard in view.shards:
        said = shard.description if shard in answered else pb.DescribeResponse()
        shards.append(
            ShardInfo(
                address=shard.location,
                up=shard in answered,
                kernels=said.kernels,
                resident_bytes=said.resident_bytes,
                cpu_s=said.cpu_s,
                disk_problem=said.stats.disk_problem,
                **{name: getattr(said.stats, name) for name in _COUNTS},
            )
        )
    totals = {name: sum(getattr(shard, name) for shard in shards) for name in _COUNTS}
    totals["max_priority"] = max(shard.max_priority for shard in shards)
    settings = view.settings
    stats = [shard.description.stats for shard in answered]
    waiting = pace.waiting(settings, stats)
    heard = (wait for shard in answered for wait in shard.description.waits)
    waits = reasons.notable_waits(heard, waiting)
    return TableInfo(
        capacity=settings.capacity,
        min_size=settings.min_size,
        ready=totals["size"] >= max(settings.min_size, 1),
        samples_per_insert=settings.samples_per_insert or None,
        waiting=waiting or ("learners" if waits else None),
        waiting_for=tuple(wait.reason for wait in waits),
        leaving=reasons.leaving(settings, stats),
        shards=tuple(shards),
        fields=_fields(view.schema) if view.schema else {},
        options=_options(settings, sum(shard.description.max_bytes for shard in answered)),
        **totals,
    )


def _fields(schema: Schema) -> dict[str, tuple[np.dtype[Any], tuple[int | None, ...]]]:
    by_path = {each.path: each for each in schema.fields}
    found = dict[str, Any]()
    for own in map(by_path.__getitem__, schema.nest.paths_in_key_order()):
        if not (variable := own.variable):
            found[own.name] = own.dtype, own.shape
        elif variable.dtype:
            found[own.name] = np.dtype(variable.dtype), (*own.shape, None, *variable.shape)
        else:
            found[own.name] = np.dtype(_DTYPES[variable.kind]), own.shape
    return found


def _options(settings: pb.TableSettings, max_bytes: int) -> dict[str, Any]:
    options = {name: getattr(settings, name) for name in settings.DESCRIPTOR.fields_by_name}
    options["max_bytes"] = max_bytes
    options["evict"] = settings.evict or "oldest"
    options["writable"] = list(settings.writable)
    for name in (
        "priority_clip",
        "samples_per_insert",
        "ratio_tolerance",
        "max_bytes",
        "max_disk_bytes",
        "max_uses",
        "writable",
    ):
        options[name] = options[name] or None  # 0 stands for none
    return options
