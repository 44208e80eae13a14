"""Writers and readers under faults, in simulated time. `SIMULATION_SEEDS=100000` runs more."""

import logging
import os
from collections import Counter

import pytest

from apex_replay._remote.writing.actions import Actions
from apex_replay._remote.writing.shard_queue import ShardQueue
from apex_replay_server.shard.schema_claim import SchemaClaim
from simulation.run import FAULTS, run

SEEDS = int(os.environ.get("SIMULATION_SEEDS", 2000))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "apex_replay")


def test_each_item_is_stored_once_no_wait_is_too_long_and_shards_agree_on_the_schema():
    seen = Counter()
    for done in map(run, range(SEEDS)):
        seen.update((done.kind, fault) for fault in done.faults)
        seen["batches"] += done.reader.batches > 0
        for writer in done.writers:
            seen["timeouts"] += writer.timeouts > 0
            seen["moved"] += writer.backlog.progress.possible_duplicates > 0
            seen["refused"] += any(block.error for block, _ in writer.blocks)
    # Every fault met every kind of table, but that a queue has no other shard to go on with.
    assert len(+seen) == 3 * len(FAULTS) - 1 + 4, seen


def test_a_seed_repeats_exactly():
    first, second = (
        [
            (done.world.now, [shard.keys for shard in done.world.shards])
            for done in map(run, range(30))
        ]
        for _ in range(2)
    )
    assert first == second


def numbering_each_attempt_anew(queue, actions, shard_sizes, send=ShardQueue.send):
    if queue._request and not queue._request.call:
        queue._request.message = queue._message(queue._request.blocks)
    send(queue, actions, shard_sizes)


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "finding"),
    [
        (ShardQueue, "send", numbering_each_attempt_anew, "stored twice"),
        (ShardQueue, "take_back", lambda *_: [], "a writer hangs"),
        (SchemaClaim, "is_lost", lambda *_: False, "two schemas"),
        (Actions, "is_time", lambda actions, at: at <= actions.now, "a writer hangs"),
    ],
)
def test_the_simulation_finds_a_mistake(monkeypatch, owner, name, mistake, finding):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError, match=finding):
        list(map(run, range(SEEDS)))
