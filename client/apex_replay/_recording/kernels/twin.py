"""An actor's kernels in NumPy: the specification of the C ones, their oracle, and their fallback.

Both compute in the same order, so they agree to the last bit. `rows` are arrays of STEP.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.nstep import n_step_returns

NAME = "numpy"

# Of these, a NaN stands for one that was not given.
NUMBERS = ("reward", "priority", "discount", "q_chosen", "q_best", "next_q_best")
STEP = np.dtype(
    [
        *((name, np.float64) for name in NUMBERS),
        ("time", np.int64),  # the steps before it in its episode
        ("env", np.int32),  # -1 for a row that only reset its environment
        ("obs", np.int32),  # rows of the table of observations
        ("next_obs", np.int32),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("is_sent", np.bool_),  # the item that starts here has been made
    ],
    align=True,
)


def adder(*_: Any) -> Callable[..., bool]:
    """See fast_path.py. Its specification is the Python path, which without C takes every step."""
    return lambda *_: False


def sort_steps(rows: Array, order: Ints, ends: Ints) -> None:
    """Orders the rows by environment and then by time, less those that only reset.

    ends[e] is where environment e's rows end in `order`.
    """
    env = rows["env"]
    if ((env < -1) | (env >= len(ends))).any():
        raise ValueError("an environment is out of range")
    # Small integers are sorted by radix, in linear time.
    found = env.astype(np.min_scalar_type(-len(ends))).argsort(kind="stable")
    found = found[np.count_nonzero(env < 0) :]
    order[: len(found)] = found
    ends[:] = np.bincount(env[found], minlength=len(ends)).cumsum()


def find_runs(rows: Array, remaining: Ints, is_closed: Bools, obs_at: Ints, obs_rows: Ints) -> int:
    """Cuts sorted rows into runs, each of one episode. Returns the number of their observations.

    For each row: the run's steps from it on, and whether the run's episode is over. A run of T
    steps has T + 1 observations, so step i's are obs_rows[obs_at[i]] and obs_rows[obs_at[i] + 1].
    """
    has_ended = rows["terminated"] | rows["truncated"]
    is_last = has_ended | (np.diff(rows["env"], append=-1) != 0)
    run = np.cumsum(is_last) - is_last
    last = np.flatnonzero(is_last)[run]
    index = np.arange(len(rows))
    remaining[:] = last - index + 1
    is_closed[:] = has_ended[last]
    obs_at[:] = index + run
    obs_rows[obs_at + 1] = rows["next_obs"]
    obs_rows[obs_at] = rows["obs"]
    return len(rows) + int(is_last.sum())


def sum_windows(
    rows: Array,
    remaining: Ints,
    starts: Ints,
    n_step: int,
    gamma: float,
    ends: Ints,
    sums: Array,
    flags: Bools,
    priorities: Floats,
) -> None:
    """The n-step items of nstep.py, for `starts` in rising order. `ends` are their last steps.

    `sums` gets a row of rewards and one of discounts, in float32; `flags` one of `terminated` and
    one of `truncated`.
    """
    lengths = np.minimum(remaining[starts], n_step)
    ends[:] = starts + lengths - 1
    flags[:] = rows["terminated"][ends], rows["truncated"][ends]
    rewards = np.ascontiguousarray(rows["reward"])
    reward, discount = n_step_returns(rewards, gamma * rows["discount"], starts, lengths, flags[0])
    sums[:] = reward, discount
    td_error = reward + discount * _bootstrap(rows, remaining, ends) - rows["q_chosen"][starts]
    given = rows["priority"][starts]
    priorities[:] = np.where(np.isnan(given), td_error, given)


def _bootstrap(rows: Array, remaining: Ints, ends: Ints) -> Floats:
    """max(Q[t+k]): as given with the window's last step or the next, or else the last seen."""
    best = rows["q_best"]
    # Items with no Q of their own get no priority from it, so this never reaches past their start.
    last_seen = np.maximum.accumulate(np.where(np.isnan(best), 0, np.arange(len(best))))
    given: Floats = rows["next_q_best"][ends]
    following: Floats = best[last_seen[ends + (remaining[ends] > 1)]]
    return np.where(np.isnan(given), following, given)
