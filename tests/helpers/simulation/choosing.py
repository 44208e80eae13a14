"""Runs with fresh_first, max_uses, where, top, replace=False, or a queue on several shards."""

from collections import Counter

import numpy as np

from apex_replay_core import filters, keys
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.settings import TableSettings
from simulation.learners import OWN, SimulatedLearner
from simulation.run import FAULTS, Run

_LOW = filters.checked({"old": (None, 105)})
_HIGH = filters.checked({"old": (2, None)})
_FRESH = OWN._replace(fresh_first=True)
_DISTINCT = OWN._replace(replace=False)
# For each kind: its table's options, the learners' own Spec, and another that they ask for.
CHOICES = {
    "fresh": ({}, _FRESH, _FRESH._replace(batch_size=2)),
    "fresh, paced": (
        {"samples_per_insert": 2, "ratio_tolerance": 8},
        _FRESH,
        _FRESH._replace(batch_size=2),
    ),
    "fresh, limited": ({"max_uses": 3}, _FRESH, _FRESH._replace(replace=False)),
    "limited": ({"max_uses": 2}, OWN, OWN._replace(where=_HIGH)),
    "heap": ({"max_uses": 1, "sampler": "top"}, OWN, OWN._replace(batch_size=2)),
    "top": ({"sampler": "top"}, OWN, OWN._replace(where=_LOW)),
    "filtered": ({}, OWN._replace(where=_LOW), _DISTINCT._replace(where=_HIGH)),
    "queue": ({"sampler": "fifo", "capacity": 8}, OWN, OWN._replace(batch_size=2)),
}
_FAULTS = [fault for fault in FAULTS if fault != "clear"]


class ChoosingLearner(SimulatedLearner):
    def __init__(self, *arguments, **keywords):
        self.fresh_keys = []
        self.places = []  # after each batch that it has handed out
        super().__init__(*arguments, **keywords)

    def _check_chances(self, drawn, spec, calls, heard_masses):
        settings = self._reader.views[0].settings
        shards = self._world.shards
        self.seen["merged"] += calls[0].request.wants_offer
        if not spec.replace or settings.sampler == "top":
            assert len(set(drawn.key)) == spec.batch_size, "an item is in a batch twice"
        if settings.sampler == "top" and not settings.max_uses:
            matching = [
                priority
                for call in calls
                for key, priority in call.response.priorities.items()
                if _matches(shards[call.shard.index].items[key], spec)
            ]
            best = sorted(matching, reverse=True)[: spec.batch_size]
            assert drawn.priority.tolist() == best, "not the highest priorities"

    def _check_handed_out(self, drawn, spec, updated):
        super()._check_handed_out(drawn, spec, updated)
        assert all(_matches(item, spec) for item in drawn.data["old"]), "escaped the filter"
        if spec.fresh_first:
            self.fresh_keys += drawn.key[drawn.data["fresh"]].tolist()
            self.places.append(drawn.place)
            self.seen["fresh"] += int(drawn.data["fresh"].sum())


class ChoosingRun(Run):
    def __init__(self, seed, kind=None, faults=None):
        kind = kind or list(CHOICES)[seed % len(CHOICES)]
        if faults is None:
            faults = np.random.default_rng(seed).choice(_FAULTS, 2).tolist()
        if kind == "queue":  # which has no other shard to go on with
            faults = [fault for fault in faults if fault != "dead shard"] or ["close"]
        super().__init__(seed, kind, faults)

    def finish(self):
        super().finish()
        if self.settings.max_uses:
            self._check_uses()
        for learner in self.learners:
            if learner.places:
                self._check_fresh(learner)
        return self

    def _shard_count(self):
        return self.rng.choice([1, 3, 3])

    def _settings(self):
        options = {"capacity": 100, "min_size": 1, "alpha": 1, "epsilon": 0}
        if self.kind == "queue":
            options = {}
        elif CHOICES[self.kind][0].get("sampler"):
            del options["alpha"]
        return pb.TableSettings(**TableSettings(**options | CHOICES[self.kind][0]).resolved())

    def _learner(self, number, count):
        _, own, other = CHOICES[self.kind]
        has_threads = own.fresh_first or self.rng.random() < 0.7
        return ChoosingLearner(
            self.world,
            self.tables,
            None,
            self.rng.choice([None, None, 0, 1, 4]) if has_threads else 0,
            has_threads,
            owns=lambda item: item % count == number,
            specs=[own, own, own, other],
        )

    def _has_a_batch_for_each(self):
        return self.kind == "fresh" and super()._has_a_batch_for_each()

    def _check_uses(self):
        shards = self.world.shards
        handed_out = Counter(item for learner in self.learners for item in learner.items)
        copies = Counter(item for shard in shards for item in shard.items.values())
        limit = self.settings.max_uses
        assert all(handed_out[item] <= limit * copies[item] for item in copies), "used too often"
        # A shard that restarts forgets its leases, and one that is down hears of no close.
        if not self.faults & {
            "restarts",
            "dead shard",
            "lost replies",
            "full disk",
            "stalled disk",
        }:
            left = sum(shard.stats().uses_left for shard in shards)
            assert handed_out.total() + left == limit * copies.total(), "a use is lost"

    def _check_fresh(self, learner):
        assert len(set(learner.fresh_keys)) == len(learner.fresh_keys), "served fresh twice"
        for name, (last, _) in learner.places[-1].marks.items():
            marks = [place.marks[name].mark for place in learner.places if name in place.marks]
            if not (first := next(filter(None, marks), None)):
                continue
            own = [key for key in learner.fresh_keys if key % keys.STEP - 1 == name.position]
            assert own == sorted(own), "served out of order"
            assert all(key > first[0] for key in own), "an old item was served fresh"
            if not self.settings.max_uses:
                live = self.world.shards[name.position].priorities("replay")
                due = {key for key in live if first[0] < key <= last[0]}
                assert due <= set(own), "never served fresh"


def _matches(item, spec):
    return all(
        (low is None or low <= item) and (high is None or item <= high)
        for _, low, high in spec.where or ()
    )
