"""The columns of the windows that have a row for each step: Sequence and Episode.

A step that does not exist is zeros. With a StepActor's fields, obs has the last step's next_obs in
the row after that step's, and there is no next_obs.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.episodes.step_records import Columns, StepRecords


class _SameRows(NamedTuple):
    """The fields of which a Sequence keeps the same rows."""

    fields: tuple[int, ...]
    obs: tuple[int, ...]  # those among them that are of obs,
    next_obs: tuple[int, ...]  # and their counterparts
    rows: Ints | None  # None for all


class _Plan(NamedTuple):
    groups: list[_SameRows]
    mask_rows: Ints | None


def cut_sequences(steps: StepRecords, window: windows.Sequence, exists: Bools) -> Columns:
    """`exists` has a row for each window. Only the rows that `at` leaves are read."""
    groups, mask_rows = _plan(steps.schema, window)
    columns: Columns = {("mask",): exists if mask_rows is None else exists[:, mask_rows]}
    for group in groups:
        columns.update(_rows_of(steps, group, exists))
        if group.obs:
            _add_last_obs(steps, group, exists, columns)
    return columns


def _rows_of(steps: StepRecords, group: _SameRows, exists: Bools) -> Columns:
    length = exists.shape[1]
    if group.rows is None:
        columns = steps.columns(group.fields)
    else:
        within = np.minimum(group.rows, length - 1)  # obs's extra row is no step's
        starts = np.arange(0, exists.size, length)
        columns = steps.columns(group.fields, (starts[:, None] + within).reshape(-1))
        exists = exists[:, within] & (group.rows < length)
    (absent,) = (~exists).reshape(-1).nonzero()
    if len(absent):
        _set_to_zero(steps, group.fields, columns, absent)
    return {path: own.reshape(exists.shape + own.shape[1:]) for path, own in columns.items()}


def _add_last_obs(steps: StepRecords, group: _SameRows, exists: Bools, columns: Columns) -> None:
    """Puts each window's last next_obs into obs, where that keeps the row after the last step."""
    count, length = exists.shape
    stops = stops_of(exists)
    if group.rows is None:
        in_batch = np.arange(count)
        in_window = stops
    else:
        in_batch, in_window = (group.rows == stops[:, None]).nonzero()
    lasts = steps.columns(group.next_obs, in_batch * length + stops[in_batch] - 1)
    for field, last in zip(group.obs, lasts.values(), strict=True):
        path = steps.schema.fields[field].path
        if group.rows is None:
            extra_row = np.full_like(columns[path][:, :1], steps.zero(field))
            columns[path] = np.concatenate([columns[path], extra_row], axis=1)
        columns[path][in_batch, in_window] = last


def cut_episodes(steps: StepRecords, exists: Bools) -> Columns:
    """The rows of episodes, back to back. In one that does not exist stands the step before it."""
    next_obs = next_obs_of(steps.schema)
    fields = tuple(f for f in range(len(steps.schema.fields)) if f not in next_obs.values())
    columns = steps.columns(fields)
    (extra,) = (~exists).nonzero()
    if len(extra):
        _set_to_zero(steps, fields, columns, extra)
        lasts = steps.columns(tuple(next_obs.values()), extra)
        for obs, last in zip(next_obs, lasts.values(), strict=True):
            columns[steps.schema.fields[obs].path][extra] = last
    return columns | {("mask",): exists}


def stops_of(exists: Bools) -> Ints:
    """For each window, the row after its last step."""
    stops: Ints = exists.shape[1] - exists[:, ::-1].argmax(axis=1)
    return stops


def steps_used(schema: Schema, window: windows.Sequence, fields: Collection[int]) -> Bools:
    """The steps from which a window takes any of these fields, but for the last one's next_obs."""
    length = windows.steps_read(window)
    is_used = np.zeros(length + 1, np.bool_)
    for group in _plan(schema, window).groups:
        if any(field in fields for field in group.fields):
            is_used[slice(None) if group.rows is None else group.rows] = True
    return is_used[:length]


@functools.lru_cache(maxsize=64)
def next_obs_of(schema: Schema) -> dict[int, int]:
    """For each field of obs, that of next_obs. It is empty unless they are a StepActor's."""
    by_path = {field.path: index for index, field in enumerate(schema.fields)}
    return {
        index: by_path["next_obs", *path[1:]]
        for path, index in by_path.items()
        if windows.has_extra_row(schema, path)
    }


@functools.lru_cache(maxsize=64)
def _plan(schema: Schema, window: windows.Sequence) -> _Plan:
    chosen = windows.rows_chosen(schema, windows.steps_read(window), window.at)
    next_obs = next_obs_of(schema)
    by_rows: dict[tuple[int, ...] | None, list[int]] = {}
    for index, field in enumerate(schema.fields):
        if index not in next_obs.values():
            by_rows.setdefault(chosen.get(field.path), []).append(index)
    groups = []
    for rows, fields in by_rows.items():
        obs = tuple(field for field in fields if field in next_obs)
        counterparts = tuple(next_obs[field] for field in obs)
        groups.append(_SameRows(tuple(fields), obs, counterparts, np.array(rows) if rows else None))
    mask_rows = chosen.get(("mask",))
    return _Plan(groups, np.array(mask_rows) if mask_rows else None)


def _set_to_zero(steps: StepRecords, fields: tuple[int, ...], columns: Columns, rows: Ints) -> None:
    for field, column in zip(fields, columns.values(), strict=True):
        column[rows] = steps.zero(field)
