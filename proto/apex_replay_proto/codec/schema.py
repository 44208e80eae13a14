"""Nests of arrays, and schemas: the names, dtypes and shapes of a table's items."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.names import EPISODES
from apex_replay_proto.v1 import replay_pb2 as pb

ARRAY, DICT, TUPLE = pb.Node.ARRAY, pb.Node.DICT, pb.Node.TUPLE
LIST, NONE, STEPS = pb.Node.LIST, pb.Node.NONE, pb.Node.STEPS

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

Path = tuple[str | int, ...]


def path_name(path: Path) -> str:
    """A path as messages spell it: obs.camera[0]."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    text = "".join(steps).removeprefix(".")
    return text if text.isprintable() else repr(text)


class Field(NamedTuple):
    """One array of a nest."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def size_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Nest(NamedTuple):
    """The containers of a nest, and the dtype and shape of each array in it.

    In an item, a dict's `names` are sorted. `order` then has the indices of its children in the
    order that users see, or is empty if that is the same.
    """

    kind: pb.Node.Kind
    children: tuple[Nest, ...] = ()
    names: tuple[str | int, ...] = ()
    dtype: str = ""
    shape: tuple[int, ...] = ()
    order: tuple[int, ...] = ()

    def fields(self, path: Path = ()) -> list[Field]:
        """The arrays, depth first."""
        if self.kind == ARRAY:
            return [Field(path, DTYPES[self.dtype], self.shape)]
        return [field for step, child in self._steps() for field in child.fields((*path, step))]

    def build(self, arrays: Iterator[Any]) -> Any:
        """Puts arrays, in the order of `fields`, into the containers."""
        if self.kind == ARRAY:
            return next(arrays)
        values = [next(arrays) if c.kind == ARRAY else c.build(arrays) for c in self.children]
        if self.order:
            return {self.names[index]: values[index] for index in self.order}
        if self.kind == DICT:
            return dict(zip(self.names, values, strict=True))
        if self.kind == NONE:
            return None
        return tuple(values) if self.kind == TUPLE else values

    def map(self, change: Callable[[Path, Nest], Nest], path: Path = ()) -> Nest:
        """This nest with each array replaced by `change(its path, it)`."""
        if self.kind == ARRAY:
            return change(path, self)
        children = (child.map(change, (*path, step)) for step, child in self._steps())
        return self._replace(children=tuple(children))

    def with_rows(self, count: int) -> Nest:
        """This nest with a leading axis on every array."""
        return self.map(lambda _, leaf: leaf._replace(shape=(count, *leaf.shape)))

    def paths_in_key_order(self, path: Path = ()) -> list[Path]:
        """Those of the arrays, as users see them."""
        if self.kind == ARRAY:
            return [path]
        steps = list(self._steps())
        ordered = [steps[index] for index in self.order] or steps
        return [at for step, child in ordered for at in child.paths_in_key_order((*path, step))]

    def dicts(self) -> Iterator[Nest]:
        """The dicts, parents first and depth first."""
        if self.kind == DICT:
            yield self
        for child in self.children:
            if child.kind != ARRAY:
                yield from child.dicts()

    def with_key_order(self, key_order: Sequence[int]) -> Nest:
        """This nest with a key_order of the protocol. An empty one sorts every dict."""
        if key_order and len(key_order) != (keys := sum(len(d.names) for d in self.dicts())):
            raise InvalidInput(f"key_order has {len(key_order)} entries, but there are {keys} keys")
        return self._ordered(iter(key_order))

    def _ordered(self, key_order: Iterator[int]) -> Nest:
        if self.kind == ARRAY:
            return self
        order = tuple(itertools.islice(key_order, len(self.names)))
        if sorted(order) != (indices := list(range(len(order)))):
            raise InvalidInput("key_order must have the index of each child of a dict once")
        children = tuple(child._ordered(key_order) for child in self.children)
        return self._replace(children=children, order=() if list(order) == indices else order)

    def _steps(self) -> Iterable[tuple[str | int, Nest]]:
        return zip(self.names or range(len(self.children)), self.children, strict=True)

    def to_proto(self, key: str | int = "") -> pb.Node:
        names = self.names or [""] * len(self.children)
        children = [child.to_proto(name) for name, child in zip(names, self.children, strict=True)]
        node = pb.Node(kind=self.kind, children=children, dtype=self.dtype, shape=self.shape)
        setattr(node, "name" if isinstance(key, str) else "number", key)
        return node


def dict_nest(children: dict[str, Nest]) -> Nest:
    names = tuple(sorted(children))
    return Nest(DICT, tuple(children[name] for name in names), names)


def nest_from_proto(root: pb.Node, path: Path, max_nodes: int) -> Nest:
    """Checks a nest that came over the wire. `path` names it in errors."""
    nodes = 0

    def read(node: pb.Node, path: Path, depth: int) -> Nest:
        nonlocal nodes
        nodes += 1
        where = path_name(path)
        if nodes > max_nodes:
            raise InvalidInput(f"{where}: the nest has more than {max_nodes} parts")
        if depth > limits.NEST_DEPTH:
            raise InvalidInput(f"{where} is nested more than {limits.NEST_DEPTH} levels deep")
        if node.kind not in (ARRAY, DICT, TUPLE, LIST, NONE):
            raise InvalidInput(f"{where} is of the unknown kind {node.kind}")
        if node.kind == ARRAY:
            return _read_array(node, where)
        if node.kind == NONE:
            return Nest(NONE)
        names = tuple(map(_key, node.children)) if node.kind == DICT else ()
        if len(set(names)) != len(names):
            raise InvalidInput(f"{where} has two children of one name")
        if any(len(str(name)) > limits.NAME_LENGTH for name in names):
            raise InvalidInput(f"{where} has a name of more than {limits.NAME_LENGTH} characters")
        children = (
            read(child, (*path, names[i] if names else i), depth + 1)
            for i, child in enumerate(node.children)
        )
        return Nest(node.kind, tuple(children), names)

    return read(root, path, 0)


def _key(node: pb.Node) -> str | int:
    return node.number if node.HasField("number") else node.name


def _read_array(node: pb.Node, where: str) -> Nest:
    if node.dtype not in DTYPES:
        raise InvalidInput(f"{where} has dtype {node.dtype!r}; use one of {', '.join(DTYPES)}")
    shape = tuple(node.shape)
    if len(shape) > limits.DIMENSIONS:
        raise InvalidInput(f"{where} has {len(shape)} axes; the limit is {limits.DIMENSIONS}")
    if math.prod(max(side, 1) for side in shape) > limits.PARAMS_BYTES:
        raise InvalidInput(f"{where} has shape {shape}, which is too large")
    return Nest(ARRAY, dtype=node.dtype, shape=shape)


class Schema:
    """A nest that can describe a table's items: a dict, with sorted names, within the limits.

    `proto` and `id` leave out the order of the dicts' keys, which is `key_order`. If it
    `has_episodes`, the items are steps, and the table knows which follows which.
    """

    def __init__(self, nest: Nest, has_episodes: bool = False) -> None:
        if nest.kind != DICT:
            raise InvalidInput("an item must be a dict of arrays")
        self.nest, self.has_episodes = nest, has_episodes
        self.features = [EPISODES] if has_episodes else []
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
        _check_containers(nest)
        self.proto = nest._replace(kind=STEPS).to_proto() if has_episodes else nest.to_proto()
        self.serialized = self.proto.SerializeToString()
        digest = hashlib.blake2b(self.serialized, digest_size=8).digest()
        self.id = int.from_bytes(digest, "little") or 1
        self._is_flat = not nest.order and all(child.kind == ARRAY for child in nest.children)
        self.key_order: list[int] = []
        if any(each.order for each in nest.dicts()):
            self.key_order = [i for d in nest.dicts() for i in d.order or range(len(d.names))]

    @classmethod
    def from_proto(cls, node: pb.Node, key_order: Sequence[int] = ()) -> Schema:
        if has_episodes := node.kind == STEPS:
            node = pb.Node(kind=DICT, children=node.children)
        nest = nest_from_proto(node, ("schema",), limits.FIELDS * limits.NEST_DEPTH)
        return cls(nest.with_key_order(key_order), has_episodes)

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

    def check_same(self, other: Schema) -> None:
        """Refuses `other`, naming how it differs from this, the table's schema."""
        self.check_same_kind(other)
        if other.id != self.id:
            raise InvalidInput(
                f"{difference(self.fields, other.fields, 'the table')}. The first insert fixed the "
                "table's schema; use another table, or clear() this one."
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


def _check_containers(nest: Nest) -> None:
    if nest.kind in (LIST, NONE) or not all(isinstance(name, str) for name in nest.names):
        raise InvalidInput("an item may only nest in tuples, and in dicts whose keys are text")
    if list(nest.names) != sorted(nest.names):
        raise InvalidInput(f"the names in a schema must be sorted, unlike {list(nest.names)}")
    for child in nest.children:
        _check_containers(child)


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
    return "; ".join(problems[:5]) or f"the data has other empty dicts or tuples than {owner}"
