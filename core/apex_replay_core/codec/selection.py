"""Fields as users name them: "reward", "extras.latent", "obs[0]", or a whole branch like "obs".

Clients and shards both work out here which fields `fields=` keeps, and which are `writable`.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from apex_replay_core import limits
from apex_replay_core.codec.nest import ARRAY, DICT, NONE, Nest, Path, path_name
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.errors import InvalidInput

# Neighbouring items share their observations, and the flags decide where episodes end.
NEVER_WRITABLE = ("obs", "next_obs", "terminated", "truncated")


class Selection(NamedTuple):
    """Some of the fields of the schema `whole`. Field i of `schema` is fields[i] of that."""

    fields: tuple[int, ...]
    schema: Schema
    whole: Schema


def checked_names(option: str, names: Any) -> tuple[str, ...]:
    """A user's name or list of names, sorted and each once."""
    given = [names] if isinstance(names, str) else names
    is_list = isinstance(given, Iterable) and not isinstance(given, (bytes, dict))
    given = list(given) if is_list else []
    if not given or not all(isinstance(name, str) and name for name in given):
        raise InvalidInput(
            f"{option} is {names!r:.60}, but must be a list of one or more names of fields, such "
            "as ['reward', 'extras.latent'], or None"
        )
    distinct = sorted(set(map(str, given)))
    if len(distinct) > limits.FIELDS:
        raise InvalidInput(f"{option} has {len(distinct):,} names; the limit is {limits.FIELDS:,}")
    return tuple(distinct)


def fields_named(schema: Schema, names: Iterable[str], option: str) -> tuple[int, ...]:
    """The rising indices of the fields at or under these names, which the `option` has given."""
    branches = _branches(schema)
    found = set[int]()
    for name in names:
        if name not in branches:
            known = listed(field.name for field in schema.fields)
            raise InvalidInput(f"{option} has {name!r:.100}, but the items have only {known}")
        found.update(branches[name])
    return tuple(sorted(found))


@functools.lru_cache(maxsize=64)
def _branches(schema: Schema) -> dict[str, list[int]]:
    """By the name of each field and container, the fields at or under it."""
    branches: dict[str, list[int]] = {}
    for index, field in enumerate(schema.fields):
        for depth in range(1, len(field.path) + 1):
            branches.setdefault(path_name(field.path[:depth]), []).append(index)
    return branches


@functools.lru_cache(maxsize=64)
def select(schema: Schema, names: tuple[str, ...]) -> Selection:
    """What `fields=names` leaves. A dict lacks its other keys, and a tuple has None for them."""
    fields = fields_named(schema, names, "fields")
    if not any(schema.field_bytes[field] for field in fields):
        raise InvalidInput(f"fields has only empty arrays, {listed(names)}; add one with values")
    return selection_of(schema, fields)


@functools.lru_cache(maxsize=64)
def selection_of(schema: Schema, fields: tuple[int, ...]) -> Selection:
    """`fields` must rise."""
    paths = {schema.fields[field].path for field in fields}
    nest = _pruned(schema.nest, (), paths)
    assert nest is not None
    return Selection(fields, Schema(nest), schema)


def _pruned(nest: Nest, path: Path, kept: Collection[Path]) -> Nest | None:
    """None if no array is left of it."""
    if nest.kind == ARRAY:
        return nest if path in kept else None
    children = [_pruned(child, (*path, key), kept) for key, child in nest.children_by_key().items()]
    left = [index for index, child in enumerate(children) if child is not None]
    if not left:
        return None
    if nest.kind != DICT:
        return nest._replace(children=tuple(child or Nest(NONE) for child in children))
    order = tuple(left.index(index) for index in nest.order if index in left)
    return nest._replace(
        children=tuple(child for child in children if child is not None),
        names=tuple(nest.names[index] for index in left),
        order=() if list(order) == sorted(order) else order,
    )


def check_writable_names(names: Iterable[str]) -> None:
    for name in names:
        if name.replace("[", ".").split(".")[0] in NEVER_WRITABLE:
            raise InvalidInput(
                f"writable has {name!r:.100}, but {', '.join(NEVER_WRITABLE)} and their parts "
                "cannot be written; keep what changes in a field of its own, such as in extras"
            )


def writable_fields(schema: Schema, names: Sequence[str]) -> tuple[int, ...]:
    """The fields that the table option `writable` names. Refuses a schema that lacks one."""
    return _writable_fields(schema, tuple(names))


@functools.lru_cache(maxsize=64)
def _writable_fields(schema: Schema, names: tuple[str, ...]) -> tuple[int, ...]:
    try:
        return fields_named(schema, names, "the table's option writable")
    except InvalidInput as error:
        raise InvalidInput(f"{error}. Give each item that field, or correct the option.") from None


def writable_among(schema: Schema, names: Iterable[str]) -> set[int]:
    """As `writable_fields`, but it skips the names that the schema lacks."""
    return {field for name in names for field in _branches(schema).get(name, ())}
