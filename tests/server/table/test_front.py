"""The sampler "top" against a sort, while its sorted front runs out, goes stale and is moved."""

import os

import numpy as np
import pytest

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import front, index, ranking
from apex_replay_server.table.store import compaction
from table_driver import Driver

SEEDS = range(int(os.environ.get("LEAVING_SEEDS", "1")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("max_uses", [None, 1])
@pytest.mark.parametrize("levels", [1, 3, 10**9])
def test_every_batch_is_the_start_of_a_sort(monkeypatch, seed, max_uses, levels):
    monkeypatch.setattr(front, "_LEAST_SORTED", 4)
    monkeypatch.setattr(front, "_SPARE_LATE", 8)
    monkeypatch.setattr(ranking, "_SAMPLED_NODES", 4)
    monkeypatch.setattr(ranking, "_LEAST_NODES", 8)
    monkeypatch.setattr(compaction, "SLICE_ITEMS", 64)
    monkeypatch.setattr(index, "_MANY_JUMPS", 8)
    rng = np.random.default_rng([seed, levels])
    limits = {"capacity": 600, "hard_capacity": 600}
    real = Driver(sampler="top", epsilon=0, trim_every=0, max_uses=max_uses, **limits)
    reader = pb.Reader(id=1, holds_uses=True)
    keys, priorities, held = [], {}, []

    def first(count):
        shown = set(priorities) - set(held)
        return sorted(shown, key=lambda i: (priorities[i], i), reverse=True)[:count]

    def new_priorities(count):
        return (rng.integers(levels, size=count) + seed % 2).astype(float)

    for _ in range(120):
        action = rng.choice(["insert", "update", "delete", "draw", "draw", "draw"])
        some = rng.permutation(first(rng.choice([20, 600])))[: rng.integers(1, 30)].tolist()
        if action == "insert" or len(priorities) < 300:
            ids = np.arange(len(keys), len(keys) + rng.choice([3, 20, 150]))
            values = new_priorities(len(ids))
            keys += real.insert(ids, values).tolist()
            priorities |= dict(zip(ids.tolist(), values.tolist(), strict=True))
            live = real.table.priorities_of(np.array(keys)).keys
            oldest = keys.index(live.min())
            priorities = {i: value for i, value in priorities.items() if i >= oldest}
        elif action == "update":
            values = new_priorities(len(some))
            assert real.table.update(np.take(keys, some), values).all()
            priorities |= dict(zip(some, values.tolist(), strict=True))
        elif action == "delete":
            assert real.table.delete(np.take(keys, some)) == len(some)
            real.table.compact()
            priorities = {i: value for i, value in priorities.items() if i not in some}
        else:
            if max_uses:  # it has used the first of those that it holds, and gives back the rest
                used = int(rng.integers(len(held) + 1))
                reader.used = reader.kept = reader.used + used
                priorities = {i: value for i, value in priorities.items() if i not in held[:used]}
                held = []
            count = int(rng.choice([1, 5, 30]))
            found = real.draw(count, reader=reader if max_uses else None)
            assert real.ids(found) == first(count)
            assert found.keys.tolist() == [keys[i] for i in first(count)]
            held = first(count) if max_uses else []
    assert len(keys) > 900  # so the ring of slots has wrapped
