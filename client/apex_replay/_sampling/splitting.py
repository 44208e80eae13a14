"""How many rows of a batch each shard gives, and where they go in it. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._sampling.weighting import fractions_of
from apex_replay_core.arrays import Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb

_MAX_HYPERGEOMETRIC = 10**9  # NumPy's limit


class Split(NamedTuple):
    fractions: Floats  # (shards,): each one's expected fraction of a batch
    counts: Ints  # (batches, shards)
    is_massless: bool  # every mass was 0, so the fractions go by size


def split(
    stats: Sequence[pb.Stats],
    sizes: Ints,
    stratified: bool,
    replace: bool,
    rng: np.random.Generator,
) -> Split:
    """Splits batches of these sizes over shards, of which at least one has items, by their mass."""
    is_massless = not any(shard.mass for shard in stats)
    fractions = fractions_of(stats)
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
    return Split(fractions, counts, is_massless)


def rounded(fractions: Floats, sizes: Ints, rng: np.random.Generator) -> Ints:
    """For each size, its fractions as whole counts: floors or ceilings, with the exact means."""
    # Systematic rounding: one random offset for all.
    edges = np.floor(fractions.cumsum() * sizes[:, None] + rng.random((len(sizes), 1)))
    edges = np.minimum(edges, sizes[:, None])
    edges[:, -1] = sizes
    counts: Ints = np.diff(edges, prepend=0).astype(np.int64)
    return counts


def within(room: Ints, counts: Ints, fractions: Floats, rng: np.random.Generator) -> Ints:
    """Moves the rows that a shard has no room for to the others, as far as those have room."""
    counts = counts.copy()
    room = np.maximum(room, 0)
    for batch in counts:
        while (excess := np.maximum(batch - room, 0)).any():
            takers = np.flatnonzero((batch < room) & (fractions > 0))
            if not len(takers):
                break
            shares = fractions[takers] / fractions[takers].sum()
            batch -= excess
            batch[takers] += rounded(shares, excess.sum(keepdims=True), rng)[0]
        room = np.maximum(room - batch, 0)
    return counts


def destinations(counts: Ints, rng: np.random.Generator) -> Ints:
    """For each shard in turn, the rows that its items take: any of their own batch's, at random."""
    batches, shards = counts.shape
    rows = rng.permuted(np.arange(counts.sum()).reshape(batches, -1), axis=1).reshape(-1)
    owners = np.tile(np.arange(shards, dtype=np.uint16), batches).repeat(counts.reshape(-1))
    return rows[owners.argsort(kind="stable")]
