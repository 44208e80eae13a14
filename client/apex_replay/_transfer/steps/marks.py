"""Turns a file's episode markers, of whatever kind, into a few columns with a row for each step."""

import enum
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from apex_replay._transfer.files.column import Chunk, Column, computed, flat, side_by_side
from apex_replay._transfer.files.column import numbers as number_column
from apex_replay._transfer.steps import field_names
from apex_replay._values.variable import Encoded
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.dtypes import is_float, precision_bits
from apex_replay_core.errors import InvalidInput


class Mark(enum.Enum):
    """What is known of a row beside its fields."""

    ROW = enum.auto()  # its number in the file
    SOURCE = enum.auto()  # names the rows that may follow each other, by the number of their last
    POSITION = enum.auto()  # the steps before it in its episode
    STARTS = enum.auto()  # an episode starts with it
    LAST = enum.auto()  # its episode ends with it
    DONE = enum.auto()  # its episode ends with it, by termination or by a time limit
    FIRST_ROW = enum.auto()  # of its episode, or -1 until that has been found
    HAS_LINGERED = enum.auto()  # `done` was already true in the row before it
    IS_RESET = enum.auto()  # it is no step, but a vector environment's reset


def check_one_value(column: Column, rows: int, may_be_text: bool = False) -> None:
    is_text = may_be_text and column.row.variable and not column.row.shape
    if column.problem or column.rows != rows:
        cause = column.problem or f"has {column.rows:,} rows for {rows:,} steps"
    elif not (column.is_number or is_text):
        cause = f"has rows of {column.row.fields()[0]}"
    else:
        return
    raise InvalidInput(
        f"{column.name!r} marks episodes, so it must have one value for each step, but it {cause}. "
        "Save every array with one row for each step, in order of time. If the rows are of several "
        "environments, add an array env_id. If each row is a whole item, use --no-episodes."
    )


def flags(name: str, chunk: Chunk, rows: Ints) -> Bools:
    """Values as flags; a NaN is false, as for an insert. `rows` are their row numbers."""
    values = flat(chunk)
    if (is_wrong := (values != 0) & (values != 1) & (values == values)).any():
        raise InvalidInput(
            f"{name!r} is {values[is_wrong][0]} in row {rows[is_wrong][0]:,}, but an "
            "array of that name marks episodes, so it must be true or false (or 1 or 0). If it "
            "means something else, give it another name with --rename."
        )
    found: Bools = values == 1
    return found


def any_of(columns: Sequence[Column], rows: int) -> Column:
    """The column that is true where any of these flags is."""

    def chunks(_: int) -> Iterator[Chunk]:
        start = 0
        for page in side_by_side({column: column for column in columns}, rows):
            own = np.arange(start, start + len(flat(page[columns[0]])))
            yield np.logical_or.reduce([flags(c.name, chunk, own) for c, chunk in page.items()])
            start += len(own)

    return number_column(columns[0].name, (rows,), np.dtype(np.bool_), chunks)


def true_before(stops: Ints, rows: int) -> Column:
    """The column that is true in the row before each of these."""
    return computed(
        "", rows, "bool", lambda row: stops[stops.searchsorted(row, "right")] == row + 1
    )


def stops_in(name: str, column: Column, rows: int) -> Ints:
    """The row after each episode's last, from an array of offsets or of lengths."""
    is_lengths = field_names.matches(field_names.LENGTHS, name)
    is_ends = not is_lengths and field_names.matches(".*_ends?", name)
    if column.is_number and column.rows <= rows + 1:
        given = column.whole()
        if ((given >= 0) & (given <= rows) & (given % 1 == 0)).all():
            stops = given.astype(np.int64)
            if is_lengths:
                stops = stops.cumsum()
            elif is_ends:
                stops += stops[-1:].tolist() == [rows - 1]  # then they are the last rows themselves
            elif stops[-1:].tolist() != [rows]:
                stops = np.append(stops, rows)
            stops = stops[1:] if stops[:1].tolist() == [0] else stops
            if stops[-1:].tolist() == [rows] and (np.diff(stops) > 0).all():
                return stops
    rule = "be positive and add up to" if is_lengths else "rise, and stay within"
    rule = "rise, and end at" if is_ends else rule
    raise InvalidInput(
        f"{column.name!r} divides the rows into episodes, so its values must {rule} the number of "
        f"steps, {rows:,}. Save it so; or, if it means something else, --skip it."
    )


class Ids:
    """The columns that say whose step each row is. Making one reads them through.

    Attributes:
        last_rows: of each id, in order.
        are_contiguous: the rows of each id lie together.
    """

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self._columns = columns
        self._rows = rows
        self._last_row: dict[Hashable, int] = {}
        start = 0
        stretches = 0
        last = None
        for ids in self._pages():
            self._last_row.update(zip(ids, itertools.count(start)))
            stretches += sum(1 for _ in itertools.groupby(ids)) - (ids[0] == last)
            start = start + len(ids)
            last = ids[-1]
        self.last_rows: Ints = np.sort(np.fromiter(self._last_row.values(), np.int64))
        self.are_contiguous = stretches == len(self._last_row)

    def sources(self) -> Column:
        """The column for Mark.SOURCE."""

        def chunks(_: int) -> Iterator[Chunk]:
            for ids in self._pages():
                yield np.fromiter(map(self._last_row.__getitem__, ids), np.int64, len(ids))

        return number_column("", (self._rows,), np.dtype(np.int64), chunks)

    def _pages(self) -> Iterator[list[Hashable]]:
        for page in side_by_side({column: column for column in self._columns}, self._rows):
            each = [_checked_ids(column.name, chunk) for column, chunk in page.items()]
            yield each[0] if len(each) == 1 else list(zip(*each, strict=True))


def _checked_ids(name: str, chunk: Chunk) -> list[Hashable]:
    values = flat(chunk)
    if not isinstance(chunk, Encoded) and is_float(values.dtype):
        # Past this, neighbouring ids have been rounded to one.
        largest = 2.0 ** precision_bits(values.dtype)
        if (is_wrong := ~(np.abs(values) < largest) | (np.floor(values) != values)).any():
            raise InvalidInput(
                f"{name!r} says where each step belongs, but has the {values.dtype} value "
                f"{values[is_wrong][0]}; save it as one integer for each row"
            )
    found: list[Hashable] = values.tolist()
    return found
