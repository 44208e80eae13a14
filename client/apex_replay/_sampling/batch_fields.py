"""Which fields a batch has: those that are fetched, and those that the client adds. No I/O."""

from collections.abc import Collection, Mapping
from typing import Any

from apex_replay_core import windows
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import path_name
from apex_replay_core.codec.schema import Schema, difference, listed
from apex_replay_core.errors import InvalidInput

Names = tuple[str, ...]

_ADDED_BY = {"table": "a mix", "fresh": "fresh_first", "uses": "max_uses"}
# What the user's functions of a Hindsight window decide.
RELABELLED = frozenset({"reward", "discount", "terminated"})


def stored_among(names: Names, added: Collection[str]) -> Names:
    """Those of the user's `fields` that the shards know."""
    stored = tuple(name for name in names if name not in added)
    if not stored:
        raise InvalidInput(f"fields has only {listed(names)}; add a field of the table's items")
    return stored


def to_fetch(stored: Names, window: windows.Window | None, schema: Schema | None) -> Names | None:
    """Adds what the client needs to finish relabelled rows. None stands for every field."""
    if not isinstance(window, windows.Hindsight) or RELABELLED.isdisjoint(stored):
        return stored
    if schema is None:  # so it is not known whether there are extras
        return None
    needed = {path_name(("next_obs", goal)) for goal in (window.achieved, window.desired)}
    needed |= {"relabelled", *RELABELLED}
    if any(field.path[0] == "extras" for field in schema.fields):
        needed.add("extras")
    return tuple(sorted(needed.union(stored)))


def add_fields(
    data: dict[str, Any], added: Mapping[str, Array], names: Names | None
) -> dict[str, Array]:
    """Puts the client's own fields in `data`, and returns those that `names` keep out of it."""
    left_out = {}
    for name, values in added.items():
        if name in data:
            raise InvalidInput(
                f"{_ADDED_BY[name]} adds a field {name!r}, but the items have one of that name; "
                "store yours under another"
            )
        if names is None or name in names:
            data[name] = values
        else:
            left_out[name] = values
    return left_out


def check_mix(schemas: Mapping[str, Schema]) -> None:
    """`schemas` are those of each table's batches."""
    (first_name, first), *others = schemas.items()
    if "table" in first.nest.names:
        raise InvalidInput(
            f"a mix adds a field 'table', but the items of table {first_name!r} have one of that "
            "name; store yours under another"
        )
    for name, schema in others:
        if schema.id != first.id and schema.nest.bare() != first.nest.with_key_order(()):
            raise InvalidInput(
                f"table {name!r} cannot be mixed with table {first_name!r}: in its batches, "
                f"{difference(first.fields, schema.fields, repr(first_name))}"
            )
        first.check_tuple_names(schema, f"table {first_name!r}")
