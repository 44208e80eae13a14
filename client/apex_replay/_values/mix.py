"""A Learner's option `table`, when it names several."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from apex_replay._values.convert import finite_number, to_dict
from apex_replay_core.errors import InvalidInput

_MAX_TABLES = 64

Tables = str | Mapping[str, float] | Sequence[str]


class Mix(NamedTuple):
    tables: tuple[str, ...]
    shares: tuple[float, ...] | None  # of a batch; None if the tables are one memory


def check_table_name(table: Any) -> None:
    if not isinstance(table, str) or not table.isprintable() or not table:
        raise InvalidInput(f"table is {table!r:.200}, but must be a name such as 'replay'")


def mix_in(table: Any) -> Mix | None:
    if not isinstance(table, Mapping | list | tuple):
        return None
    table = to_dict("table", table) if isinstance(table, Mapping) else table
    tables = tuple(table)
    for name in tables:
        check_table_name(name)
    if not 1 <= len(tables) <= _MAX_TABLES or len(set(tables)) < len(tables):
        raise InvalidInput(
            f"table is {table!r:.200}, but a mix must name 1 to {_MAX_TABLES} tables, each once"
        )
    if not isinstance(table, Mapping):
        return Mix(tables, None)
    parts = [finite_number(f"table[{name!r}]", table[name]) for name in tables]
    if min(parts) < 0 or not sum(parts):
        raise InvalidInput(
            f"table is {table!r:.200}, but the shares must be 0 or more, and not all 0"
        )
    return Mix(tables, tuple(part / sum(parts) for part in parts))
