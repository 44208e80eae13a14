"""Cuts windows around drawn steps. Window in replay.proto says what each holds.

A window is an ordinary item, of the schema that `windows.schema_of` gives. Its record is put
together from those of its steps, and their frames stay encoded. Only a window whose steps were
encoded in different ways is decoded here.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from apex_replay_proto import limits, windows
from apex_replay_proto.arrays import Array, Bools, Ints
from apex_replay_proto.codec.blocks import Layout, Split
from apex_replay_proto.codec.schema import Path, Schema
from apex_replay_proto.windows import Hindsight, NStep, Sequence, Window
from apex_replay_server.memory.episodes import ANY_LENGTH, Episodes
from apex_replay_server.memory.located import NO_POSITIONS, Located, Windows
from apex_replay_server.memory.step_records import StepRecords

_NUMBERS = (("reward",), ("terminated",), ("truncated",), ("step_discount",))

Columns = dict[Path, Array]


class _Fields(NamedTuple):
    """The fields of a table's steps, by what a window does with them."""

    by_path: dict[Path, int]
    computed_from: list[int]
    replacements: list[tuple[int, int]]  # a field, and another whose values may stand in its column


def cut(
    window: Window,
    numbers: Ints,
    schema: Schema,
    episodes: Episodes,
    locate: Callable[[Ints], Located],
    rng: np.random.Generator,
    plain: bool,
) -> list[Windows]:
    """The windows of these live steps."""
    steps = _steps_of(window, numbers, episodes, rng)
    exists = steps >= 0
    # The drawn step is read in place of any that does not exist.
    located = locate(np.where(exists, steps, numbers[:, None]).reshape(-1))
    layouts = located.layout_numbers.reshape(steps.shape)
    if plain or len(located.layouts) == 1:
        return [_group(window, schema, located, exists, None if plain else 0, NO_POSITIONS)]
    of_rows = np.where((layouts == layouts[:, :1]).all(axis=1), layouts[:, 0], -1)
    groups, places = [], np.arange(steps.size).reshape(steps.shape)
    for number in np.unique(of_rows).tolist():
        rows = np.flatnonzero(of_rows == number)
        own, layout = located.rows(places[rows].reshape(-1)), None if number < 0 else number
        groups.append(_group(window, schema, own, exists[rows], layout, rows.astype(np.uint32)))
    return groups


def _steps_of(window: Window, numbers: Ints, episodes: Episodes, rng: np.random.Generator) -> Ints:
    """A row of steps for each window, with -1 where there is none."""
    if isinstance(window, NStep):
        return episodes.follow(numbers, 0, window.n)
    if isinstance(window, Sequence):
        return episodes.follow(numbers, -window.burn_in, window.burn_in + window.length)
    # The drawn step, and the one whose achieved goal it takes.
    before, after = episodes.extent(
        numbers, ANY_LENGTH * (window.strategy == "episode"), ANY_LENGTH
    )
    offsets = after if window.strategy == "final" else rng.integers(-before, after + 1)
    steps = np.empty((len(numbers), 2), np.int64)
    steps[:, 0], steps[:, 1:] = numbers, episodes.follow(numbers, offsets, 1)
    steps[rng.random(len(numbers)) >= window.share, 1] = -1
    return steps


def _group(
    window: Window,
    schema: Schema,
    located: Located,
    exists: Bools,
    layout_number: int | None,
    positions: Array,
) -> Windows:
    """Windows whose steps all have this layout; or, with None, any."""
    goals = (window.achieved, window.desired) if isinstance(window, Hindsight) else None
    fields, result = _fields(schema, goals), windows.schema_of(schema, window)
    layout = None if layout_number is None else located.layouts[layout_number]
    if layout and _can_stay_encoded(layout, fields, exists.shape[1]):
        steps = StepRecords.as_stored(schema, layout, located)
    else:
        steps = StepRecords.decoded(schema, located)
    if isinstance(window, Sequence):
        columns = _sequences(steps, fields, exists)
    elif isinstance(window, NStep):
        columns = _n_steps(steps, fields, exists, window.gamma)
    else:
        columns = _relabelled(steps, fields, exists[:, 1], window.gamma)

    count, cuts = len(exists), {schema.fields[s.field].path: s for s in steps.layout.splits}
    values, frames, splits = [], [np.empty((count, 0), np.int64)], []
    for index, (path, dtype, _) in enumerate(result.fields):
        if split := cuts.get(path):
            frames.append(columns[path].reshape(count, -1))
            splits.append(Split(index, frames[-1].shape[1] // split.parts, *split[2:]))
        else:
            values.append(np.ascontiguousarray(columns[path], dtype))
    all_frames = np.concatenate(frames, axis=1) if splits else frames[0]
    return Windows(steps.segments, result, tuple(splits), values, all_frames, positions)


@functools.lru_cache(maxsize=64)
def _fields(schema: Schema, goals: tuple[str, str] | None) -> _Fields:
    by_path = {field.path: index for index, field in enumerate(schema.fields)}
    if not windows.has_step_fields(schema):
        return _Fields(by_path, [], [])
    replacements = []
    for (name, *rest), index in by_path.items():
        if goals is None and name == "obs":
            replacements.append((index, by_path["next_obs", *rest]))
        elif goals and name in ("obs", "next_obs") and rest[0] == goals[1]:
            replacements.append((index, by_path["next_obs", goals[0], *rest[1:]]))
    return _Fields(by_path, [by_path[path] for path in _NUMBERS if path in by_path], replacements)


def _can_stay_encoded(layout: Layout, fields: _Fields, steps: int) -> bool:
    if not layout.splits:
        return True
    cuts = dict(zip(layout.pooled, layout.shapes.tolist(), strict=True))
    return (
        layout.references * steps <= limits.FRAMES_PER_ITEM
        and not cuts.keys() & fields.computed_from
        and all(cuts.get(field) == cuts.get(other) for field, other in fields.replacements)
    )


def _sequences(steps: StepRecords, fields: _Fields, exists: Bools) -> Columns:
    (count, length), absent = exists.shape, np.flatnonzero(~exists)
    columns: Columns = {}
    for path, field in fields.by_path.items():
        if not (fields.replacements and path[0] == "next_obs"):
            column = steps.column(field)
            column[absent] = steps.zero(field)
            columns[path] = column.reshape(count, length, *column.shape[1:])
    rows, stops = np.arange(count), length - exists[:, ::-1].argmax(axis=1)
    last = steps.rows(rows * length + stops - 1)
    for obs, next_obs in fields.replacements:
        column = columns[path := steps.schema.fields[obs].path]
        columns[path] = np.concatenate([column, np.full_like(column[:, :1], steps.zero(obs))], 1)
        columns[path][rows, stops] = last.column(next_obs)
    columns.setdefault(("mask",), exists)
    return columns


def _n_steps(steps: StepRecords, fields: _Fields, exists: Bools, gamma: float) -> Columns:
    """The sums go in the order of an Actor's, so that they round alike."""
    count, n = exists.shape
    rewards = steps.column(fields.by_path["reward",]).astype(np.float64)
    shape, rewards = rewards.shape[1:], rewards.reshape(count, n, -1)
    gammas = _gammas(steps, fields, gamma).reshape(count, n)
    absent = np.flatnonzero(~exists)
    rewards.reshape(count * n, -1)[absent], gammas.reshape(-1)[absent] = 0, 1
    reward, discount = rewards[:, 0].copy(), gammas[:, 0].copy()
    starts = np.arange(0, count * n, n)
    ends = starts.copy()
    for offset in range(1, n):
        reward += discount[:, None] * rewards[:, offset]
        discount *= gammas[:, offset]
        ends += exists[:, offset]
    columns = _transitions(steps.rows(starts), steps.rows(ends), fields)
    discount[columns["terminated",]] = 0
    return columns | {("reward",): reward.reshape(count, *shape), ("discount",): discount}


def _relabelled(steps: StepRecords, fields: _Fields, is_relabelled: Bools, gamma: float) -> Columns:
    rows = np.flatnonzero(is_relabelled)
    drawn, goals = steps.rows(np.arange(0, len(steps.records), 2)), steps.rows(2 * rows + 1)
    columns = _transitions(drawn, drawn, fields)
    for desired, achieved in fields.replacements:
        columns[steps.schema.fields[desired].path][rows] = goals.column(achieved)
    return columns | {("discount",): _gammas(drawn, fields, gamma), ("relabelled",): is_relabelled}


def _transitions(first: StepRecords, last: StepRecords, fields: _Fields) -> Columns:
    columns: Columns = {}
    for path, field in fields.by_path.items():
        if path[0] in ("terminated", "truncated"):
            columns[path] = last.column(field).reshape(-1).astype(np.bool_, copy=False)
        elif path[0] != "step_discount":
            columns[path] = (last if path[0] == "next_obs" else first).column(field)
    return columns


def _gammas(steps: StepRecords, fields: _Fields, gamma: float) -> Array:
    if (field := fields.by_path.get(("step_discount",))) is None:
        return np.full(len(steps.records), gamma)
    return np.multiply(steps.column(field).reshape(-1), gamma, dtype=np.float64)
