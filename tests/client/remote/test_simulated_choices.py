"""Draws that choose their items, under faults, in simulated time.

`SIMULATION_SEEDS=100000 pytest -m slow` on this file runs more seeds.
"""

import logging
import os
from collections import Counter

import pytest

from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._sampling.arrivals import Listing
from apex_replay._sampling.planning import Plan
from apex_replay._sampling.reader import Reader
from apex_replay._sampling.rounds import Round
from simulation.choosing import CHOICES, ChoosingRun
from simulation.run import run

QUICK_SEEDS = len(CHOICES)
SEEDS = int(os.environ.get("SIMULATION_SEEDS", 48))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "apex_replay")
    caplog.set_level(logging.CRITICAL, "apex_replay_server")


@pytest.mark.parametrize(
    "seeds",
    [range(QUICK_SEEDS), pytest.param(range(QUICK_SEEDS, SEEDS), marks=pytest.mark.slow)],
    ids=["few", "more"],
)
def test_each_choice_holds_through_retries_restarts_and_dropped_batches(seeds):
    seen = Counter()
    for seed in seeds:
        for learner in run(seed, run_class=ChoosingRun).learners:
            seen += learner.seen
    assert set(+seen) >= {"batches", "gave up", "fresh", "merged"}


MISTAKES = [
    # The method, what replaces it, the kind of run, and what the simulation finds.
    (Prefetcher, "_drop", lambda _, demand: demand.ready.clear(), "fresh", "never served|discard"),
    (Reader, "keeps_order", lambda *_: False, "fresh", "twice|out of order|never served"),
    (Listing, "mark_after", lambda listing, _: listing.searched_to, "fresh", "never served"),
    (Round, "_add_leases", lambda *_: None, "limited", "a use is lost"),
    (Plan, "_needs_offers", lambda *_: False, "top", "not the highest"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name", "mistake", "kind", "finding"), MISTAKES)
def test_the_simulation_finds_a_wrong_choice(monkeypatch, owner, name, mistake, kind, finding):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError, match=finding):
        [run(seed, kind, ["close"], ChoosingRun) for seed in range(200)]
