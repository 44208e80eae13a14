"""Writers, learners and shards under faults, in simulated time.

`SIMULATION_SEEDS=100000 pytest -m slow` on this file runs more seeds.
"""

import logging
import os
from collections import Counter

import pytest

from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._remote.sampling.queue_lease import QueueLease
from apex_replay._remote.sampling.update_queue import UpdateQueue
from apex_replay._remote.writing.calls import Actions
from apex_replay._remote.writing.shard_queue import ShardQueue
from apex_replay._sampling import weighting
from apex_replay._sampling.reader import Reader
from apex_replay_server.shard.arbitration import ReaderOrder, SchemaClaim
from simulation.run import FAULTS, KINDS, run

QUICK_SEEDS = 64
SEEDS = int(os.environ.get("SIMULATION_SEEDS", 200))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "apex_replay")
    caplog.set_level(logging.CRITICAL, "apex_replay_server")


def covered(seeds):
    """Runs these seeds, each of which checks all that must hold. Returns what they came across."""
    seen = Counter()
    for done in map(run, seeds):
        seen.update((done.kind, fault) for fault in done.faults)
        for learner in done.learners:
            seen += learner.seen
        for writer in done.writers:
            seen["timeouts"] += writer.timeouts > 0
            seen["moved"] += writer.backlog.progress.possible_duplicates > 0
            seen["refused"] += any(block.error for block, _ in writer.blocks)
    return set(+seen)


# A queue has no other shard to go on with, and a mix's tables must keep one schema.
PAIRS = {(k, f) for k in KINDS for f in FAULTS} - {("queue", "dead shard"), ("mix", "clear")}
EVENTS = {"batches", "gave up", "overlaps", "dropped updates", "timeouts", "moved", "refused"}


def test_no_item_or_update_is_lost_or_repeated_every_batch_is_right_and_nothing_hangs():
    assert covered(range(QUICK_SEEDS)) >= PAIRS | {"batches", "gave up", "timeouts", "refused"}


@pytest.mark.slow
def test_the_same_holds_for_more_seeds():
    assert covered(range(QUICK_SEEDS, QUICK_SEEDS + SEEDS)) == PAIRS | EVENTS


def test_a_seed_repeats_exactly():
    def history(seed):
        done = run(seed)
        stored = [shard.items for shard in done.world.shards]
        return done.world.now, stored, [learner.items for learner in done.learners]

    assert [*map(history, range(4))] == [*map(history, range(4))]


def numbering_each_attempt_anew(queue, actions, shard_sizes, send=ShardQueue.send):
    if queue._request and not queue._request.call:
        queue._request.message = queue._message(queue._request.blocks)
    send(queue, actions, shard_sizes)


def taking_any_kind(prefetcher, spec, now):
    return prefetcher._hand_out(prefetcher._ahead, now)


def dropping_only_ready_batches(prefetcher):
    prefetcher._ahead.ready.clear()


def forgetting_unanswered_updates(queue, unanswered, end_request=UpdateQueue.end_request):
    end_request(queue, [])


def never_lapsing(lease, now, note_answer=QueueLease.note_answer):
    note_answer(lease, now)
    lease.lapses_at = float("inf")


def by_the_masses_at_the_draw(fractions, masses, stats, counts):
    return masses / sum(shard.mass for shard in stats)


def ignoring_the_ratio(reader, shards, spec, wanted, is_fresh, batches=Reader.batches):
    return wanted if batches(reader, shards, spec, wanted, is_fresh) else 0


def nothing(*_):
    return []


QUEUE_FAULT = "handed out twice|in another order|an item is lost"
MISTAKES = [
    # The method, what replaces it, the kind of table, its fault, and what the simulation finds.
    (ShardQueue, "send", numbering_each_attempt_anew, "plain", "lost replies", "stored twice"),
    (ShardQueue, "take_back", nothing, "plain", "dead shard", "a writer hangs"),
    (SchemaClaim, "is_lost", nothing, "plain", "clear", "two schemas"),
    (Actions, "is_time", lambda actions, at: at <= actions.now, "ratio", "close", "writer hangs"),
    (Prefetcher, "take", taking_any_kind, "plain", "close", "of another kind"),
    (Prefetcher, "discard", dropping_only_ready_batches, "plain", "close", "before a discard"),
    (Prefetcher, "_coming", lambda *_: 0, "plain", "close", "too many batches"),
    (Prefetcher, "_drop", lambda _, demand: demand.ready.clear(), "queue", "close", QUEUE_FAULT),
    (UpdateQueue, "end_request", forgetting_unanswered_updates, "mix", "lost replies", "is lost"),
    (UpdateQueue, "due_at", lambda _: float("inf"), "plain", "close", "an update hangs"),
    (QueueLease, "note_answer", never_lapsing, "queue", "suspended learner", "handed out twice"),
    (ReaderOrder, "check", nothing, "plain", "lost replies", "applied out of order"),
    (ReaderOrder, "check", nothing, "queue", "lost replies", QUEUE_FAULT),
    (weighting, "probabilities", by_the_masses_at_the_draw, "mix", "close", "wrong probabilities"),
    (Reader, "batches", ignoring_the_ratio, "ratio", "slow shard", "learners are too far ahead"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name", "mistake", "kind", "fault", "finding"), MISTAKES)
def test_the_simulation_finds_a_mistake(monkeypatch, owner, name, mistake, kind, fault, finding):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError, match=finding):
        [run(seed, kind, [fault]) for seed in range(1000)]
