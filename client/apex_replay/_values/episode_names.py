"""The argument `episode` of an insert, and the fields that end an episode."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from apex_replay._values.convert import flag_column, shown, to_array
from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.dtypes import is_float
from apex_replay_core.errors import InvalidInput

END_FLAGS = ("terminated", "truncated")
_NAME_TYPES = {int, str}


def names_in(episode: Any, rows: int) -> tuple[list[Hashable], Ints]:
    """The distinct names, and for each row the index of its own."""
    if isinstance(episode, list | tuple):
        given = episode
    elif hasattr(episode, "shape") and not isinstance(episode, str):  # NumPy's str has one
        array = episode if isinstance(episode, np.ndarray) else to_array("episode", episode)
        if array.shape in ((rows,), (rows, 1)) and array.dtype.kind in "iuU":
            names, indices = np.unique(array.reshape(-1), return_inverse=True)
            return names.tolist(), indices
        if not array.ndim:
            return [_checked(array.item())], np.zeros(rows, np.int64)
        given = array.tolist()
    else:
        return [_checked(episode)], np.zeros(rows, np.int64)
    if len(given) != rows:
        raise InvalidInput(
            f"episode has {len(given)} names, but must be one name, or one for each of {rows} rows"
        )
    known: dict[Hashable, int] = {}
    found = [known.setdefault(_checked(name), len(known)) for name in given]
    return list(known), np.array(found, np.int64)


def names_in_order(episode: Any, rows: int) -> Sequence[Hashable] | None:
    """Each row's name, if all are the same or all differ, so that an insert keeps their order."""
    if type(episode) in _NAME_TYPES:
        return [episode] * rows
    names = episode.tolist() if type(episode) is np.ndarray and episode.ndim == 1 else episode
    is_plain = type(names) is list and _NAME_TYPES.issuperset(map(type, names))
    if not (is_plain and len(names) == rows):
        distinct, sources = names_in(episode, rows)
        names = [distinct[source] for source in sources.tolist()]
    return names if len(set(names)) in (1, rows) else None


def _checked(name: Any) -> Hashable:
    name = name.item() if hasattr(name, "item") and not getattr(name, "ndim", 0) else name
    if not isinstance(name, int | str) or isinstance(name, bool):
        raise InvalidInput(
            f"episode has the name {shown(name)}, but a name must be an int or a str"
        )
    return name


def last_rows(last: Any, sources: Ints) -> Bools:
    """The argument `last`, for each row. One flag stands for the last row of each name."""
    flags = flag_column("last", last, len(sources))
    if to_array("last", last).ndim or not flags.any():
        return flags
    is_last = np.zeros(len(sources), np.bool_)
    is_last[last_row_of_each(sources)] = True
    return is_last


def last_row_of_each(sources: Ints) -> Ints:
    """For sources in any order."""
    rows: Ints = len(sources) - 1 - np.unique(sources[::-1], return_index=True)[1]
    return rows


def episode_ends(schema: Schema, arrays: Sequence[Array]) -> Bools:
    """The rows whose field `terminated` or `truncated` is true.

    A NaN ends nothing: TD-MPC2 pads an episode's first row with it.
    """
    ends = np.zeros(len(arrays[0]), np.bool_)
    for field, array in zip(schema.fields, arrays, strict=True):
        if (name := field.path[0]) in END_FLAGS:
            if len(field.path) > 1 or array.size != len(ends):
                raise InvalidInput(
                    f"{name} says where an episode ends, so it must be one flag for each row, but "
                    f"{field.name} has shape {array.shape}; store that under another name"
                )
            flags = array.reshape(-1)
            if is_float(flags.dtype):
                flags = np.where(np.isnan(flags), 0, flags)
            ends |= flag_column(str(name), flags, len(ends))
    return ends
