"""The windows that a draw can cut from a table of steps."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from apex_replay._values.convert import (
    choice_option,
    finite_number,
    flag,
    flag_column,
    real_array,
    real_option,
    shown,
    to_array,
    whole_option,
)
from apex_replay._values.ragged import Ragged
from apex_replay._values.tensors import map_leaves
from apex_replay_core import limits, priorities, windows
from apex_replay_core.arrays import Array
from apex_replay_core.errors import InvalidInput

# Takes the achieved goals, the new desired goals and the extras of some rows.
GoalFunction = Callable[[Any, Any, Any], Any]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class NStep:
    """The n-step transition from the drawn step: the item that an Actor would have made.

    At the newest stored step of a running episode it has k < n steps, with a discount of gamma**k.

    Args:
        n, gamma: numbers; or for a Learner, functions of the number of batches delivered so far,
            such as Linear. Then n is rounded, and no batch is drawn ahead.
    """

    n: int | Callable[[int], float]
    gamma: float | Callable[[int], float] = 0.99

    def __post_init__(self) -> None:
        if not callable(self.n):
            whole_option("n", self.n, 1, limits.WINDOW)
        if not callable(self.gamma):
            real_option("gamma", self.gamma, 0, 1)


@dataclass(frozen=True)
class Sequence:
    """The steps [t - burn_in, t + length) around the drawn step t, laid out as a SequenceActor's.

    Each field has a row for each step, and `obs` has one more. Where the episode has no stored
    step, they are zero and `mask` is false.

    Args:
        whole: draws t only where all those steps exist, as from a table that held only such t.
        at: the only rows to give of some fields or branches, such as {"obs": [0, -1]}. Each is then
            what `field[:, rows]` would have been, and the other rows are never gathered.
    """

    length: int
    burn_in: int = 0
    whole: bool = False
    at: Mapping[str, Iterable[int]] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.at is not None:  # a copy, which compares with == even if the rows were arrays
            object.__setattr__(self, "at", {name: list(rows) for name, rows in self._checked_at})
        window_at(self, None)

    @functools.cached_property
    def _checked_at(self) -> windows.At:
        if self.at is None:
            return ()
        if not isinstance(self.at, Mapping) or not all(isinstance(name, str) for name in self.at):
            raise InvalidInput(
                f"at is {shown(self.at)}, but must be a dict from names of fields to rows, such as "
                "{'obs': [0, -1]}"
            )
        at = tuple(sorted((str(name), _rows_in(name, rows)) for name, rows in self.at.items()))
        windows.check_at(at)
        return at


@dataclass(frozen=True)
class Episode:
    """One whole, finished episode, laid out as a Sequence and padded to the batch's longest.

    It is drawn by the priority of its first step, whose key it has, as from a table that held only
    such steps. An episode that has lost any step is never drawn.

    Args:
        max_length: a longer episode is never drawn, whole or in part. A draw warns of the first.
    """

    max_length: int = 10_000

    def __post_init__(self) -> None:
        window_at(self, None)


@dataclass(frozen=True)
class Hindsight:
    """One-step transitions, some of them with a goal that their episode went on to achieve.

    Observations must be dicts. The field `relabelled` says which rows have a new goal.

    Args:
        compute_reward: `(next_obs[achieved], goal, info)` gives those rows' rewards. It is called
            once for a batch, with a row for each; `info` is their `extras`, or {}.
        gamma: the discount of one step.
        strategy: the new goal is `next_obs[achieved]` of a stored step of the same episode: any
            from the drawn one on ("future"), the newest ("final"), or any at all ("episode").
        share: the chance that a row is relabelled.
        compute_terminated: called alike, it gives those rows' `terminated`, and so `discount`.
        achieved, desired: the keys of the two goals in an observation.
    """

    compute_reward: GoalFunction
    gamma: float = 0.99
    strategy: Literal["future", "final", "episode"] = "future"
    share: float = 0.8
    compute_terminated: GoalFunction | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        _check_function("compute_reward", self.compute_reward)
        if self.compute_terminated is not None:
            _check_function("compute_terminated", self.compute_terminated)
        for name in ("achieved", "desired"):
            if not isinstance(key := getattr(self, name), str) or not key.isprintable():
                raise InvalidInput(f"{name} is {key!r:.60}, but must be a key of the observation")
        window_at(self, None)


# A user's window. `window_at` checks it, and turns it into the form that a shard is sent.
Window = NStep | Sequence | Episode | Hindsight


def _rows_in(name: str, given: Any) -> tuple[int, ...]:
    option = f"at[{name[:100]!r}]"
    rows = to_array(option, given)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InvalidInput(
            f"{option} is {shown(given)}, but must be a list of rows, such as [0] or [0, -1]"
        )
    most = windows.MOST_ROWS
    return tuple(whole_option(f"a row of {option}", row, -most, most) for row in rows.tolist())


def _check_function(name: str, value: object) -> None:
    if not callable(value):
        raise InvalidInput(f"{name} is {value!r:.60}, but must be a function")


def is_scheduled(window: object) -> bool:
    return isinstance(window, NStep) and (callable(window.n) or callable(window.gamma))


def window_at(window: object, batches: int | None) -> windows.Window | None:
    """What the shards are to cut, after so many batches of a Learner."""
    if window is None:
        return None
    if isinstance(window, Sequence):
        return windows.Sequence(
            whole_option("length", window.length, 1, limits.WINDOW),
            whole_option("burn_in", window.burn_in, 0, limits.WINDOW),
            flag("whole", window.whole),
            window._checked_at,
        )
    if isinstance(window, Episode):
        return windows.Episode(
            whole_option("max_length", window.max_length, 1, limits.WINDOW_STEPS)
        )
    if isinstance(window, Hindsight):
        return windows.Hindsight(
            real_option("gamma", window.gamma, 0, 1),
            choice_option("strategy", window.strategy, windows.STRATEGIES),
            real_option("share", window.share, 0, 1),
            window.achieved,
            window.desired,
        )
    if not isinstance(window, NStep):
        raise InvalidInput(
            f"window is {window!r:.60}, but must be an NStep, a Sequence, an Episode, a Hindsight "
            "or None"
        )
    n = window.n
    gamma = window.gamma
    if batches is None and is_scheduled(window):
        raise InvalidInput(
            "this NStep has a function of the number of batches, which only a Learner counts; "
            "give Client.sample numbers"
        )
    if callable(n):
        name = f"n({batches})"
        n = whole_option(name, round(finite_number(name, n(batches or 0))), 1, limits.WINDOW)
    if callable(gamma):
        gamma = real_option(f"gamma({batches})", gamma(batches or 0), 0, 1)
    return windows.NStep(int(n), finite_number("gamma", gamma))


def finish_relabelling(window: Hindsight, data: dict[str, Any]) -> None:
    """Sets the rewards and discounts of a batch whose goals the shards have replaced."""
    if len(rows := data["relabelled"].nonzero()[0]):
        reward = data["reward"]
        found = real_array(
            "the result of compute_reward", _call(window, "compute_reward", data, rows)
        )
        shape = (len(rows), *reward.shape[1:])
        if found.shape not in (shape, (*shape, 1)) and (*found.shape, 1) != shape:
            raise InvalidInput(
                f"compute_reward returned shape {found.shape}, but must return {shape}: it is "
                f"given all {len(rows)} relabelled rows at once, so reduce over the last axis only"
            )
        priorities.check("the result of compute_reward", found, _FLOAT32_MAX)
        reward[rows] = found.reshape(shape)
        if window.compute_terminated:
            name = "compute_terminated"
            ends = _call(window, name, data, rows)
            if not np.ndim(ends) and len(rows) > 1 and np.asarray(ends).dtype.kind != "O":
                raise InvalidInput(f"{name} returned one value, but was given {len(rows)} rows")
            data["terminated"][rows] = flag_column(f"the result of {name}", ends, len(rows))
    data["discount"][data["terminated"]] = 0


def rows_of(leaf: Any, rows: Array) -> Any:
    return leaf._rows(rows) if isinstance(leaf, Ragged) else leaf.take(rows, axis=0)


def _call(window: Hindsight, name: str, data: dict[str, Any], rows: Array) -> Any:
    """With copies, so that a function that changes its arguments changes nothing else."""
    given = (
        data["next_obs"][window.achieved],
        data["next_obs"][window.desired],
        data.get("extras", {}),
    )
    try:
        return getattr(window, name)(*map_leaves(lambda leaf: rows_of(leaf, rows), given))
    except StopIteration as error:  # which would end a loop over the Learner with no word
        raise InvalidInput(f"{name} raised StopIteration") from error
    except Exception as error:
        error.add_note(
            f"Hindsight called {name}(achieved_goal, desired_goal, info) with {len(rows)} rows."
        )
        raise
