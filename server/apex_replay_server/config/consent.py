"""Refuses options that would cost a table items or priorities, unless the user has allowed that.

Each shard says how its part of each table fits the new options. The decision is for all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from apex_replay_core import names
from apex_replay_core.errors import InvalidInput


@dataclass(frozen=True)
class Fit:
    """What new options would do to one table on one shard."""

    size: int
    dropped: int = 0
    clipped: int = 0
    # Options with which this shard would lose nothing. None stands for an option's default.
    keep_with: dict[str, float | None] = field(default_factory=dict)
    are_oldest: bool = True  # the dropped items


Fits = dict[str, Fit]  # of one shard, by table
Sizes = dict[str, list[int]]  # by table, each shard's


def decide(
    fits: Sequence[Fits],
    measure: Callable[[Sizes], Sequence[Fits]],
    shard_count: int,
    allow_drop: bool,
) -> None:
    """Takes the fits of this machine's shards, and raises InvalidInput for a loss not allowed.

    What a shard may keep depends on the others' sizes, so `measure` tells it those. The sizes of
    peers are not known here.
    """
    if 1 < len(fits) == shard_count:
        tables = {table for own in fits for table in own}
        fits = measure({table: [own.get(table, Fit(0)).size for own in fits] for table in tables})
    if not allow_drop:
        check(fits)


def check(fits: Sequence[Fits]) -> None:
    """Raises InvalidInput if any shard would lose anything."""
    losses = []
    for table in sorted({table for own in fits for table in own}):
        parts = [own[table] for own in fits if table in own]
        if any(part.dropped or part.clipped for part in parts):
            losses.append(f"table {table!r}: {_loss(parts)}{_where(table)}")
    if losses:
        raise InvalidInput(
            f"{'; '.join(losses)}. To lose them for good, add --allow-drop, or allow_drop=True."
        )


def _where(table: str) -> str:
    """Flags and keywords do not reach a stored table that the start does not name."""
    if table == names.DEFAULT_TABLE:
        return ""
    return f" (give that in the table's section: [tables.{table}] in a config file, or `tables=`)"


def _loss(parts: Sequence[Fit]) -> str:
    size = sum(part.size for part in parts)
    effects = []
    if dropped := sum(part.dropped for part in parts):
        which = "the oldest " if all(part.are_oldest for part in parts) else ""
        effects.append(f"drop {which}{dropped:,}")
    if clipped := sum(part.clipped for part in parts):
        effects.append(f"lower the priorities of {clipped:,}")
    remedies = []
    for option in sorted({option for part in parts for option in part.keep_with}):
        values = [part.keep_with[option] for part in parts if option in part.keep_with]
        highest = max((value for value in values if value is not None), default="default")
        remedies.append(f"--{option.replace('_', '-')} {highest}")
    return (
        f"these options would {' and '.join(effects)} of its {size:,} stored items, which "
        f"{' '.join(remedies)} would keep"
    )
