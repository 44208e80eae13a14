"""Arrays that were saved from a Stable-Baselines3 buffer, as one row for each stored step.

Such an array has the shape (buffer size, environments, ...). It is a ring, which is all zeros
where it has not been filled. The values `pos` and `full` say where it ends, if they were saved.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from apex_replay._transfer.files.column import (
    Chunk,
    Column,
    Memo,
    array_of,
    computed,
    is_nonzero,
    like,
    selected,
)
from apex_replay._transfer.steps.field_names import Names
from apex_replay_core.errors import InvalidInput


class Unrolled(NamedTuple):
    columns: dict[str, Column]
    has_env_axis: bool
    unfilled_rows: int


def unrolled(given: Mapping[str, Column], may_be_steps: bool, memo: Memo) -> Unrolled | None:
    """None if the arrays are not from such a buffer. With steps, `episode` is the environment."""
    columns = dict(given)
    names = Names(given, ())
    by_file_name = {column.name: column for column in columns.values() if column.rows}
    has_next_obs = bool(names.candidates("next_obs"))
    if not (by_file_name.keys() >= {"actions", "rewards", "dones"} and names.candidates("obs")):
        return None
    if not (has_next_obs or "timeouts" in by_file_name):
        return None
    size = by_file_name["rewards"].rows
    ring = {
        name: c for name, c in columns.items() if c.rows == size and name not in ("pos", "full")
    }
    if any(column.problem for column in ring.values()):
        return None
    pos, full = (_take_number(columns, name, size) for name in ("pos", "full"))
    if pos is not None and full is not None:
        filled = size if full else pos
    else:
        if "filled" not in memo:
            memo["filled"] = _filled_rows(ring, size)
        filled = memo["filled"]
    envs = _envs(by_file_name, ring) if may_be_steps else 0
    if envs and filled == size and pos is None and not has_next_obs:
        raise InvalidInput(
            "it is a full Stable-Baselines3 buffer with no next_observations, so nothing shows "
            "where its newest step meets its oldest; also save the buffer's pos and full"
        )
    ranges = [range(filled)]
    if filled == size and pos is not None:
        # With optimize_memory_usage, the row at pos has been given the newest step's next_obs.
        ranges = [range(pos + (not has_next_obs), size), range(pos)]
    for name, column in ring.items():
        columns[name] = _in_order(column, ranges)
        if envs:
            columns[name] = _without_env_axis(columns[name], envs)
    if envs > 1:
        rows = sum(map(len, ranges)) * envs
        columns.setdefault("episode", computed("episode", rows, "int64", lambda row: row % envs))
    return Unrolled(columns, envs > 0, size - filled)


def _take_number(columns: dict[str, Column], name: str, size: int) -> int | None:
    column = columns.get(name)
    if column is None or not column.is_number or not (column.is_scalar or column.rows == 1):
        return None
    value = columns.pop(name).whole()[0]
    if not 0 <= value <= size:
        raise InvalidInput(f"{name!r} is {value}, but the buffer has {size:,} rows")
    return int(value)


def _filled_rows(ring: Mapping[str, Column], size: int) -> int:
    """Up to the last row that is not all zeros. The small arrays usually show a full buffer."""
    filled = 0
    for column in sorted(ring.values(), key=lambda column: column.row_bytes):
        start = 0
        for chunk in column.in_pages() if filled < size else ():
            if len(found := np.flatnonzero(is_nonzero(chunk))):
                filled = max(filled, start + int(found[-1]) + 1)
            start += len(array_of(chunk))
    return filled


def _envs(by_file_name: Mapping[str, Column], ring: Mapping[str, Column]) -> int:
    """The length of the axis of environments, or 0 if there is none."""
    shape = by_file_name["rewards"].row.shape
    if len(shape) != 1 or any(column.row.shape[:1] != shape for column in ring.values()):
        return 0
    # A column of rewards beside a column of actions may be an ordinary file's. SB3 gives even one
    # discrete action an axis of its own.
    return shape[0] if shape[0] > 1 or len(by_file_name["actions"].row.shape) > 1 else 0


def _in_order(column: Column, ranges: list[range]) -> Column:
    if ranges == [range(column.rows)]:
        return column

    def within(rows: range) -> Column:
        return selected(column, len(rows), lambda row: (row >= rows.start) & (row < rows.stop))

    def chunks(step: int) -> Iterator[Chunk]:
        for rows in filter(None, ranges):
            yield from within(rows).chunks(step)

    return dataclasses.replace(column, rows=sum(map(len, ranges)), chunks=chunks)


def _without_env_axis(column: Column, envs: int) -> Column:
    row = column.row._replace(shape=column.row.shape[1:])

    def chunks(step: int) -> Iterator[Chunk]:
        for chunk in column.chunks(max(step // envs, 1)):
            array = array_of(chunk)
            yield like(chunk, array.reshape(len(array) * envs, *row.shape))

    rows = column.rows * envs
    row_bytes = column.row_bytes // envs
    return dataclasses.replace(column, rows=rows, row=row, row_bytes=row_bytes, chunks=chunks)
