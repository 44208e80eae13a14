"""Token rollouts of a language model: 100 to 16,000 int32, each with a float32 log-probability."""

import numpy as np

from .case import require

BATCH_SIZE = 64
_VOCABULARY = 128_000


def rollout(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Its first token is its number."""
    rng = np.random.default_rng(number)
    tokens = rng.integers(_VOCABULARY, size=rng.integers(100, 16_001), dtype=np.int32)
    tokens[0] = number
    return tokens, -rng.exponential(size=len(tokens)).astype(np.float32)


def check(rows: list[tuple[np.ndarray, np.ndarray]]) -> None:
    require(len({int(tokens[0]) for tokens, _ in rows}) > BATCH_SIZE / 2, "too few rows differ")
    for row in rows:
        are_same = map(np.array_equal, row, rollout(int(row[0][0])))
        require(all(are_same), f"rollout {row[0][0]} has changed")
