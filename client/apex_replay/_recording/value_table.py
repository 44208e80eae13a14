"""The values of an actor's variable fields, for which its rows of bytes hold handles.

Equal values have equal handles, so that comparing two rows compares their values too.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from apex_replay_core.arrays import Array
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import Path
from apex_replay_core.codec.schema import Schema

_HANDLES = 1 << 32


class ValueTable:
    """Owns the values that the step log refers to. It is used under the actor's lock.

    The handle 0, which padding has, is the empty value.
    """

    def __init__(self, schema: Schema) -> None:
        self.fresh_bytes = 0  # since `keep_only`
        self._values = {0: b""}
        self._handles = {b"": 0}
        self._next = itertools.count(1)
        self._fixed_bytes = schema.item_bytes
        # By the path of a step's field: its values in one item, and the largest of them in the log.
        self._in_item: dict[Path, int] = {}
        self._largest: dict[Path, int] = {}
        for field in (schema.fields[index] for index in schema.variable):
            path = _in_step(field.path)
            self._in_item[path] = self._in_item.get(path, 0) + int(np.prod(field.shape))

    def handles(self, path: Path, cells: Array) -> Array:
        """Refuses values with which an item could pass the limit."""
        path = _in_step(path)
        largest = max(map(len, cells.flat))
        if largest > self._largest.get(path, 0):
            sizes = self._largest | {path: largest}
            most = self._fixed_bytes + sum(self._in_item[at] * size for at, size in sizes.items())
            each = f"{largest:,} bytes in each of its {self._in_item[path]:,} places for this value"
            values.check_item_bytes(f"an item with {each}", most)
            self._largest = sizes
        return np.fromiter(map(self._handle, cells.flat), np.uint32, cells.size).reshape(
            cells.shape
        )

    def cells(self, handles: Array) -> Array:
        return values.object_array(map(self._values.get, handles.ravel().tolist()), handles.shape)

    def keep_only(self, used: Iterable[tuple[Path, Array]]) -> None:
        """Takes each field's path, perhaps more than once, with handles that are still in use."""
        kept = {0: b""}
        largest: dict[Path, int] = {}
        for path, handles in used:
            own = {handle: self._values[handle] for handle in set(handles.ravel().tolist())}
            kept |= own
            largest[path] = max([largest.get(path, 0), *map(len, own.values())])
        handles_of = {value: handle for handle, value in kept.items()}
        # No call comes between these, so Ctrl-C cannot part them.
        self._values = kept
        self._handles = handles_of
        self._largest = largest
        self.fresh_bytes = 0

    def state(self) -> dict[str, Any]:
        return {
            "values": list(self._values.items()),
            "largest": list(self._largest.items()),
            "fresh_bytes": self.fresh_bytes,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._values = dict(state["values"])
        self._handles = {value: handle for handle, value in self._values.items()}
        self._next = itertools.count(max(self._values) + 1)
        self._largest = {tuple(path): size for path, size in state["largest"]}
        self.fresh_bytes = state["fresh_bytes"]

    def _handle(self, value: bytes) -> int:
        if value not in self._handles:
            while (handle := next(self._next) % _HANDLES) in self._values:
                pass
            self._values[handle] = value
            self._handles[value] = handle
            self.fresh_bytes += len(value)
        return self._handles[value]


def _in_step(path: Path) -> Path:
    """The log holds obs and next_obs as one."""
    return ("obs", *path[1:]) if path[0] == "next_obs" else path
