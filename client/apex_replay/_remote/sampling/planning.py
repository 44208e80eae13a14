"""The arithmetic of drawing one distribution from several shards. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._values.warn_once import Warn
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb

NORMALIZATIONS = ("batch", "memory", "none")
_MAX_WEIGHT = float(np.finfo(np.float32).max)
_MAX_HYPERGEOMETRIC = 10**9  # NumPy's limit


class Plan(NamedTuple):
    fractions: Floats  # (shards,): each one's expected fraction of a batch
    counts: Ints  # (batches, shards)
    is_massless: bool  # every mass was 0, so the fractions go by size


def plan(
    stats: Sequence[pb.Stats],
    sizes: Ints,
    stratified: bool,
    replace: bool,
    rng: np.random.Generator,
) -> Plan:
    """Splits batches of these sizes over shards, of which at least one has items, by their mass."""
    masses = np.array([shard.mass for shard in stats])
    is_massless = not masses.any()
    if is_massless:
        masses = np.array([shard.size for shard in stats], np.float64)
    fractions = masses / masses.sum()
    counts = np.zeros((len(sizes), len(stats)), np.int64)
    # Shards with no fraction are left out, so that no rounding error can give them an item.
    used = np.flatnonzero(fractions)
    items = [stats[shard].size for shard in used.tolist()]
    if not replace and not stratified and sum(items) < _MAX_HYPERGEOMETRIC:
        counts[:, used] = [rng.multivariate_hypergeometric(items, size) for size in sizes.tolist()]
    elif stratified or not replace:
        counts[:, used] = rounded(fractions[used], sizes, rng)
    else:
        counts[:, used] = rng.multinomial(sizes, fractions[used])
    return Plan(fractions, counts, is_massless)


def rounded(fractions: Floats, sizes: Ints, rng: np.random.Generator) -> Ints:
    """For each size, its fractions as whole counts: floors or ceilings, with the exact means."""
    # Systematic rounding: one random offset for all.
    edges = np.floor(fractions.cumsum() * sizes[:, None] + rng.random((len(sizes), 1)))
    edges = np.minimum(edges, sizes[:, None])
    edges[:, -1] = sizes
    counts: Ints = np.diff(edges, prepend=0).astype(np.int64)
    return counts


def destinations(counts: Ints, rng: np.random.Generator) -> Ints:
    """For each shard in turn, the rows that its items take: any of their own batch's, at random."""
    batches, shards = counts.shape
    rows = rng.permuted(np.arange(counts.sum()).reshape(batches, -1), axis=1).reshape(-1)
    owners = np.tile(np.arange(shards, dtype=np.uint16), batches).repeat(counts.reshape(-1))
    return rows[owners.argsort(kind="stable")]


def probabilities(
    fractions: Floats, masses: Floats, stats: Sequence[pb.Stats], counts: Sequence[int]
) -> Floats:
    """The chance with which one draw gave these items: so many of each shard in turn."""
    totals = np.array([shard.mass for shard in stats]).repeat(counts)
    if not totals.all():  # such a shard's items all have the same chance
        sizes = np.array([shard.size for shard in stats]).repeat(counts)
        masses, totals = np.where(totals, masses, 1), np.where(totals, totals, sizes)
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
