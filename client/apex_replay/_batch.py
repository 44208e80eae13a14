"""What a draw and a scan return."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from apex_replay._sampling.batch_fields import RELABELLED
from apex_replay._sampling.rounds import Drawn
from apex_replay._sampling.weighting import weights
from apex_replay._values.batch_rows import for_pickle, row_taker
from apex_replay._values.hidden_fields import BATCH_ARRAYS, BATCH_NAMES, RESERVED_NAMES
from apex_replay._values.tensors import map_arrays, map_leaves, torch_mover
from apex_replay._values.warn_once import Warn
from apex_replay._windows import Hindsight, NStep, finish_relabelling
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.errors import InvalidInput

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers have it built in

    Weight = TypeVar("Weight", default=NDArray[np.float32])
else:
    from typing import TypeVar

    Weight = TypeVar("Weight")

_ARRAY_NAMES = frozenset(BATCH_ARRAYS)


class MixedRows(NamedTuple):
    """Where the rows of a mixed batch are from, whatever its user has done to its field `table`."""

    tables: tuple[str, ...]
    table: NDArray[np.int64]


class Batch(Generic[Weight]):
    """Sampled items, one row each. Fields of `data` are also attributes and items: `batch.obs`.

    `batch[rows]` is a Batch with copies of those rows, for a slice, an array of indices or a mask.
    From `sample(batches=K)`, every array has a first axis of K more, which is then its `len`; and
    `batch[k, :]` is one of the K. A Batch can be pickled, and the copy serves for `update` too.

    Every array is C-contiguous and writable, and never changes while anything refers to it.

    A table from an earlier release may have a field with the name of an attribute below. Then
    `batch.weight` raises, as it could mean either, until you take `batch.data.pop("weight")`.

    Attributes:
        key: (B,) int64. Names the items for `update`. Keep it in NumPy: JAX cuts it to 32 bits.
        weight: (B,) float32. The importance-sampling weights.
        probability: (B,) float64. The chance with which one draw gave each item.
        priority: (B,) float64. Each item's priority when it was drawn.
        data: the items' fields, nested as they went in.
        step_key: (B, T) int64, for a Sequence or an Episode. Each step's key, or -1 for padding.

    The fields `table`, `fresh` and `uses` stay attributes if `fields=` leaves them out of `data`.
    """

    __slots__ = (*BATCH_NAMES, "step_key", "_hidden", "_drawn_from", "_left_out", "__weakref__")
    step_key: NDArray[np.int64]
    __iter__ = None  # or Python would try batch[0], batch[1], ...

    def __init__(
        self,
        key: NDArray[np.int64],
        weight: Weight,
        probability: NDArray[np.float64],
        priority: NDArray[np.float64],
        data: dict[Any, Any],
    ) -> None:
        self.key = key
        self.weight = weight
        self.probability = probability
        self.priority = priority
        self.data = data
        self._drawn_from: str | MixedRows | None = None  # a str is the table's name
        self._left_out: dict[str, Any] | None = None
        if not _ARRAY_NAMES.isdisjoint(data):
            # An attribute that is not set leads to __getattr__.
            self._hidden = {name: getattr(self, name) for name in _ARRAY_NAMES.intersection(data)}
            for name in self._hidden:
                delattr(self, name)

    def to(self, device: Any, dtype: Any = None, *, non_blocking: bool = False) -> "Batch[Any]":
        """This batch with `data` and `weight` as PyTorch tensors on `device`.

        With a `dtype`, such as torch.float32, floats are cast to it; other fields keep their own.
        On the CPU, a tensor that is not cast shares the batch's memory. The rest stays in NumPy, so
        `update` takes either batch. So do text and objects, while a Ragged's `values` and `lengths`
        move. `non_blocking` applies to CUDA devices alone.
        """
        return self.apply(torch_mover(device, non_blocking, dtype))

    def apply(self, function: Callable[[Any], Any]) -> "Batch[Any]":
        """This batch with `function` applied to `weight` and to each array of numbers in `data`.

        The rest stays in NumPy, so that `batch.apply(jax.device_put)` leaves the keys whole.
        """
        return _batch_of(*self._parts().with_arrays(function))

    def pin_memory(self) -> "Batch[Any]":
        """As `to("cpu")`, in page-locked memory. A DataLoader with `pin_memory=True` calls it."""
        return self.to("cpu").apply(lambda tensor: tensor.pin_memory())

    def __len__(self) -> int:
        return len(own_array(self, "key"))

    def __contains__(self, name: str | int) -> bool:
        return name in BATCH_NAMES or name in self.data

    @overload
    def __getitem__(self, index: slice, /) -> "Batch[Weight]": ...

    @overload
    def __getitem__(self, index: Any, /) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any:
        if not isinstance(index, str | int | np.integer):
            return self._rows(index)
        name = index if isinstance(index, str) else int(index)
        if name not in self:
            advice = ""
            if isinstance(name, int):
                rows = f"{name}, :" if own_array(self, "key").ndim > 1 else f"[{name}]"
                advice = f". For a Batch of rows, write batch[{rows}]"
            raise KeyError(self._no_such(name) + advice)
        return getattr(self, str(name)) if name in BATCH_NAMES else self.data[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _batch_of, tuple(self._parts().with_arrays(for_pickle))

    def __copy__(self) -> "Batch[Weight]":
        return _batch_of(*self._parts())

    def __getattr__(self, name: str) -> Any:
        if name in ("_drawn_from", "_left_out"):  # a subclass or an older pickle may lack them
            return None
        if name in BATCH_ARRAYS and name in getattr(self, "_hidden", ()):
            if name in self.data:
                raise AttributeError(
                    f"batch.{name} could mean the batch's own {name} or the items' field {name!r}. "
                    f"Take the field with batch.data.pop({name!r}); batch.{name} is then the "
                    "batch's own."
                )
            return self._hidden[name]
        if name in (*BATCH_NAMES, "_hidden"):  # not set yet, as in a copy under construction
            raise AttributeError(name)
        try:
            return self.data[name]
        except KeyError:
            if name in (left_out := self._left_out or {}):
                return left_out[name]
            raise AttributeError(self._no_such(name)) from None

    def __dir__(self) -> list[str]:
        return [*RESERVED_NAMES, *(name for name in self.data if isinstance(name, str))]

    def __repr__(self) -> str:
        size = " x ".join(map(str, np.shape(own_array(self, "key"))))
        return f"Batch({size} items with {', '.join(map(str, self.data))})"

    def _parts(self) -> "_Parts":
        key, weight, probability, priority = (own_array(self, name) for name in BATCH_ARRAYS)
        step_key = None if "step_key" in self.data else getattr(self, "step_key", None)
        others = (self.data, step_key, self._left_out, self._drawn_from)
        return _Parts(key, weight, probability, priority, *others)

    def _rows(self, rows: Any) -> "Batch[Any]":
        """Copies, since a view would keep all the rows in memory, and a tensor's in its pickle."""
        *arrays, drawn_from = self._parts()
        shape = np.shape(own_array(self, "key"))
        take = row_taker(rows, shape)
        if isinstance(drawn_from, MixedRows):
            drawn_from = drawn_from._replace(table=take(drawn_from.table))
        return _batch_of(*map_leaves(take, arrays), drawn_from)  # type: ignore[call-arg]

    def _no_such(self, name: str | int) -> str:
        names = ", ".join([*map(str, self.data), *BATCH_NAMES])
        return f"the batch has no field {name!r}; it has {names}"


class _Parts(NamedTuple):
    """All that a Batch holds, as `_batch_of` takes it."""

    key: Ints
    weight: Any
    probability: Array
    priority: Array
    data: dict[Any, Any]
    step_key: Ints | None
    left_out: dict[str, Any] | None
    drawn_from: str | MixedRows | None

    def with_arrays(self, function: Callable[[Any], Any]) -> "_Parts":
        """Applies `function` to all that may leave NumPy."""
        return self._replace(
            data=map_arrays(function, self.data),
            weight=function(self.weight),
            left_out=map_arrays(function, self.left_out),
        )


def _batch_of(
    key: Ints,
    weight: Any,
    probability: Array,
    priority: Array,
    data: dict[Any, Any],
    step_key: Ints | None,
    left_out: dict[str, Any] | None,
    drawn_from: str | MixedRows | None,
) -> Batch[Any]:
    batch = Batch(key, weight, probability, priority, data)
    batch._drawn_from = drawn_from
    batch._left_out = left_out
    if step_key is not None and "step_key" not in data:  # a field keeps its name
        batch.step_key = step_key
    return batch


@dataclass(frozen=True, eq=False, repr=False)
class Items:
    """A page of `Client.scan`, with one row for each item.

    Attributes:
        key: (n,) int64. Names the items for `delete`, `update` and `get`.
        priority: (n,) float64.
        data: their fields, nested as they went in.
        episode: (n,) int64, in a table of steps. It numbers the scan's episodes from 0, and holds
            across its pages.
    """

    key: NDArray[np.int64]
    priority: NDArray[np.float64]
    data: dict[Any, Any]
    episode: NDArray[np.int64] | Any = None  # Any, or typed programs would have to rule out None

    def __len__(self) -> int:
        return len(self.key)

    def __repr__(self) -> str:
        return f"Items({len(self)} with {', '.join(map(str, self.data)) or 'no fields'})"


def own_array(batch: Batch[Any], name: str) -> Any:
    """One of BATCH_ARRAYS, even if the items have a field of that name."""
    try:
        return getattr(batch, name)
    except AttributeError:
        return batch._hidden[name]


def weighted(
    drawn: Drawn, beta: float, window: object, tables: tuple[str, ...], warn: Warn
) -> Batch:
    """Makes a draw into the user's Batch."""
    if window is not None:
        finish_window(drawn, window)
    return with_weights(drawn, weights(drawn.relative_probability, beta, warn), tables)


def finish_window(drawn: Drawn, window: object) -> None:
    """Runs the user's functions of a Hindsight window, and checks the returns."""
    if isinstance(window, (NStep, Hindsight)):
        data = drawn.fetched or drawn.data
        if isinstance(window, Hindsight) and not RELABELLED.isdisjoint(data):
            finish_relabelling(window, data)
        _check_returns(window, drawn.key, data)


def with_weights(drawn: Drawn, weight: Array, tables: tuple[str, ...]) -> Batch:
    key, _, probability, priority, data, _, table, step_key, left_out, _, _ = drawn
    drawn_from = tables[0] if table is None else MixedRows(tables, table)
    return _batch_of(key, weight, probability, priority, data, step_key, left_out, drawn_from)


def _check_returns(window: object, keys: NDArray[np.int64], data: dict[str, Any]) -> None:
    """Steps may hold NaN, but a transition that is computed from one is of no use to a learner."""
    reward = data.get("reward", 0.0)  # `fields` may have left either out
    discount = data.get("discount", 0.0)
    # Sums of squares are the quickest test, though large finite values can fail it too.
    if math.isfinite(float(np.vdot(reward, reward)) + float(np.vdot(discount, discount))):
        return
    for name, source in ("reward", "reward"), ("discount", "terminated, truncated, step_discount"):
        if name in data and len(wrong := np.argwhere(~np.isfinite(data[name]))):
            raise InvalidInput(
                f"the {name} of the {type(window).__name__} window at key {keys[wrong[0, 0]]} "
                f"is {data[name][tuple(wrong[0])]}, but must be finite. It is computed from "
                f"the steps' {source}; delete the steps where that is NaN or infinite, or draw a "
                "Sequence, which gives steps as they were stored."
            )


def keys_in(batch_or_keys: Any, table: str) -> Any:
    """The keys of a batch, which must be from `table`; or else the argument itself."""
    if not isinstance(batch_or_keys, Batch):
        return batch_or_keys.key if isinstance(batch_or_keys, Items) else batch_or_keys
    drawn_from = batch_or_keys._drawn_from
    if drawn_from == table or drawn_from is None:
        return own_array(batch_or_keys, "key")
    if isinstance(drawn_from, MixedRows):
        raise InvalidInput(
            f"the batch is a mix of the tables {list(drawn_from.tables)}, but this client is for "
            f"table {table!r} alone; give it the keys of that table's rows, by batch.table"
        )
    raise InvalidInput(
        f"the batch was drawn from table {drawn_from!r}, but this client is for table "
        f"{table!r}; use a client with table={drawn_from!r}"
    )


def tables_of_rows(batch: Any, tables: tuple[str, ...]) -> NDArray[np.int64]:
    """For each row of a batch, the index of its table among these."""
    drawn_from = batch._drawn_from if isinstance(batch, Batch) else None
    if drawn_from is None:
        raise InvalidInput(
            "this Learner mixes tables, and a key alone does not say which is its; give update() "
            "the batch that sample() returned"
        )
    shape = np.shape(own_array(batch, "key"))
    if isinstance(drawn_from, str):
        drawn_from = MixedRows((drawn_from,), np.zeros(shape, np.int64))
    if others := [name for name in drawn_from.tables if name not in tables]:
        raise InvalidInput(
            f"the batch was drawn from table {others[0]!r}, but this Learner is for {list(tables)}"
        )
    if drawn_from.table.shape != shape:
        raise InvalidInput("the batch has other keys than it was drawn with")
    return np.take([tables.index(name) for name in drawn_from.tables], drawn_from.table)
