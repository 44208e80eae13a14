"""300 MB of bfloat16 weights, which go from a learner to an actor."""

import numpy as np

from .case import require

SIZE_BYTES = 300_000_000
_LAYER_SHAPE = (2500, 1000)


def layers() -> dict[str, np.ndarray]:
    """The weights' bits, as int16."""
    rng = np.random.default_rng(0)
    count = SIZE_BYTES // (2 * np.prod(_LAYER_SHAPE))
    return {
        f"layer{i}": rng.integers(2**15, size=_LAYER_SHAPE, dtype=np.int16) for i in range(count)
    }


def check(got: dict[str, np.ndarray], sent: dict[str, np.ndarray]) -> None:
    is_same = got.keys() == sent.keys() and all(np.array_equal(got[k], sent[k]) for k in sent)
    require(is_same, "the weights have changed on their way")
