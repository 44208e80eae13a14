"""Parses and checks records. A checksum shows that one is as written, not that it makes sense."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from apex_replay_core import keys, limits, names
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import STRING, params_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.disk import outline
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head, Items, Lent, Record

# Leaves room to add to any counter or key within an int64.
_MAX_NUMBER = 2**63 - 2**56
_MAX_TIME_S = 2.0**40


class Parsed(NamedTuple):
    record: Record
    blocks: list[Block]  # with no records or pools, if the frame was skimmed
    logged: outline.Logged | None = None  # if the reader was asked for that

    @property
    def kind(self) -> str:
        return self.record.WhichOneof("kind") or ""

    @property
    def items(self) -> int:
        return sum(block.items for block in self.blocks)


def parse(
    body: bytes, kinds: Collection[str], shard_index: int, is_skimmed: bool = False
) -> Parsed:
    """Raises InvalidInput unless it is a sound record of one of these kinds."""
    try:
        found, record = framing.read(body, Record)
        if is_skimmed:
            _require(record.HasField("items") and not found, "it is of the wrong kind")
            found = outline.bare_blocks(schema_of(record.items), record.outline)
        parsed = Parsed(record, found)
        _require(parsed.kind in kinds, "it is of the wrong kind")
        _check(parsed, range(shard_index, shard_index + 1))
        if parsed.kind in ("items", "lent") and not is_skimmed:
            blocks.check(schema_of(getattr(record, parsed.kind)), *found)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput("it does not parse") from None
    return parsed


def schema_of(record: Items | Lent) -> Schema:
    return _schema(record.schema, tuple(record.key_order))


@functools.lru_cache(maxsize=4)
def _schema(data: bytes, key_order: tuple[int, ...]) -> Schema:
    return Schema.from_proto(pb.Node.FromString(data), key_order)


def keys_of(data: bytes, count: int | None = None) -> Ints:
    return from_bytes("keys", data, np.int64, count)


def item_keys(items: Items, count: int) -> Ints:
    if listed := items.keys:
        return keys_of(listed, count)
    return items.first_key + keys.STEP * np.arange(count)


def key_after(items: Items, count: int) -> int:
    """The next key after those of a record's `count` items."""
    listed = items.keys
    return keys.STEP + (
        int(keys_of(listed)[-1]) if listed else items.first_key + keys.STEP * (count - 1)
    )


def features_of(record: Record) -> list[str]:
    """What a manifest must list before a folder may hold this record."""
    match record.WhichOneof("kind"):
        case "items":
            return schema_of(record.items).stored_features + [names.DELETIONS] * bool(
                record.items.keys
            )
        case "lent":
            return schema_of(record.lent).stored_features
        case "deleted":
            return [names.DELETIONS]
        case "params":
            return features_of_params(record.params.nest)
    return []


def features_of_params(nest: pb.Node) -> list[str]:
    parts = params_nest(nest).containers() if nest.children else ()
    return [names.TEXT_PARAMS] * any(part.kind == STRING for part in parts)


def priorities_of(data: bytes, count: int) -> Floats:
    return from_bytes("priorities", data, np.float64, count)


def _check(parsed: Parsed, shard: range) -> None:
    record = parsed.record
    match parsed.kind:
        case "head":
            _check_head(record.head, shard)
        case "items":
            items = record.items
            _check_items(parsed, items)
            _check_keys(np.array([items.first_key]), shard)
            _require(0 <= items.cleared_key <= items.first_key, "it comes before its clear")
            _require(items.inserted < _MAX_NUMBER, "its counter is out of range")
            if items.keys:
                _check_keys(listed := keys_of(items.keys, parsed.items), shard)
                are_rising = listed[0] == items.first_key and (np.diff(listed) > 0).all()
                _require(are_rising, "its keys do not rise from its first")
        case "deleted":
            _check_keys(keys_of(record.deleted.keys), shard)
            _require(record.deleted.deleted < _MAX_NUMBER, "its counter is out of range")
        case "lent":
            lent = record.lent
            _check_items(parsed, lent)
            _check_keys(keys_of(lent.keys, parsed.items), shard)
        case "priorities":
            _check_keys(found := keys_of(record.priorities.keys), shard)
            _check_priorities(record.priorities.priorities, len(found))
        case "writers":
            _require(len(record.writers.progress) % 24 == 0, "it has part of a writer")
            _check_keys(keys_of(record.writers.progress)[2::3], shard)
        case "loans":
            spans = [record.loans.returned_spans, *(loan.spans for loan in record.loans.loans)]
            _require(all(len(each) % 16 == 0 for each in spans), "it has part of a span")


def _check_head(head: Head, shard: range) -> None:
    _check_keys(np.array([head.first_key, head.next_key]), shard)
    counters = (head.inserted, head.sampled, head.stale_updates, head.refusals, head.batches)
    places = (head.start, head.synced, head.written)
    segments, records = [p.segment for p in places], [p.record for p in places]
    _require(
        0 <= head.cleared_key <= head.first_key <= head.next_key
        and max(*counters, head.deleted, *records) < _MAX_NUMBER
        and max(*segments, head.state_number) < 10**17
        and np.isfinite([head.total_sample_age_s, head.lead_offset]).all()
        and (segments, records) == (sorted(segments), sorted(records)),
        "its numbers contradict each other",
    )


def _check_items(parsed: Parsed, record: Items | Lent) -> None:
    _require(0 < parsed.items <= limits.REQUEST_ITEMS, "its number of items is out of range")
    _require(0 <= record.born_s < _MAX_TIME_S, "its time is out of range")
    _check_priorities(record.priorities, parsed.items)


def _check_keys(found: Ints, shard: range) -> None:
    try:
        keys.check(found, shard)
    except InvalidInput:
        raise InvalidInput("it has keys that are not this shard's") from None
    _require((found < _MAX_NUMBER).all(), "a key is out of range")


def _check_priorities(data: bytes, count: int) -> None:
    values = priorities_of(data, count)
    fine = ~np.signbit(values) & (values <= 2 * limits.PRIORITY)
    _require(fine.all(), "a priority is out of range")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidInput(problem)
