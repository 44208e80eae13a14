"""Schemas: the names, dtypes and shapes of a table's items."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from apex_replay_core import limits
from apex_replay_core.codec.nest import (
    ARRAY,
    DICT,
    NONE,
    RAGGED,
    STEPS,
    Field,
    Nest,
    item_nest,
    sorted_keys,
)
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

_MAX_LISTED = 20
RAGGED_ADVICE = (
    "If its length changes, wrap it from the first item on: ar.Ragged(rows), or ar.Ragged([row]) "
    "for a single environment"
)


class Schema:
    """A nest that can describe a table's items: a dict, with sorted names, within the limits.

    `proto` and `id` leave out the order of the dicts' keys, which is `key_order`, and `id` also the
    names in tuples. `named_id` has those, and is 0 if there are none. If it `has_episodes`, the
    items are steps, and the table knows which follows which. `item_bytes` has the references of the
    `variable` fields, but not their values.
    """

    def __init__(self, nest: Nest, has_episodes: bool = False) -> None:
        if nest.kind != DICT:
            raise InvalidInput("an item must be a dict of arrays")
        self.nest = nest
        self.has_episodes = has_episodes
        self.fields = nest.fields()
        self.field_bytes = [field.size_bytes for field in self.fields]
        self.item_bytes = sum(self.field_bytes)
        if not 1 <= len(self.fields) <= limits.FIELDS:
            raise InvalidInput(
                f"an item has {len(self.fields)} arrays, but must have 1 to {limits.FIELDS}"
            )
        if not 1 <= self.item_bytes <= limits.ITEM_BYTES:
            raise InvalidInput(
                f"an item has {self.item_bytes:,} bytes, but must have 1 to {limits.ITEM_BYTES:,}"
            )
        self.variable = {i: field.variable for i, field in enumerate(self.fields) if field.variable}
        if (values := sum(math.prod(self.fields[i].shape) for i in self.variable)) > (
            most := limits.FRAMES_PER_ITEM
        ):
            raise InvalidInput(f"an item has {values:,} variable values; the limit is {most:,}")
        containers = list(nest.containers())
        for keys in (each.names for each in containers if each.names != sorted_keys(each.names)):
            raise InvalidInput(f"the names in a schema must be sorted, unlike {list(keys)}")
        self.has_tuple_names = any(each.tuple_names for each in containers)
        root = nest._replace(kind=STEPS) if has_episodes else nest
        self.proto = root.to_proto()
        self.serialized = unnamed = self.proto.SerializeToString()
        if self.has_tuple_names:
            unnamed = root.bare().to_proto().SerializeToString()
        self.id = _digest(unnamed)
        self.named_id = _digest(self.serialized) if self.has_tuple_names else 0
        self._is_flat = not nest.order and all(child.kind == ARRAY for child in nest.children)
        self.key_order: list[int] = []
        if any(each.order for each in nest.dicts()):
            self.key_order = [i for d in nest.dicts() for i in d.order or range(len(d.names))]

    @classmethod
    def from_proto(cls, node: pb.Node, key_order: Sequence[int] = ()) -> Schema:
        if has_episodes := node.kind == STEPS:
            node = pb.Node(kind=DICT, children=node.children)
        return cls(item_nest(node).with_key_order(key_order), has_episodes)

    def only(self, fields: Collection[int]) -> Schema:
        """The schema of items that have None in the place of every other field."""
        paths = {self.fields[field].path for field in fields}
        return Schema(self.nest.map(lambda path, array: array if path in paths else Nest(NONE)))

    def with_key_order(self, key_order: Sequence[int]) -> Schema:
        if list(key_order) == self.key_order:
            return self
        return Schema(self.nest.with_key_order(key_order), self.has_episodes)

    def build(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The data of some items, out of an array for each field."""
        data: dict[Any, Any] = (
            dict(zip(self.nest.names, arrays, strict=False))
            if self._is_flat
            else self.nest.build(iter(arrays))
        )
        return data

    def takes(self, schema_id: int, named_id: int) -> bool:
        """Whether blocks of a schema with these ids have each value where this one has it."""
        return schema_id == self.id and (not self.named_id or named_id in (0, self.named_id))

    def check_same(self, other: Schema) -> None:
        """Refuses `other`, naming how it differs from this, the table's schema."""
        self.check_same_kind(other)
        if other.id != self.id:
            raise InvalidInput(
                f"{difference(self.fields, other.fields, 'the table')}. The first insert fixed the "
                "table's schema; use another table, or clear() this one."
            )
        self.check_tuple_names(other, "the table")

    def check_tuple_names(self, other: Schema, owner: str) -> None:
        """Refuses a schema of the same id whose tuples have other names. `owner` has this one."""
        for ours, theirs in zip(self.nest.containers(), other.nest.containers(), strict=True):
            if ours.tuple_names and theirs.tuple_names not in ((), ours.tuple_names):
                raise InvalidInput(
                    f"a named tuple has the fields {theirs.tuple_names}, but {owner} has "
                    f"{ours.tuple_names} there; give both the same fields, in the same order"
                )

    def check_same_kind(self, other: Schema) -> None:
        if other.has_episodes != self.has_episodes:
            holds = (
                "steps of episodes, so it takes only a StepActor's, or an insert with episode="
                if self.has_episodes
                else "items that are not in episodes, so it takes no StepActor or episode="
            )
            raise InvalidInput(
                f"the table holds {holds}. Its first insert fixed that; use another table, or "
                "clear() this one."
            )


def _digest(serialized: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(serialized, digest_size=8).digest(), "little") or 1


def listed(names: Iterable[object]) -> str:
    """The first few names, quoted, for an error message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _MAX_LISTED} more" if len(quoted) > _MAX_LISTED else ""
    return ", ".join(quoted[:_MAX_LISTED]) + more


def difference(expected: list[Field], got: list[Field], owner: str) -> str:
    """Says how two lists of fields differ. `owner` is whoever has the expected ones."""
    ours = {field.path: field for field in expected}
    theirs = {field.path: field for field in got}
    problems = [
        f"{field.name} is missing" for path, field in ours.items() if path not in theirs
    ] + [
        f"{field.name} is {field}, but {owner} has {ours[path]}"
        if path in ours
        else f"{field.name} is not a field of {owner}"
        for path, field in theirs.items()
        if field != ours.get(path)
    ]
    if not problems:
        return f"the data has other containers than {owner}, or None in other places"
    has_grown = any(_differ_in_length(ours[path], theirs[path]) for path in ours.keys() & theirs)
    # Gymnasium's Sequence gives tuples that grow and shrink.
    firsts = {(*path[:-1], 0) for path in ours.keys() ^ theirs if isinstance(path[-1], int)}
    has_grown |= bool(firsts.intersection(ours, theirs))
    return "; ".join(problems[:5]) + (f". {RAGGED_ADVICE}" if has_grown else "")


def _differ_in_length(ours: Field, theirs: Field) -> bool:
    if ours.variable or theirs.variable:
        return bool(ours.variable and ours.variable.kind == RAGGED and not theirs.variable)
    have_axes = ours.shape and theirs.shape
    return bool(have_axes and ours.shape != theirs.shape and ours.shape[1:] == theirs.shape[1:])
