"""A table's kernels in NumPy: the specification of the C ones, their oracle, and their fallback.

Both add in the same order, so they agree to the last bit.

A tree is three arrays of nodes, level after level from the leaves to the root. Level i starts at
starts[i], and is padded with zeros to whole groups of FAN_OUT.

    sums   leaves: masses      above: the sum of the children
    mins   leaves: unused      above: the smallest mass above 0 below the node, or 0
    maxs   leaves: priorities  above: the largest of the children
"""

from itertools import pairwise

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.keys import STEP
from apex_replay_core.nstep import n_step_returns

NAME = "numpy"
FAN_OUT = 8
# An item's place, as the block kernels read it: its segment, the offsets there of its record and of
# its block's pool, and the size of that pool.
SEGMENT, RECORD, POOL, POOL_BYTES, PLACE_COLUMNS = range(5)
# A block's row holds the place of its first item, and then these.
FIRST, RECORD_BYTES, LAYOUT, BORN_US, BLOCK_COLUMNS = range(PLACE_COLUMNS, PLACE_COLUMNS + 5)
# Runs of steps: the number at which each starts, and one more where the last stops; for each, how
# many runs BACK and AHEAD its episode goes on, or at most 0; and the lowest live number.
Runs = tuple[Ints, Array, int]
BACK, AHEAD = range(2)


def tree_set(
    sums: Floats,
    mins: Floats,
    maxs: Floats,
    starts: Ints,
    slots: Ints,
    masses: Floats,
    priorities: Floats,
) -> None:
    """Sets leaves, the last of equal slots winning, and recomputes what is above them."""
    if ((slots < 0) | (slots >= starts[1])).any():
        raise ValueError("a slot is out of range")
    nodes, from_end = np.unique(slots[::-1], return_index=True)
    sums[nodes] = masses[::-1][from_end]
    maxs[nodes] = priorities[::-1][from_end]
    for below, above in pairwise(starts.tolist()):
        nodes = nodes // FAN_OUT  # a repeated parent only gets the same values twice
        if len(nodes) > (above - below) // FAN_OUT:
            nodes = np.arange((above - below) // FAN_OUT)
        children = _children(sums, below, nodes)
        smallest = _children(mins, below, nodes) if below else children
        least = np.minimum.reduce(np.where(smallest > 0, smallest, np.inf))
        parents = above + nodes
        sums[parents] = np.add.accumulate(children)[-1]
        mins[parents] = np.where(least < np.inf, least, 0)
        maxs[parents] = np.maximum.reduce(_children(maxs, below, nodes))


def tree_find(sums: Floats, starts: Ints, targets: Floats, slots: Ints) -> None:
    """slots[i] is the leaf whose stretch of the running sum of masses holds targets[i].

    Rounding can leave a target past the end of its node. It then takes the node's last child that
    has mass, so a leaf of mass 0 is never found while any leaf has mass.
    """
    columns = np.arange(len(targets))
    running = np.zeros((FAN_OUT + 1, len(targets)))  # running[c] is the mass before child c
    slots[:] = 0
    for start in starts[-2::-1].tolist():
        children = _children(sums, start, slots)
        for child in range(FAN_OUT):
            np.add(running[child], children[child], out=running[child + 1])
        chosen = np.add.reduce(running[1:] <= targets, dtype=np.int64)
        if (is_past_end := chosen == FAN_OUT).any():
            has_mass = children[:, is_past_end].T > 0
            chosen[is_past_end] = np.where(has_mass, np.arange(FAN_OUT), 0).max(axis=1)
        targets = targets - running[chosen, columns]
        slots[:] = slots * FAN_OUT + chosen


def _children(values: Floats, start: int, nodes: Ints) -> Floats:
    """(FAN_OUT, nodes): NumPy reduces over a short first axis far faster than over a last one."""
    return values[start:].reshape(-1, FAN_OUT).take(nodes, axis=0).T.copy()


def stratify(randoms: Floats, scale: float, out: Floats) -> None:
    """One point in each of len(out) equal parts of [0, scale], shuffled.

    `randoms` are uniform in [0, 1): one for each point's place in its part, then one for its turn.
    """
    within, ranks = randoms.reshape(2, len(out))
    out[:] = (within + ranks.argsort(kind="stable")) / len(out) * scale


def items_at(
    slots: Ints, oldest: int, jumps: Ints, table: Array, numbers: Ints, keys: Ints, blocks: Array
) -> None:
    """The live items in these slots of a ring, whose `table` has each slot's block number.

    `oldest` is the lowest live number. `jumps` has a row (number, key) for the start of each
    stretch in which keys rise evenly.
    """
    numbers[:] = (slots - oldest) % len(table) + oldest
    first_numbers, first_keys = jumps[jumps[1:, 0].searchsorted(numbers, "right")].T
    keys[:] = first_keys + (numbers - first_numbers) * STEP
    blocks[:] = table.take(slots)


def live_slots(keys: Ints, jumps: Ints, start: int, stop: int, slot_count: int, out: Ints) -> int:
    """Finds and counts the slots of keys with numbers from `start` to `stop`. Others get -1."""
    stretches = jumps[1:, 1].searchsorted(keys, "right")
    first_numbers, first_keys = jumps[stretches].T
    numbers = first_numbers + (keys - first_keys) // STEP
    # A key that was jumped over would get a number of the next stretch.
    ends = np.minimum(np.append(jumps[1:, 0], stop), stop)[stretches]
    is_live = (keys >= first_keys) & (numbers >= start) & (numbers < ends)
    out[:] = np.where(is_live, numbers % slot_count, -1)
    return int(is_live.sum())


def locate(
    rows: Ints,
    first_block: int,
    blocks: Array,
    numbers: Ints,
    places: Ints,
    layouts: Ints,
    born_us: Ints,
) -> None:
    """Finds item numbers[i] in block blocks[i]. rows[0] describes `first_block`, modulo 2**32."""
    own = rows.take(np.subtract(blocks, first_block, dtype=np.uint32).astype(np.int64), axis=0)
    layouts[:] = own[:, LAYOUT]
    born_us[:] = own[:, BORN_US]
    places[:] = own[:, :PLACE_COLUMNS]
    places[:, RECORD] += (numbers - own[:, FIRST]) * own[:, RECORD_BYTES]


def draw_batch(
    tree: tuple[Floats, Floats, Ints],
    index: tuple[int, Ints, Array],
    store: tuple[Ints, int],
    randoms: Floats,
    least: float,
    now_us: float,
    out: tuple[Ints, Floats, Ints, Ints],
) -> float:
    """One batch from a table that has mass, in one call. Returns its items' total age.

    Args:
        tree: its sums, maxs and starts.
        index, store: the arguments that describe them to `items_at` and to `locate`.
        randoms: two for each item of a stratified batch, and one for independent draws.
        least: the probability whose weight is 1, or -1 for the batch's lowest.
        out: the keys; rows of priorities, probabilities, and those over `least`; places; layouts.
    """
    sums, maxs, starts = tree
    keys, values, places, layouts = out
    mass = sums[starts[-1]]
    points = np.empty(len(keys))
    slots, numbers, born_us = np.empty((3, len(keys)), np.int64)
    blocks = np.empty(len(keys), np.uint32)
    if len(randoms) == len(keys):
        points = randoms * mass
    else:
        stratify(randoms, mass, points)
    tree_find(sums, starts, points, slots)
    items_at(slots, *index, numbers, keys, blocks)
    locate(*store, blocks, numbers, places, layouts, born_us)
    values[0] = maxs[slots]
    values[1] = sums[slots] / mass
    with np.errstate(all="ignore"):
        values[2] = values[1] / (values[1].min() if least < 0 else least)
    return float((now_us - born_us).cumsum()[-1]) if len(keys) else 0.0


def read_updates(
    keys: Array,
    td_errors: Array,
    live: tuple[Ints, int, int, int],
    rule: tuple[float, float, float],
    slots: Ints,
    priorities: Floats,
) -> bool:
    """Finds the slots and priorities of an ordinary update, and returns False for any other.

    That has contiguous arrays: int64 keys, all live; and for each a float32 or float64 TD error,
    within the limit. `live` are the arguments of `live_slots`; `rule` is epsilon, clip and limit.
    """
    epsilon, clip, limit = rule
    is_ordinary = (
        keys.dtype == np.int64
        and keys.shape == slots.shape
        and td_errors.dtype in (np.float32, np.float64)
        and td_errors.shape in (keys.shape, (*keys.shape, 1))
        and keys.flags.c_contiguous
        and td_errors.flags.c_contiguous
    )
    if not is_ordinary or ((keys ^ live[0][0, 1]) % STEP).any():
        return False
    sizes = np.abs(td_errors.reshape(-1).astype(np.float64))
    priorities[:] = np.minimum(sizes + epsilon, clip)
    return bool((sizes <= limit).all()) and live_slots(keys, *live, slots) == len(keys)


def extent(runs: Runs, numbers: Ints, most_before: int, most_after: int, out: Ints) -> None:
    """Counts the live steps of each step's episode: in out[0] before it, and in out[1] after it."""
    out[0] = _walk(runs, numbers, np.full(len(numbers), most_before), BACK)[1]
    out[1] = _walk(runs, numbers, np.full(len(numbers), most_after), AHEAD)[1]


def follow(runs: Runs, numbers: Ints, offset: int, out: Ints) -> None:
    """out[i, j] is the step offset + j after numbers[i] in its episode, or -1 if none is live."""
    wanted = np.tile(offset + np.arange(out.shape[1]), len(numbers))
    found, back = _walk(runs, numbers.repeat(out.shape[1]), np.maximum(-wanted, 0), BACK)
    found, ahead = _walk(runs, found, np.maximum(wanted, 0), AHEAD)
    out[:] = np.where(ahead - back == wanted, found, -1).reshape(out.shape)


def choose_goals(
    runs: Runs, numbers: Ints, uniform: Floats, rule: tuple[bool, bool, float], out: Ints
) -> None:
    """out[i] is numbers[i], and the live step of its episode that gives it a new goal, or -1.

    `rule` says whether earlier steps may give it, whether only the last may, and the chance of a
    new goal. uniform[0, i] picks the step, and uniform[1, i] whether there is one.
    """
    from_start, is_final, share = rule
    far = np.full(len(numbers), np.iinfo(np.int64).max)
    firsts = _walk(runs, numbers, far, BACK)[0] if from_start else numbers
    goals, after = _walk(runs, firsts, far, AHEAD)
    if not is_final:
        goals = _walk(runs, firsts, (uniform[0] * (after + 1)).astype(np.int64), AHEAD)[0]
    out[:, 0] = numbers
    out[:, 1] = np.where(uniform[1] < share, goals, -1)


def sum_steps(
    rewards: Floats,
    gammas: Floats,
    lengths: Ints,
    terminated: Bools,
    sums: Floats,
    discounts: Floats,
) -> None:
    """`n_step_returns` for windows that lie back to back, each padded to the same n steps."""
    firsts = np.arange(0, len(gammas), len(gammas) // len(lengths))
    sums[:], discounts[:] = n_step_returns(rewards, gammas, firsts, lengths, terminated)


def _walk(runs: Runs, numbers: Ints, most: Ints, way: int) -> tuple[Ints, Ints]:
    """Goes up to most[i] steps from numbers[i]. Returns the steps reached, and the distances."""
    firsts, links, oldest = runs
    if ((numbers < max(oldest, firsts[0])) | (numbers >= firsts[-1])).any():
        raise ValueError("a step is not live")
    run = firsts.searchsorted(numbers, "right") - 1
    at = numbers.copy()
    left = most.copy()
    going = np.flatnonzero(left)
    sign = 1 if way == AHEAD else -1
    while len(going):
        own = run[going]
        edge = firsts[own + 1] - 1 if way == AHEAD else np.maximum(firsts[own], oldest)
        moved = np.minimum(np.abs(edge - at[going]), left[going])
        at[going] += sign * moved
        left[going] -= moved
        linked = own + sign * links[own, way]
        goes_on = (left[going] > 0) & (links[own, way] > 0) & (linked >= 0)
        going = going[goes_on]
        linked = linked[goes_on]
        run[going] = linked
        at[going] = firsts[linked] if way == AHEAD else firsts[linked + 1] - 1
        left[going] -= 1
    return at, most - left
