"""Writes to stored items and late ends of episodes, under faults, in simulated time.

`SIMULATION_SEEDS=100000 pytest -m slow` on this file runs more seeds.
"""

import logging
import os
from collections import Counter

import pytest

from apex_replay._recording.backlog import PendingBlock
from apex_replay._remote.sampling.update_queue import UpdateQueue
from apex_replay._sampling.writes import WriteCall
from apex_replay_server.shard.arbitration import ReaderOrder
from simulation.changing import EpisodeRun, WritingRun
from simulation.run import run

pytestmark = pytest.mark.slow
SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 16)))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "apex_replay")
    caplog.set_level(logging.CRITICAL, "apex_replay_server")


def test_writes_reach_each_shard_in_order_with_the_updates():
    seen = Counter()
    for seed in SEEDS:
        for learner in run(seed, run_class=WritingRun).learners:
            seen += learner.seen
    assert set(+seen) >= {"writes", "writes sent again"}


def test_exactly_the_episodes_that_were_ended_are_whole():
    assert sum(run(seed, run_class=EpisodeRun).whole_episodes for seed in SEEDS) > len(SEEDS)


def forgetting_the_writes(call):
    return call.updates


def in_reverse(queue, parts, table, now, put_write=UpdateQueue.put_write):
    put_write(queue, parts, table, now)
    queue._unsorted.rotate(len(parts))


MISTAKES = [
    # The method, what replaces it, the run, its fault, and what the simulation finds.
    (WriteCall, "changes", forgetting_the_writes, WritingRun, "lost replies", "overtook|is lost"),
    (UpdateQueue, "put_write", in_reverse, WritingRun, "slow shard", "overtook|out of order"),
    (ReaderOrder, "check", lambda *_: None, WritingRun, "lost replies", "out of order"),
    (PendingBlock, "items", property(lambda b: b.block.items), EpisodeRun, "close", "lost"),
]


@pytest.mark.parametrize(("owner", "name", "mistake", "run_class", "fault", "finding"), MISTAKES)
def test_the_simulation_finds_a_wrong_change(
    monkeypatch, owner, name, mistake, run_class, fault, finding
):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError, match=finding):
        [run(seed, "plain", [fault], run_class) for seed in range(100)]
