"""Takes rows of a batch's arrays, and readies them for a pickle, whichever framework has them."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from apex_replay._values.convert import shown, to_array
from apex_replay._values.ragged import Ragged, values_at
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput

# PyTorch pickles tensors of these dtypes, but then cannot load them.
_UNLOADABLE = ("torch.uint16", "torch.uint32", "torch.uint64", "torch.float8")


def row_taker(rows: Any, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """A function that copies these rows of a field, in a batch whose keys have this shape."""
    index = np.unravel_index(_positions(rows, shape), shape)

    def take(leaf: Any) -> Any:
        own_shape = leaf._shape if isinstance(leaf, Ragged) else getattr(leaf, "shape", ())
        if tuple(own_shape[: len(shape)]) != shape:
            raise InvalidInput(
                f"the batch's keys have shape {shape}, but its data holds {shown(leaf)}, which "
                "has no row for each of them; take the rows before you change the data"
            )
        return leaf._rows(index) if isinstance(leaf, Ragged) else values_at(leaf, index)

    return take


def _positions(rows: Any, shape: tuple[int, ...]) -> Ints:
    """The flat position of each row that this index picks among keys of this shape."""

    def on_host(part: Any) -> Any:
        return to_array("rows", part) if hasattr(part, "shape") else part

    index = tuple(map(on_host, rows)) if isinstance(rows, tuple) else on_host(rows)
    try:
        positions: Ints = np.arange(math.prod(shape)).reshape(shape)[index]
    except (IndexError, TypeError, ValueError) as error:
        raise IndexError(
            f"rows is {shown(rows)}, but must be a slice, an array of indices or a mask, for keys "
            f"of shape {shape}: {error}"
        ) from None
    if not positions.ndim:
        raise IndexError(f"rows is {shown(rows)}, which is one item; put an index in a list")
    return np.ascontiguousarray(positions)


def for_pickle(array: Any) -> Any:
    """The array, or something whose pickle is loaded as it."""
    if not (hasattr(array, "detach") and str(array.dtype).startswith(_UNLOADABLE)):
        return array
    bits = array.view(getattr(sys.modules["torch"], f"int{8 * array.element_size()}"))
    return _TensorBits(bits, array.dtype)


class _TensorBits(NamedTuple):
    bits: Any
    dtype: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _viewed, (self.bits, self.dtype)


def _viewed(bits: Any, dtype: Any) -> Any:
    return bits.view(dtype)
