"""Cuts windows around drawn steps. Window in replay.proto says what each kind holds.

A window is an ordinary item, of the schema that `windows.schema_of` gives. Its record is put
together from those of its steps, and their frames stay encoded. Only a window whose steps were
encoded in different ways is decoded here.

An Episode is cut as a window of one step for each of its rows, so that no padding is sent.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import limits, windows
from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec import values
from apex_replay_core.codec.blocks import Layout, Splits
from apex_replay_core.codec.nest import Path
from apex_replay_core.codec.schema import Schema
from apex_replay_core.dtypes import is_float
from apex_replay_core.errors import InvalidInput
from apex_replay_core.windows import Episode, Hindsight, NStep, Sequence, Window
from apex_replay_server.table import kernels
from apex_replay_server.table.episodes import sequences
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.episodes.step_records import Columns, StepRecords
from apex_replay_server.table.store.groups import NO_POSITIONS, Windows
from apex_replay_server.table.store.located import Located


class _Fields(NamedTuple):
    """The fields of a table's steps, by what a window does with them."""

    every: tuple[int, ...]
    must_be_decoded: tuple[int, ...] = ()  # a window computes with them, or casts them
    summed: tuple[int, ...] = ()  # the reward, and any step_discount
    of_first: tuple[int, ...] = ()  # a transition takes these from its first step,
    of_last: tuple[int, ...] = ()  # and these from its last
    # Values of replacing[i] go into the column of replaced[i]: next_obs into a Sequence's obs, or
    # an achieved goal into a desired one.
    replaced: tuple[int, ...] = ()
    replacing: tuple[int, ...] = ()


class WindowSteps(NamedTuple):
    """The steps of some windows: a row for each window."""

    window: Window
    schema: Schema
    located: Located  # the drawn step stands in place of any that does not exist
    exists: Bools  # (windows, steps)
    keys: Ints | None  # as SampleResponse.step_keys has them


def check_draws(schema: Schema, window: Window, draws: int, episodes: Episodes) -> None:
    """Refuses a window that such a table cannot have, or too many of them for one request."""
    windows.schema_of(schema, window)
    advice = "use a smaller batch or window"
    if isinstance(window, Episode):
        window = Episode(min(window.max_length, max(episodes.longest, 1)))
        advice = "use a smaller batch or max_length"
    if draws > (most := windows.most_draws(schema, window)):
        raise InvalidInput(
            f"{draws:,} windows of {windows.steps_read(window):,} steps are too much for "
            f"one draw, which takes {most:,} of them; {advice}"
        )


def steps_for(
    window: Window,
    numbers: Ints,
    schema: Schema,
    episodes: Episodes,
    locate: Callable[[Ints], Located],
    keys_of: Callable[[Ints], Ints],
    rng: np.random.Generator,
) -> WindowSteps:
    """Finds the steps of the window around each of these live steps. `cut` then reads them."""
    if isinstance(window, Episode):
        return _episode_rows(window, numbers, schema, episodes, locate, keys_of)
    steps = _steps_of(window, numbers, episodes, rng)
    exists = steps >= 0
    live_steps = np.where(exists, steps, numbers[:, None]).reshape(-1)
    keys = None
    if isinstance(window, Sequence):
        keys = keys_of(live_steps).reshape(steps.shape)
        keys[~exists] = -1
    return WindowSteps(window, schema, locate(live_steps), exists, keys)


def _episode_rows(
    window: Episode,
    firsts: Ints,
    schema: Schema,
    episodes: Episodes,
    locate: Callable[[Ints], Located],
    keys_of: Callable[[Ints], Ints],
) -> WindowSteps:
    """In an episode's extra row, which does not exist, its last step stands again."""
    steps = episodes.onward(firsts, episodes.lengths(firsts) + 1)
    exists = steps >= 0
    (extra,) = (~exists).nonzero()
    steps[extra] = steps[extra - 1]
    keys = keys_of(steps)
    keys[extra] = -1
    if not windows.has_step_fields(schema):
        steps = steps[exists]
        exists = exists[exists]
    return WindowSteps(window, schema, locate(steps), exists[:, None], keys)


def cut(steps: WindowSteps, plain: bool) -> list[Windows]:
    """The windows, in groups of one layout, or with `plain` in one group with nothing encoded.

    Cold steps are read from the disk here. No table is used, so any thread may call this.
    """
    window, schema, located, exists, _ = steps
    if located.log:
        located = located.read(_needs_frames(steps, plain))
    layouts = located.layout_numbers.reshape(exists.shape)
    if plain or len(located.layouts) == 1:
        return [_group(window, schema, located, exists, None if plain else 0, NO_POSITIONS)]
    # Each window's layout, or -1 if its steps have several.
    of_rows = np.where((layouts == layouts[:, :1]).all(axis=1), layouts[:, 0], -1)
    groups = []
    places = np.arange(exists.size).reshape(exists.shape)
    for number in np.unique(of_rows).tolist():
        rows = np.flatnonzero(of_rows == number)
        own = located.rows(places[rows].reshape(-1))
        layout = None if number < 0 else number
        groups.append(_group(window, schema, own, exists[rows], layout, rows.astype(np.uint32)))
    return groups


def _needs_frames(steps: WindowSteps, plain: bool) -> Bools | bool:
    """The steps whose frames must be read. A transition, or `at`, leaves out most of them."""
    window, schema, located, exists, _ = steps
    count, n = exists.shape
    if plain or len(located.layouts) > 1 or not isinstance(window, NStep | Sequence):
        return True
    layout = located.layout(0)
    if not _can_stay_encoded(layout, _fields(schema, None), n):
        return True
    needs = np.zeros_like(exists)
    needs[np.arange(count), sequences.stops_of(exists) - 1] = True
    if isinstance(window, NStep):
        needs[:, 0] = True
    else:
        needs[:, sequences.steps_used(schema, window, layout.pooled + layout.variable)] = True
    return needs.reshape(-1)


def _steps_of(
    window: NStep | Sequence | Hindsight,
    numbers: Ints,
    episodes: Episodes,
    rng: np.random.Generator,
) -> Ints:
    """A row of steps for each window, with -1 where there is none."""
    if isinstance(window, NStep):
        return episodes.follow(numbers, 0, window.n)
    if isinstance(window, Sequence):
        return episodes.follow(numbers, -window.burn_in, window.burn_in + window.length)
    return episodes.with_goals(numbers, window, rng)


def _group(
    window: Window,
    schema: Schema,
    located: Located,
    exists: Bools,
    layout_number: int | None,
    positions: Array,
) -> Windows:
    """Cuts windows whose steps all have one layout. With None, it decodes steps of any layouts."""
    goals = (window.achieved, window.desired) if isinstance(window, Hindsight) else None
    fields = _fields(schema, goals)
    result = windows.schema_of(schema, window)
    layout = None if layout_number is None else located.layout(layout_number)
    if layout and _can_stay_encoded(layout, fields, exists.shape[1]):
        steps = StepRecords.as_stored(schema, layout, located)
    else:
        steps = StepRecords.decoded(schema, located)
    if isinstance(window, Sequence):
        columns = sequences.cut_sequences(steps, window, exists)
    elif isinstance(window, Episode):
        columns = sequences.cut_episodes(steps, exists[:, 0])
    elif isinstance(window, NStep):
        columns = _n_steps(steps, fields, exists, window.gamma)
    else:
        columns = _relabelled(steps, fields, exists[:, 1], window.gamma)

    made = _assembled(steps, columns, result, len(exists), positions)
    if result.variable:
        sizes = values.sizes_at(made.segments, made.frames[:, : made.layout.values]).sum(axis=1)
        values.check_item_bytes("a window that was drawn", result.item_bytes + int(sizes.max()))
    return made


def _assembled(
    steps: StepRecords, columns: Columns, result: Schema, count: int, positions: Array
) -> Windows:
    splits, pooled, plain = _assembly(steps.schema, steps.layout, result)
    arrays = [np.ascontiguousarray(columns[path], dtype) for path, dtype in plain]
    frames = [columns[path].reshape(count, -1) for path in pooled]
    all_frames = np.concatenate(frames, axis=1) if pooled else np.empty((count, 0), np.int64)
    return Windows(steps.segments, result, splits, arrays, all_frames, positions)


@functools.lru_cache(maxsize=64)
def _assembly(
    schema: Schema, layout: Layout, result: Schema
) -> tuple[Splits, list[Path], list[tuple[Path, np.dtype[Any]]]]:
    """The windows' splits, the fields that have references, and the other fields."""
    cuts = {schema.fields[split.field].path: split for split in layout.splits}
    splits = []
    pooled = [result.fields[field].path for field in result.variable]
    plain = []
    for index, field in enumerate(result.fields):
        if split := cuts.get(field.path):
            steps = field.size_bytes // schema.field_bytes[split.field]
            splits.append(split._replace(field=index, rows=steps * split.rows))
            pooled.append(field.path)
        elif not field.variable:
            plain.append((field.path, field.dtype))
    return tuple(splits), pooled, plain


@functools.lru_cache(maxsize=64)
def _fields(schema: Schema, goals: tuple[str, str] | None) -> _Fields:
    """`goals` are the keys of Hindsight's achieved and desired goal."""
    by_path = {field.path: index for index, field in enumerate(schema.fields)}
    every = tuple(by_path.values())
    if not windows.has_step_fields(schema):
        return _Fields(every)

    def named(*names: str) -> tuple[int, ...]:
        return tuple(index for path, index in by_path.items() if path[0] in names)

    pairs = {} if goals else sequences.next_obs_of(schema)
    for (name, *rest), index in by_path.items():
        if goals and name in ("obs", "next_obs") and rest[0] == goals[1]:
            pairs[index] = by_path["next_obs", goals[0], *rest[1:]]
    summed = named("reward", "step_discount")
    flags = named("terminated", "truncated")
    next_obs = named("next_obs")
    of_first = tuple(index for index in every if index not in summed + flags + next_obs)
    dtypes = [field.dtype for field in schema.fields]
    cast = tuple(field for field, other in pairs.items() if dtypes[field] != dtypes[other])
    return _Fields(
        every=every,
        must_be_decoded=summed + flags + cast,
        summed=summed,
        of_first=of_first,
        of_last=flags + next_obs,
        replaced=tuple(pairs),
        replacing=tuple(pairs.values()),
    )


@functools.lru_cache(maxsize=64)
def _can_stay_encoded(layout: Layout, fields: _Fields, steps: int) -> bool:
    sizes = layout.schema.field_bytes
    cuts = {split.field: (split[1:], sizes[split.field]) for split in layout.splits}
    return (
        layout.references * steps <= limits.FRAMES_PER_ITEM
        and not cuts.keys() & fields.must_be_decoded
        and list(map(cuts.get, fields.replaced)) == list(map(cuts.get, fields.replacing))
    )


def _n_steps(steps: StepRecords, fields: _Fields, exists: Bools, gamma: float) -> Columns:
    """`n_step_returns` defines the reward and the discount."""
    count, n = exists.shape
    firsts = np.arange(0, count * n, n)
    lengths = exists.T.copy().sum(axis=0)  # NumPy sums over a short last axis far more slowly
    lasts = firsts + lengths - 1
    columns = steps.columns(fields.of_first, firsts) | steps.columns(fields.of_last, lasts)
    summed = steps.columns(fields.summed)
    gammas = _gammas(summed, gamma)
    _flatten_flags(columns, gammas, lasts)
    rewards = summed["reward",].astype(np.float64)
    reward = np.empty((count, *rewards.shape[1:]))
    discount = np.empty(count)
    kernels.active.sum_steps(rewards, gammas, lengths, columns["terminated",], reward, discount)
    return columns | {("reward",): reward, ("discount",): discount}


def _relabelled(steps: StepRecords, fields: _Fields, is_relabelled: Bools, gamma: float) -> Columns:
    """The steps come in pairs: the drawn one, and then the one that gives its new goal."""
    (rows,) = is_relabelled.nonzero()
    described = steps.schema.fields
    columns = steps.columns(fields.every, np.arange(0, len(steps.places), 2))
    goals = steps.columns(tuple(dict.fromkeys(fields.replacing)), 2 * rows + 1)
    for desired, achieved in zip(fields.replaced, fields.replacing, strict=True):
        columns[described[desired].path][rows] = goals[described[achieved].path]
    discount = _gammas(columns, gamma)
    _flatten_flags(columns, discount, np.arange(len(discount)))
    return columns | {("discount",): discount, ("relabelled",): is_relabelled}


def _flatten_flags(columns: Columns, gammas: Array, rows: Ints) -> None:
    """Makes each flag one bool for each window. Window i has its flags from step rows[i].

    A flag that is NaN becomes false. Its step's gamma becomes NaN, and clients refuse the discount.
    """
    for path in ("terminated",), ("truncated",):
        flags = columns[path].reshape(-1)
        if is_float(flags.dtype):
            is_unknown = np.isnan(flags)
            gammas[rows[is_unknown]] = np.nan
            flags = np.where(is_unknown, 0, flags)
        columns[path] = flags.astype(np.bool_, copy=False)


def _gammas(columns: Columns, gamma: float) -> Array:
    """For each step, gamma times its own discount."""
    if (discounts := columns.get(("step_discount",))) is None:
        return np.full(len(columns["reward",]), gamma)
    return np.multiply(discounts.reshape(-1), gamma, dtype=np.float64)
