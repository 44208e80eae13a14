"""Nests of arrays: the containers of items or params, and each array's dtype and shape."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Buffer
from apex_replay_core.dtypes import DTYPES, NAME_OF
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

ARRAY = pb.Node.ARRAY
DICT = pb.Node.DICT
TUPLE = pb.Node.TUPLE
LIST = pb.Node.LIST
NONE = pb.Node.NONE
STEPS = pb.Node.STEPS
TEXT = pb.Node.TEXT
BYTES = pb.Node.BYTES
RAGGED = pb.Node.RAGGED
OBJECTS = pb.Node.OBJECTS
STRING = pb.Node.STRING
_VARIABLE_KINDS = {TEXT: "text", BYTES: "bytes", RAGGED: "Ragged", OBJECTS: "Objects"}

Path = tuple[str | int, ...]
# The containers and arrays of one item.
ITEM_NODES = limits.FIELDS * limits.NEST_DEPTH


def path_name(path: Path) -> str:
    """A path as messages spell it: obs.camera[0]."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    text = "".join(steps).removeprefix(".")
    return text if text.isprintable() else repr(text)


def sorted_keys(keys: Iterable[str | int]) -> tuple[str | int, ...]:
    """In the order of a schema: integers, and then text."""
    return tuple(sorted(keys, key=lambda key: (isinstance(key, str), key)))


class Variable(NamedTuple):
    """What the values of a variable field are. Only a ragged one has elements."""

    kind: pb.Node.Kind
    dtype: str = ""  # of an element; empty while a Ragged has had none to tell by
    shape: tuple[int, ...] = ()

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize * math.prod(self.shape) if self.dtype else 1

    def __str__(self) -> str:
        if not self.dtype:
            return _VARIABLE_KINDS[self.kind]
        return f"Ragged {self.dtype} of shape {str((0, *self.shape)).replace('0', 'n', 1)}"


class Field(NamedTuple):
    """One array of a nest. That of a variable field has a uint32 reference for each value."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    variable: Variable | None = None

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def size_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        if self.variable:
            return f"{self.variable}" + (
                f" in an array of shape {self.shape}" if self.shape else ""
            )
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
    variable: Variable | None = None  # of an array
    tuple_names: tuple[str, ...] = ()  # of a named tuple

    def fields(self, path: Path = ()) -> list[Field]:
        """The arrays, depth first."""
        if self.kind == ARRAY:
            return [Field(path, DTYPES[self.dtype], self.shape, self.variable)]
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
        if self.kind == STRING:
            return decode_text(values[0].tobytes())
        if self.tuple_names:
            return _named_tuple(self.tuple_names, values)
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
        """The paths of the arrays, in the order in which users see them."""
        if self.kind == ARRAY:
            return [path]
        steps = list(self._steps())
        ordered = [steps[index] for index in self.order] or steps
        return [at for step, child in ordered for at in child.paths_in_key_order((*path, step))]

    def containers(self) -> Iterator[Nest]:
        """All but the arrays, parents first and depth first."""
        if self.kind != ARRAY:
            yield self
        for child in self.children:
            if child.kind != ARRAY:
                yield from child.containers()

    def dicts(self) -> Iterator[Nest]:
        return (each for each in self.containers() if each.kind == DICT)

    def bare(self) -> Nest:
        """This nest without its key order and its tuples' names, in which equal ones may differ."""
        if self.kind == ARRAY:
            return self
        children = tuple(child.bare() for child in self.children)
        return self._replace(children=children, order=(), tuple_names=())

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

    def children_by_key(self) -> dict[str | int, Nest]:
        """The key of a tuple's child is its position."""
        return dict(self._steps())

    def _steps(self) -> Iterable[tuple[str | int, Nest]]:
        return zip(self.names or range(len(self.children)), self.children, strict=True)

    def to_proto(self, key: str | int = "") -> pb.Node:
        names = self.names or self.tuple_names or [""] * len(self.children)
        children = [child.to_proto(name) for name, child in zip(names, self.children, strict=True)]
        node = pb.Node(kind=self.kind, children=children, dtype=self.dtype, shape=self.shape)
        if self.variable:
            node.kind, node.dtype, node.element_shape[:] = self.variable
        setattr(node, "name" if isinstance(key, str) else "number", key)
        return node


def variable_nest(variable: Variable, shape: tuple[int, ...]) -> Nest:
    return Nest(ARRAY, dtype="uint32", shape=shape, variable=variable)


def dict_nest(children: Mapping[Any, Nest]) -> Nest:
    names = sorted_keys(children)
    return Nest(DICT, tuple(children[name] for name in names), names)


def encode_text(text: str) -> bytes:
    """Any str has such bytes, even one that was cut between the halves of a character."""
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: Buffer) -> str:
    try:
        return str(data, "utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"a text is not UTF-8: {error.reason} at byte {error.start}") from None


def _named_tuple(names: tuple[str, ...], values: Iterable[Any]) -> Any:
    return _tuple_class(names)(*values)


@functools.lru_cache(maxsize=1024)
def _tuple_class(names: tuple[str, ...]) -> Any:
    def reduce(values: tuple[Any, ...]) -> tuple[Any, ...]:
        """No module holds the class, so it could not otherwise leave a DataLoader's worker."""
        return _named_tuple, (names, tuple(values))

    base = collections.namedtuple("base", names, rename=True)  # type: ignore[misc]
    return type("NamedTuple", (base,), {"__slots__": (), "__reduce__": reduce})


def item_nest(root: pb.Node) -> Nest:
    kinds = (DICT, TUPLE, NONE, *_VARIABLE_KINDS)
    return _checked_nest(root, ("schema",), ITEM_NODES, kinds)


def params_nest(root: pb.Node) -> Nest:
    return _checked_nest(root, ("params",), limits.PARAMS_NODES, (DICT, TUPLE, NONE, LIST, STRING))


def _checked_nest(root: pb.Node, path: Path, max_nodes: int, kinds: Sequence[int]) -> Nest:
    """Checks a nest that came over the wire, of arrays and these kinds. `path` names it."""
    nodes = 0

    def read(node: pb.Node, path: Path, depth: int) -> Nest:
        nonlocal nodes
        nodes += 1
        where = path_name(path)
        if nodes > max_nodes:
            raise InvalidInput(f"{where}: the nest has more than {max_nodes} parts")
        if depth > limits.NEST_DEPTH:
            raise InvalidInput(f"{where} is nested more than {limits.NEST_DEPTH} levels deep")
        if node.kind == ARRAY:
            return Nest(ARRAY, dtype=_dtype(node, where), shape=_shape(node.shape, where))
        if node.kind not in kinds:
            raise InvalidInput(
                f"{where} is of the unknown kind {node.kind}, or of one that cannot stand there"
            )
        if node.kind in _VARIABLE_KINDS:
            return _read_variable(node, where)
        if node.kind == NONE:
            return Nest(NONE)
        names = tuple(map(_key, node.children)) if node.kind == DICT else ()
        if len(set(names)) != len(names):
            raise InvalidInput(f"{where} has two children of one name")
        if any(len(child.name) > limits.NAME_LENGTH for child in node.children):
            raise InvalidInput(f"{where} has a name of more than {limits.NAME_LENGTH} characters")
        children = tuple(
            read(child, (*path, names[i] if names else i), depth + 1)
            for i, child in enumerate(node.children)
        )
        if node.kind == STRING and [(c.dtype, len(c.shape)) for c in children] != [("uint8", 1)]:
            raise InvalidInput(f"{where} is a STRING, so it must have one child: its bytes")
        is_named = node.kind == TUPLE and all(child.name for child in node.children)
        tuple_names = tuple(child.name for child in node.children if is_named)
        return Nest(node.kind, children, names, tuple_names=tuple_names)

    return read(root, path, 0)


def _key(node: pb.Node) -> str | int:
    return node.number if node.HasField("number") else node.name


def _read_variable(node: pb.Node, where: str) -> Nest:
    variable = Variable(node.kind)
    shape = _shape(node.shape, where)
    if node.kind == RAGGED:
        variable = Variable(RAGGED, _dtype(node, where), _shape(node.element_shape, where))
    if 0 in (*shape, *variable.shape):
        raise InvalidInput(f"{where} is a variable field, so none of its fixed axes may be empty")
    return variable_nest(variable, shape)


def _dtype(node: pb.Node, where: str) -> str:
    if node.dtype not in DTYPES:
        raise InvalidInput(f"{where} has dtype {node.dtype!r}; use one of {', '.join(DTYPES)}")
    return NAME_OF[DTYPES[node.dtype]]  # after this, NumPy too knows a narrow float by its name


def _shape(sides: Iterable[int], where: str) -> tuple[int, ...]:
    shape = tuple(sides)
    if len(shape) > limits.DIMENSIONS:
        raise InvalidInput(f"{where} has {len(shape)} axes; the limit is {limits.DIMENSIONS}")
    if math.prod(max(side, 1) for side in shape) > limits.PARAMS_BYTES:
        raise InvalidInput(f"{where} has shape {shape}, which is too large")
    return shape
