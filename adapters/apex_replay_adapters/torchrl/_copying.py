"""Copies steps into a table with other fields, with their priorities and episodes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.torchrl._connection import EPSILON
from apex_replay_adapters.torchrl._exports import Export, exported
from apex_replay_adapters.torchrl._layout import LateKey, Layout, nest_of
from apex_replay_adapters.torchrl._tensordicts import (
    Key,
    Steps,
    blank_like,
    put_together,
    take_apart,
)
from apex_replay_server import Local

Ints = NDArray[np.int64]
_NO_INTS = np.empty(0, np.int64)
_MOST_PARTS = 256  # inserts for one page


class Moves(NamedTuple):
    """Where copied steps went. Each array has an entry for each step."""

    old_keys: Ints = _NO_INTS  # in ascending order
    new_keys: Ints = _NO_INTS
    episodes: Ints = _NO_INTS  # their names in the new table, if it has episodes

    def keys_now(self, keys: Ints) -> Ints:
        """Keys that were not moved stay as they are."""
        if not len(self.old_keys) or not len(keys) or keys.min() > self.old_keys[-1]:
            return keys
        rows, is_moved = self._find(keys)
        return np.where(is_moved, self.new_keys[rows], keys)

    def episodes_of(self, keys: Ints) -> Ints:
        """-1 for a key that was not moved."""
        if not len(self.episodes):
            return np.full(len(keys), -1)
        rows, is_moved = self._find(keys)
        return np.where(is_moved, self.episodes[rows], -1)

    def then(self, later: "Moves") -> "Moves":
        """The keys of both copies, of the steps that are still there."""
        is_live = np.isin(self.new_keys, later.old_keys)
        old_keys = np.concatenate([self.old_keys[is_live], later.old_keys])
        new_keys = np.concatenate([later.keys_now(self.new_keys[is_live]), later.new_keys])
        order = old_keys.argsort()
        return Moves(old_keys[order], new_keys[order])

    def _find(self, keys: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        rows = self.old_keys.searchsorted(keys).clip(max=len(self.old_keys) - 1)
        return rows, self.old_keys[rows] == keys


class Conversion:
    """Lays out pages of steps as a new table would. It owns that layout, from the first page on.

    With `wider`, the steps get blanks for the keys that only those steps have.
    """

    def __init__(self, has_spare: bool, has_slices: bool, wider: Steps | None = None) -> None:
        self._has_spare, self._has_slices = has_spare, has_slices
        self._wider = wider.leaves if wider else {}
        self._late_keys: dict[Key, LateKey] = {}
        self._layout: Layout | None = None

    def steps_of(self, page: ar.Items) -> Steps:
        steps = take_apart(put_together(nest_of(page.data, self._late_keys), len(page)))
        for key, leaf in self._wider.items():
            if key not in steps.leaves:
                steps.leaves[key] = blank_like(leaf, (steps.rows, *leaf.shape[1:]))
        return steps

    def columns(self, steps: Steps) -> dict[str, Any]:
        if self._layout is None:
            leaves = {key: leaf for key, leaf in steps.leaves.items() if key not in self._late_keys}
            with_fields = steps._replace(leaves=leaves)
            self._layout = Layout.for_steps(with_fields, self._has_spare, self._has_slices)
        return self._layout.columns(steps, self._late_keys)


def copy_steps(
    source: ar.Client, target: ar.Client, conversion: Conversion, first_episode: int
) -> Moves:
    """`source` has one shard, and `target` is empty. Episodes are named from `first_episode` on."""
    info, episodes = source.info(), _NO_INTS
    if info.episodes:
        with exported(source) as export:
            episodes = first_episode + export.episodes()
    old_keys, new_keys, done = [_NO_INTS], [_NO_INTS], 0
    for page in source.scan():
        priorities = np.maximum(page.priority - EPSILON, 0)  # to which the insert adds it again
        names, steps = episodes[done : done + len(page)], conversion.steps_of(page)
        for rows in _parts(names):
            columns = conversion.columns(steps.part(rows))
            own_names = names[rows] if info.episodes else None
            new_keys.append(target.insert(columns, priorities[rows], own_names))
        old_keys.append(page.key)
        done += len(page)
    if (kept := target.info().size) < done:
        raise ar.InvalidInput(
            f"the buffer must copy its {done:,} steps, but there is memory for only {kept:,} more"
        )
    return Moves(np.concatenate(old_keys), np.concatenate(new_keys), episodes)


def _parts(episodes: Ints) -> list[slice]:
    """Splits a page before each return of an episode, since an insert groups rows by episode.

    So the steps keep their order, in which they will leave. Steps that were added one at a time
    would take too many inserts, and are grouped.
    """
    starts, seen = [0], set[int]()
    for row in np.flatnonzero(np.diff(episodes, prepend=-1)).tolist():
        if episodes.item(row) in seen:
            starts.append(row)
            seen.clear()
        seen.add(episodes.item(row))
    if len(starts) > _MOST_PARTS:
        return [slice(None)]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, None])]


@contextlib.contextmanager
def scratch_table(capacity: int) -> Iterator[ar.Client]:
    with Local(**_table.own_options(capacity, 1, EPSILON)) as local, ar.Client(local) as client:
        yield client


@contextlib.contextmanager
def with_spare(export: Export, has_slices: bool) -> Iterator[Export]:
    """The same steps with a spare field, as a table with several writers needs."""
    with scratch_table(export.size) as loaded, scratch_table(export.size) as converted:
        loaded.import_from(export.path)
        copy_steps(loaded, converted, Conversion(True, has_slices), 0)
        with exported(converted) as result:
            yield result
