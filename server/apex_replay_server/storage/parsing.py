"""Parses the records in frames, and checks that they make sense, whoever has written them."""

import io
import itertools
from collections.abc import Collection

import numpy as np
from google.protobuf.message import DecodeError

from apex_replay_core import end_marks, keys, limits
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1.storage_pb2 import (
    Columns,
    Head,
    Items,
    LeasedItems,
    Record,
)
from apex_replay_server.storage.records import (
    Entry,
    Frame,
    keys_of,
    priorities_of,
    priority_keys,
    read_frame,
    schema_of,
)
from apex_replay_server.table.store import piece_checksums

_MAX_NUMBER = 2**63 - 2**56  # leaves room to add to any counter or key within an int64
_MAX_COLUMN_FILES = 1 << 20
_MAX_TIME_S = 2.0**40
_MAX_PRIORITY_BITS = np.float64(2 * limits.PRIORITY).view(np.uint64)


def parse(frame: Frame, kinds: Collection[str], shard_index: int) -> Entry:
    """Raises InvalidInput unless the frame holds a sensible record of one of these kinds."""
    try:
        found, record = framing.read(frame.body or b"", Record)
        if frame.is_skimmed:
            _require(record.HasField("items") and not found, "it is of the wrong kind")
            found = piece_checksums.bare_blocks(schema_of(record.items), record.pieces)
        entry = Entry(record, found)
        _require(entry.kind in kinds, "it is of the wrong kind")
        _check(entry, range(shard_index, shard_index + 1))
        if entry.kind in ("items", "leased_items") and not frame.is_skimmed:
            blocks.check(schema_of(getattr(record, entry.kind)), *found)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput("it does not parse") from None
    return entry


def writable_in(frame: Frame) -> list[str]:
    """For the frame of a `writable_file`."""
    try:
        return list(Record.FromString(frame.body or b"").head.settings.writable)
    except (DecodeError, UnicodeDecodeError):
        return []


def head_in(data: bytes, shard_index: int) -> Head | None:
    """For the bytes of a head's file. None if they are not sound."""
    try:
        return parse(read_frame(io.BytesIO(data), 0, len(data)), ["head"], shard_index).record.head
    except InvalidInput:
        return None


def check_unstored(entry: Entry) -> None:
    """Raises InvalidInput unless these items could be inserted into a table of their schema."""
    unstored = entry.record.unstored
    if end_marks.are_in(entry.blocks):
        end_marks.checked_runs(entry.blocks[0])
        return
    _require(0 < entry.items <= limits.REQUEST_ITEMS, "its number of items is out of range")
    blocks.check(Schema.from_proto(unstored.schema, tuple(unstored.key_order)), *entry.blocks)
    given = priorities_of(unstored.priorities, entry.items)
    _require(not (np.abs(given) > 2 * limits.PRIORITY).any(), "a priority is out of range")


def _check(entry: Entry, shard: range) -> None:
    record = entry.record
    match entry.kind:
        case "head":
            _check_head(record.head, shard)
        case "items":
            items = record.items
            _check_items(entry, items)
            _check_keys(np.array([items.first_key]), shard)
            _require(0 <= items.cleared_key <= items.first_key, "it comes before its clear")
            _require(items.inserted < _MAX_NUMBER, "its counter is out of range")
            _check_times(items.block_born_s, len(entry.blocks))
            _check_times(items.item_born_s, entry.items)
            if items.keys:
                _check_keys(listed := keys_of(items.keys, entry.items), shard)
                are_rising = listed[0] == items.first_key and (np.diff(listed) > 0).all()
                _require(are_rising, "its keys do not rise from its first")
        case "deleted":
            _check_keys(keys_of(record.deleted.keys), shard)
            deleted = record.deleted
            counters = (deleted.deleted, deleted.used_up, deleted.reservoir_seen)
            _require(max(counters) < _MAX_NUMBER, "its counter is out of range")
        case "columns":
            _require(len(record.columns.columns) == len(entry.blocks), "it lacks some values")
            for column, block in zip(record.columns.columns, entry.blocks, strict=True):
                _check_column(column, block, shard)
        case "leased_items":
            _check_items(entry, record.leased_items)
            _check_keys(keys_of(record.leased_items.keys, entry.items), shard)
        case "priorities":
            _check_keys(found := priority_keys(record.priorities), shard)
            _check_priorities(record.priorities.priorities, len(found))
        case "unstored":
            check_unstored(entry)
        case "writers":
            _require(len(record.writers.progress) % 24 == 0, "it has part of a writer")
            _check_keys(keys_of(record.writers.progress)[2::3], shard)
        case "leases":
            spans = [record.leases.returned_spans, *(each.spans for each in record.leases.leases)]
            _require(all(len(each) % 16 == 0 for each in spans), "it has part of a span")


def _check_head(head: Head, shard: range) -> None:
    _check_keys(np.array([head.first_key, head.next_key]), shard)
    counters = (head.inserted, head.sampled, head.stale_updates, head.refusals, head.batches)
    item_files = head.snapshot.item_files
    places = (head.start, head.synced, head.written)
    segments = [place.segment for place in places]
    records = [place.record for place in places]
    _require(
        0 <= head.cleared_key <= head.first_key <= head.next_key
        and max(*counters, head.deleted, head.used_up, head.reservoir_seen, *records) < _MAX_NUMBER
        and max(*segments, head.state_number, head.columns.first) < 10**17
        and head.columns.count < _MAX_COLUMN_FILES
        and sum(file.items for file in item_files) <= head.inserted
        and all(file.first_key <= file.last_key for file in item_files)
        and all(one.last_key < after.first_key for one, after in itertools.pairwise(item_files))
        and np.isfinite([head.total_sample_age_s, head.lead_offset]).all()
        and (segments, records) == (sorted(segments), sorted(records)),
        "its numbers contradict each other",
    )


def _check_column(column: Columns.Column, block: Block, shard: range) -> None:
    _check_keys(found := keys_of(column.keys, block.items), shard)
    _require(len(found) and (np.diff(found) > 0).all(), "its keys do not rise")
    row_bytes, rest = divmod(len(block.records), len(found))
    _require(not rest, "it has part of a value")
    if column.is_variable:
        sizes = from_bytes("sizes", block.records, np.uint32)
        is_whole = row_bytes % sizes.itemsize == 0 and sizes.sum(dtype=np.int64) == len(block.pool)
        _require(is_whole, "it has part of a value")


def _check_items(entry: Entry, record: Items | LeasedItems) -> None:
    _require(0 < entry.items <= limits.REQUEST_ITEMS, "its number of items is out of range")
    _require(0 <= record.born_s < _MAX_TIME_S, "its time is out of range")
    _check_priorities(record.priorities, entry.items)


def _check_times(data: bytes, count: int) -> None:
    if data:
        times = from_bytes("times", data, np.float64, count)
        _require(0 <= times.min() <= times.max() < _MAX_TIME_S, "a time is out of range")


def _check_keys(found: Ints, shard: range) -> None:
    try:
        keys.check(found, shard)
    except InvalidInput:
        raise InvalidInput("it has keys that are not this shard's") from None
    _require(found.max(initial=0) < _MAX_NUMBER, "a key is out of range")


def _check_priorities(data: bytes, count: int) -> None:
    # As unsigned integers, floats from 0 on keep their order, and negatives and NaN come last.
    highest = from_bytes("priorities", data, np.uint64, count).max(initial=0)
    _require(highest <= _MAX_PRIORITY_BITS, "a priority is out of range")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidInput(problem)
