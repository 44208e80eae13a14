"""`Client.write` and `Learner.write`: checked whole against each table, before anything is sent."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from apex_replay._backend import Backend, Feed
from apex_replay._batch import Batch, keys_in, own_array, tables_of_rows
from apex_replay._deadlines import Deadline
from apex_replay._sampling.rounds import Drawn
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import Write
from apex_replay._table_calls import check_shards_of
from apex_replay._values.convert import key_array
from apex_replay._values.new_values import NewValues
from apex_replay_core import keys as key_rules
from apex_replay_core import limits, write_format
from apex_replay_core.arrays import Ints
from apex_replay_core.codec import field_values, values
from apex_replay_core.errors import InvalidInput

_Result = TypeVar("_Result")


def write(backend: Backend, batch_or_keys: Any, new: NewValues, deadline: Deadline) -> int:
    """For a Client. Returns how many distinct keys were live."""
    keys = _checked_keys(keys_in(batch_or_keys, backend.table), backend, deadline)

    def attempt() -> int:
        fitted = _fitted(backend, 0, keys, new)
        return backend.write(fitted, 0, deadline) if fitted else 0

    return _with_latest_schemas(backend, attempt, deadline)


class WriteBack:
    """Gives a Learner's feed its writes, and the updates of a mix. Any thread may use it.

    A key does not name its table, but each table's keys lie in a range of their own. So for a mix,
    this remembers the lowest and highest key that each table has given to the Learner.
    """

    def __init__(self, backend: Backend, feed: Feed) -> None:
        self._backend = backend
        self._feed = feed
        # By table. A set's methods are atomic, and only inner keys leave it, so it needs no lock.
        self._key_ranges: dict[int, set[int]] = {}

    def note_mixed_batch(self, drawn: Drawn) -> None:
        """Call it with each batch of a mix."""
        assert drawn.table is not None
        views = self._backend.views
        if drawn.step_key is None and not any(view.settings.writable for view in views):
            return
        for table in range(len(views)):
            is_own = drawn.table == table
            keys = drawn.key[is_own]
            if drawn.step_key is not None:
                keys = np.append(keys, drawn.step_key[is_own])
                keys = keys[keys != key_rules.NONE]
            if len(keys):
                ends = self._key_ranges.setdefault(table, set())
                ends.update((int(keys.min()), int(keys.max())))
                ends.difference_update(sorted(ends)[1:-1])

    def update_mix(self, batch_or_keys: Any, td_errors: Any) -> None:
        keys, tables = self._keys_and_tables(batch_or_keys)
        shards = max(view.most_shards for view in self._backend.views)
        updates = Updates.checked(keys, td_errors, shards)
        tables = tables[keys != key_rules.NONE]
        for table in set(tables.tolist()):
            self._feed.update(updates.rows(tables == table), table)

    def write(self, batch_or_keys: Any, new: NewValues) -> None:
        backend = self._backend
        deadline = backend.guard.deadline()
        if backend.mix:
            keys, tables = self._keys_and_tables(batch_or_keys)
            keys = _checked_keys(keys, backend, deadline)
            keys_by_table = {
                table: np.where(tables == table, keys, key_rules.NONE)
                for table in np.unique(tables[keys != key_rules.NONE]).tolist()
            }
        else:
            keys = keys_in(batch_or_keys, backend.table)
            keys_by_table = {0: _checked_keys(keys, backend, deadline)}

        def attempt() -> None:
            writes = {
                table: fitted
                for table, keys in keys_by_table.items()
                if (fitted := _fitted(backend, table, keys, new))
            }
            self._feed.write(writes, deadline)

        _with_latest_schemas(backend, attempt, deadline)

    def _keys_and_tables(self, batch_or_keys: Any) -> tuple[Ints, Ints]:
        """The keys of a mix, and for each of them the index of its table."""
        if isinstance(batch_or_keys, Batch) or not self._key_ranges:
            tables = tables_of_rows(batch_or_keys, self._backend.tables)
            return key_array(own_array(batch_or_keys, "key")), tables
        keys = key_array(batch_or_keys)
        tables = np.zeros(keys.shape, np.int64)
        matches = (keys == key_rules.NONE).astype(np.int64)
        for table, known in self._key_ranges.copy().items():
            if ends := sorted(known):
                is_own = (keys >= ends[0]) & (keys <= ends[-1])
                tables[is_own] = table
                matches += is_own
        if (is_unknown := matches != 1).any():
            key_rules.check_or_none(keys.reshape(-1), range(limits.SHARDS))
            raise InvalidInput(
                f"this Learner mixes tables, and cannot tell which of them has the key "
                f"{keys[is_unknown][0]}. Give it a batch that it has drawn, or keys from those; "
                "for other keys, use a Client of their table."
            )
        return keys, tables


def _checked_keys(given: Any, backend: Backend, deadline: Deadline) -> Ints:
    keys = key_array(given)
    key_rules.check_or_none(keys.reshape(-1), range(limits.SHARDS))
    check_shards_of(keys.reshape(-1), backend, deadline)
    return keys


def _fitted(backend: Backend, table: int, keys: Ints, new: NewValues) -> Write | None:
    """None if the table has no items, so that every key is stale."""
    view = backend.views[table]
    if (schema := view.schema) is None:
        if len(view.live()) < len(view.shards):  # the shard that is down may have items
            raise view.obstacle()
        return None
    try:
        columns, borrowed = new.fit(schema, keys.shape, backend.guard.warn)
        field_values.check_writable(schema, view.settings.writable, list(columns))
    except InvalidInput as error:
        if backend.mix:
            raise InvalidInput(f"table {view.table!r}: {error}") from None
        raise
    if keys.size and not schema.variable.keys().isdisjoint(columns):
        sizes = write_format.row_bytes(columns, np.arange(keys.size))
        values.check_item_bytes(f"row {sizes.argmax():,}", int(sizes.max()))
    return Write(schema, keys.reshape(-1), columns, borrowed)


def _with_latest_schemas(
    backend: Backend, attempt: Callable[[], _Result], deadline: Deadline
) -> _Result:
    """Calls `attempt`, and again if it has failed because a table was cleared and filled anew.

    The shards are asked only then, or if a table's schema is unknown, so most writes ask nothing.
    """

    def known() -> list[object]:
        return [(view.schema and view.schema.id, view.settings.writable) for view in backend.views]

    for table, view in enumerate(backend.views):
        if view.schema is None:
            backend.describe_table(table, deadline)
    before = known()
    try:
        return attempt()
    except InvalidInput:
        for table, view in enumerate(backend.views):
            if view.live():
                backend.describe_table(table, deadline)
        if known() == before:
            raise
    return attempt()
