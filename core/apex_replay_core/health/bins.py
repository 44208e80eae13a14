"""The bins of every histogram: four to a doubling, so that shards' counts can simply be added."""

from typing import Any

import numpy as np

from apex_replay_core.arrays import Floats, Ints

PER_DOUBLING = 4
LOWEST = -800
_HIGHEST = 801  # priorities end at 1e60, and a little more for epsilon
COUNT = _HIGHEST - LOWEST + 1


def upper_edge(number: float) -> float:
    return float(2 ** (number / PER_DOUBLING))


def places(values: Floats) -> Ints:
    """Each value's bin, counted from the lowest."""
    numbers = values.clip(upper_edge(LOWEST), upper_edge(_HIGHEST - 0.5))
    np.log2(numbers, out=numbers)
    numbers *= PER_DOUBLING
    found: Ints = np.ceil(numbers, out=numbers).astype(np.int64)
    found -= LOWEST
    return found


def sparse(totals: Ints | Floats) -> dict[int, Any]:
    """The totals that are not 0, by the number of their bin."""
    (filled,) = totals.nonzero()
    return dict(zip((filled + LOWEST).tolist(), totals[filled].tolist(), strict=True))


def quantile(counts: dict[int, int], fraction: float) -> float | None:
    """The value below which this fraction lies, taking each bin to be evenly filled."""
    left = fraction * sum(counts.values())
    for number, count in sorted(counts.items()):
        if 0 < left <= count:
            return upper_edge(number - 1 + left / count) if number > LOWEST else 0.0
        left -= count
    return None
