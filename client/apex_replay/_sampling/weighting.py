"""The probabilities of drawn items, and their importance-sampling weights. No I/O.

A batch follows one distribution over all shards. The plan gives each shard a fraction of the batch,
by its mass as last heard, and the shard draws its count by the masses that it has now. So

    probability = the shard's fraction * the item's mass / the shard's mass

is the chance that the item really had, even if the masses have changed since the plan.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay._values.warn_once import Warn
from apex_replay_core.arrays import Array, Floats
from apex_replay_proto.v1 import replay_pb2 as pb

_MAX_WEIGHT = float(np.finfo(np.float32).max)


def fractions_of(stats: Sequence[pb.Stats]) -> Floats:
    """Each shard's part of the mass; or of the items, if none has any. Some shard has items."""
    masses = np.array([shard.mass for shard in stats])
    if not masses.any():
        masses = np.array([shard.size for shard in stats], np.float64)
    fractions: Floats = masses / masses.sum()
    return fractions


def probabilities(
    fractions: Floats, masses: Floats, stats: Sequence[pb.Stats], counts: Sequence[int]
) -> Floats:
    """The chance with which one draw gave these items: so many of each shard in turn."""
    totals = np.array([shard.mass for shard in stats]).repeat(counts)
    if not totals.all():  # such a shard's items all have the same chance
        sizes = np.array([shard.size for shard in stats]).repeat(counts)
        masses = np.where(totals, masses, 1)
        totals = np.where(totals, totals, sizes)
    chances: Floats = masses / totals * fractions.repeat(counts)
    return chances


def relative_probabilities(
    probability: Floats, normalize: str, fractions: Floats, stats: Sequence[pb.Stats]
) -> Floats:
    """`probability`, (batches, batch size), over the probability whose weight is 1.

    (N * p) ** -beta over the largest weight, (N * least) ** -beta, is (p / least) ** -beta. Rows
    of other memories than these shards' have the probability infinity.
    """
    least: Array | float
    if normalize == "batch":
        least = probability.min(axis=1, keepdims=True)
    elif normalize == "memory":
        has_mass = any(shard.mass for shard in stats)
        least = min(
            (shard.min_mass / shard.mass if has_mass else 1 / shard.size) * fraction
            for fraction, shard in zip(fractions, stats, strict=True)
            if fraction and shard.size and (shard.mass or not has_mass)
        )
    else:
        least = 1 / sum(shard.size for shard in stats)
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        return probability / least


def weights(relative_probability: Floats, beta: float, warn: Warn) -> Array:
    """Always finite: an infinite weight times a TD error of 0 would make the whole loss NaN."""
    if beta and relative_probability.item(relative_probability.argmin()) < _MAX_WEIGHT ** (
        -1 / beta
    ):
        warn(
            "weights",
            f"some weights are too large for float32, and are cut to {_MAX_WEIGHT:.3g}; lower "
            "alpha or beta, or use normalize='batch'",
        )
        with np.errstate(over="ignore", divide="ignore"):
            return np.minimum(relative_probability**-beta, _MAX_WEIGHT).astype(np.float32)
    return (relative_probability**-beta).astype(np.float32)


def weights_by_batch(relative_probability: Floats, betas: Sequence[float], warn: Warn) -> Array:
    """For (batches, batch size), with a beta for each batch."""
    if len(set(betas)) == 1:
        return weights(relative_probability, betas[0], warn)
    pairs = zip(relative_probability, betas, strict=True)
    return np.array([weights(batch, beta, warn) for batch, beta in pairs])
