"""The windows that a shard cuts around a drawn step, and the schema of the items that they give.

Window in replay.proto says what each kind holds. Clients and shards both get the schema here.
"""

import functools
import math
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from apex_replay_core import limits
from apex_replay_core.codec.nest import ARRAY, DICT, Nest, Path, sorted_keys
from apex_replay_core.codec.schema import Schema, difference
from apex_replay_core.codec.selection import fields_named
from apex_replay_core.dtypes import is_float
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
STRATEGIES = ("future", "final", "episode")
FLOAT = Nest(ARRAY, dtype="float32")
FLAG = Nest(ARRAY, dtype="bool")
MOST_ROWS = 2 * limits.WINDOW + 1  # of a Sequence's obs

# Names of fields or branches, each with the rows that a Sequence keeps of it.
At = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class NStep:
    n: int
    gamma: float


@dataclass(frozen=True)
class Sequence:
    length: int
    burn_in: int
    whole: bool
    at: At = ()


@dataclass(frozen=True)
class Episode:
    max_length: int


@dataclass(frozen=True)
class Hindsight:
    gamma: float
    strategy: str
    share: float
    achieved: str
    desired: str


Window = NStep | Sequence | Episode | Hindsight
_NAMES = {NStep: "n_step", Sequence: "sequence", Episode: "episode", Hindsight: "hindsight"}
_RANGES = {
    "n": (1, limits.WINDOW),
    "length": (1, limits.WINDOW),
    "burn_in": (0, limits.WINDOW),
    "max_length": (1, limits.WINDOW_STEPS),
    "gamma": (0, 1),
    "share": (0, 1),
}


@functools.lru_cache(maxsize=64)
def to_proto(window: Window) -> pb.Window:
    values = asdict(window)
    if isinstance(window, Sequence):
        values["at"] = [pb.Window.Rows(field=name, rows=rows) for name, rows in window.at]
    return pb.Window(**{_NAMES[type(window)]: values})


def from_proto(message: pb.Window) -> Window:
    for kind, name in _NAMES.items():
        if message.WhichOneof("kind") == name:
            own = getattr(message, name)
            values = {field.name: getattr(own, field.name) for field in own.DESCRIPTOR.fields}
            for field, (low, high) in _RANGES.items():
                if not low <= values.get(field, low) <= high:
                    raise InvalidInput(f"window.{field} is {values[field]}, not {low} to {high:,}")
            if kind is Hindsight and own.strategy not in STRATEGIES:
                raise InvalidInput(f"window.strategy is {own.strategy[:40]!r}, not of {STRATEGIES}")
            if kind is Sequence:
                values["at"] = tuple((each.field, tuple(each.rows)) for each in own.at)
                check_at(values["at"])
            window: Window = kind(**values)
            return window
    raise InvalidInput("window is of no kind that this service knows; upgrade it")


def check_at(at: At) -> None:
    """Refuses what would fit no table."""
    if len(at) > limits.FIELDS:
        raise InvalidInput(f"at has {len(at):,} names; the limit is {limits.FIELDS:,}")
    for name, rows in at:
        if not 1 <= len(rows) <= MOST_ROWS:
            raise InvalidInput(
                f"at[{name[:100]!r}] has {len(rows):,} rows, but must have 1 to {MOST_ROWS:,}; to "
                "leave a field out, name the others in fields="
            )


def selection(window: Window | None) -> Hashable | None:
    """None if every step has this window. It is equal for windows that the same steps have."""
    return window if isinstance(window, Episode) else whole_shape(window)


def lacking(window: Window) -> str:
    """What a table needs before it can give a window that has a `selection`."""
    if isinstance(window, Episode):
        return f"a whole, finished episode of at most {window.max_length:,} steps"
    return f"{steps_read(window):,} consecutive steps of one episode"


def too_long(window: Episode, longest: int) -> str:
    return (
        f"an episode has {longest:,} steps, but Episode has max_length={window.max_length:,}, and "
        "never draws a longer one; raise max_length, or draw a Sequence"
    )


def whole_shape(window: Window | None) -> tuple[int, int] | None:
    """For a whole Sequence, the steps that a drawn step must have before it and after it."""
    if isinstance(window, Sequence) and window.whole:
        return window.burn_in, window.length - 1
    return None


def steps_read(window: Window) -> int:
    """The most steps that one window is made from."""
    if isinstance(window, Sequence):
        return window.burn_in + window.length
    if isinstance(window, NStep):
        return window.n
    if isinstance(window, Episode):
        return window.max_length
    return 2  # the drawn step, and the step that gives the new goal


def most_draws(schema: Schema, window: Window) -> int:
    """The most windows that one request may draw."""
    steps = min(limits.WINDOW_STEPS, limits.WINDOW_BYTES // schema.item_bytes)
    return steps // steps_read(window)


def schema_of(schema: Schema, window: Window) -> Schema:
    """The schema of the windows, or for an Episode that of one row of a window.

    It refuses a window that cannot be cut from such a table.
    """
    if not schema.has_episodes:
        raise InvalidInput(
            f"{type(window).__name__} needs a table that holds episodes, but this one's items are "
            "not in any. Fill a table with a StepActor, or with insert(episode=)."
        )
    if isinstance(window, Sequence):
        return _sequences(schema, steps_read(window), window.at)
    if isinstance(window, Episode):
        return _rows(schema)
    if isinstance(window, Hindsight):
        return _transitions(schema, (window.achieved, window.desired))
    return _transitions(schema, None)


def has_step_fields(schema: Schema) -> bool:
    return not _lack_of_step_fields(schema)


def has_extra_row(schema: Schema, path: Path) -> bool:
    """Whether this field of a Sequence or an Episode ends with the last step's next_obs."""
    return path[0] == "obs" and has_step_fields(schema)


def rows_chosen(schema: Schema, steps: int, at: At) -> dict[Path, tuple[int, ...]]:
    """For the fields that `at` names, their rows from 0, in a Sequence of so many steps."""
    one_row = _rows(schema)
    chosen = {}
    for name, rows in sorted(at, key=lambda pair: len(pair[0])):
        if name.split(".")[0] == "next_obs" and has_step_fields(schema):
            raise InvalidInput(
                f"at has {name[:100]!r}, but a Sequence has no next_obs: its obs has one more row, "
                "so take row -1 of that"
            )
        for index in fields_named(one_row, [name], "at"):
            path = one_row.fields[index].path
            count = steps + has_extra_row(schema, path)
            if outside := [row for row in rows if not -count <= row < count]:
                raise InvalidInput(
                    f"at[{name!r}] has the row {outside[0]:,}, but that field has {count:,} rows "
                    f"in this window, so each must be from {-count:,} to {count - 1:,}"
                )
            chosen[path] = tuple(row % count for row in rows)
    return chosen


@functools.lru_cache(maxsize=64)
def _rows(schema: Schema) -> Schema:
    """The fields of a Sequence or an Episode, with no axis of time."""
    fields = _children(schema.nest)
    if has_step_fields(schema):
        del fields["next_obs"]
    return _with_fields(schema, fields, {"mask": FLAG})


@functools.lru_cache(maxsize=64)
def _sequences(schema: Schema, steps: int, at: At) -> Schema:
    chosen = rows_chosen(schema, steps, at)

    def with_rows(path: Path, leaf: Nest) -> Nest:
        rows = len(chosen[path]) if path in chosen else steps + has_extra_row(schema, path)
        return leaf._replace(shape=(rows, *leaf.shape))

    try:
        return Schema(_rows(schema).nest.map(with_rows))
    except InvalidInput as error:
        raise InvalidInput(f"for a Sequence of {steps:,} steps, {error}") from None


@functools.lru_cache(maxsize=64)
def _transitions(schema: Schema, goals: tuple[str, str] | None) -> Schema:
    """`goals` are the keys of the achieved and the desired goal, or None for an NStep."""
    if lack := _lack_of_step_fields(schema):
        raise InvalidInput(
            f"{'Hindsight' if goals else 'NStep'} needs the fields of a StepActor's steps "
            f"({', '.join(STEP_FIELDS)}), but {lack}. A Sequence takes any fields."
        )
    fields = _children(schema.nest)
    fields.pop("step_discount", None)
    fields["reward"] = FLOAT._replace(shape=fields["reward"].shape)
    fields["terminated"] = fields["truncated"] = FLAG
    if goals is None:
        return _with_fields(schema, fields, {"discount": FLOAT})
    _check_goals(fields["obs"], *goals)
    return _with_fields(schema, fields, {"discount": FLOAT, "relabelled": FLAG})


@functools.lru_cache(maxsize=64)
def _lack_of_step_fields(schema: Schema) -> str:
    """Why the items are not a StepActor's steps, or "" if they are."""
    fields = _children(schema.nest)
    if missing := [name for name in STEP_FIELDS if name not in fields]:
        return f"the table has no {', '.join(missing)}"
    obs = fields["obs"]
    next_obs = fields["next_obs"]
    if obs.bare() != next_obs.bare():
        return difference(obs.fields(("next_obs",)), next_obs.fields(("next_obs",)), "obs")
    for name in ("reward", "terminated", "truncated", "step_discount"):
        nest = fields.get(name, FLOAT)
        if nest.kind != ARRAY or nest.variable or nest.dtype.startswith("complex"):
            return f"its {name} is not an array of real numbers"
        if name != "reward" and math.prod(nest.shape) != 1:
            return f"its {name} has the shape {nest.shape}, rather than one value for a step"
    return ""


def _check_goals(obs: Nest, achieved: str, desired: str) -> None:
    parts = _children(obs) if obs.kind == DICT else {}
    for option, name in {"achieved": achieved, "desired": desired}.items():
        if name not in parts:
            has = f"it has {', '.join(map(repr, parts))}" if parts else "it is not a dict"
            raise InvalidInput(
                f"Hindsight needs obs[{name[:100]!r}], but {has}; name the {option} goal's key "
                f"with {option}="
            )
    shapes = [{f.path: f.shape for f in parts[name].fields()} for name in (achieved, desired)]
    if achieved == desired or shapes[0] != shapes[1]:
        raise InvalidInput(
            f"Hindsight puts obs[{achieved!r}] in the place of obs[{desired!r}], so they must be "
            f"two parts of one shape, but have {list(shapes[0].values())} and "
            f"{list(shapes[1].values())}"
        )
    for given, taken in zip(parts[achieved].fields(), parts[desired].fields(), strict=True):
        if given.variable != taken.variable:
            raise InvalidInput(
                f"Hindsight puts obs[{achieved!r}] in the place of obs[{desired!r}], so they must "
                f"be of one kind, but are {given} and {taken}"
            )
        is_rounded = is_float(taken.dtype) and given.dtype.kind != "c"
        if not (is_rounded or np.can_cast(given.dtype, taken.dtype)):
            raise InvalidInput(
                f"Hindsight puts obs[{achieved!r}] in the place of obs[{desired!r}], but its "
                f"{given.dtype} values may not fit in {taken.dtype}; give both goals one dtype"
            )


def _children(nest: Nest) -> dict[Any, Nest]:
    """A dict's children by key, in the order that users see."""
    return {nest.names[i]: nest.children[i] for i in nest.order or range(len(nest.names))}


def _with_fields(schema: Schema, fields: dict[Any, Nest], added: dict[Any, Nest]) -> Schema:
    """If the table has a key order of its own, that is kept, and the added fields come last."""
    if taken := sorted(added.keys() & fields.keys()):
        raise InvalidInput(
            f"the window adds a field {taken[0]!r}, but the table's items have one of that name; "
            "store yours under another"
        )
    fields = fields | added
    names = sorted_keys(fields)
    nest = Nest(DICT, tuple(fields[name] for name in names), names)
    if schema.nest.order and tuple(fields) != names:
        nest = nest._replace(order=tuple(map(names.index, fields)))
    return Schema(nest)
