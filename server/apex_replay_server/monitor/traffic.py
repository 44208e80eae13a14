"""What a shard notes as a table is used: who writes, and how old the drawn items are.

This runs on every insert and draw, so it does next to nothing until it is asked.
"""

import itertools
import time
from collections import OrderedDict

import numpy as np

from apex_replay_proto.arrays import Ints
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.monitor import bins

_UNBINNED_AGES = 1 << 14
_REMEMBERED_ACTORS = 1 << 16
_LISTED_ACTORS = 1024
_NAME_LENGTH = 80
_FORGET_AFTER_S = 60.0


class Traffic:
    def __init__(self) -> None:
        self._inserted_at: float | None = None
        self._sampled_at: float | None = None
        self._ages_us = np.empty(_UNBINNED_AGES, np.int64)
        self._unbinned = 0
        self._age_bins = np.zeros(bins.COUNT, np.int64)
        self._age_sum_s = 0.0
        # By id: its name, its params' version, and when it was heard. The longest silent is first.
        self._actors: OrderedDict[int, tuple[str, int, float]] = OrderedDict()

    def note_insert(self) -> None:
        self._inserted_at = time.monotonic()

    def note_draw(self, born_us: Ints, now_s: float) -> None:
        self._sampled_at = time.monotonic()
        if self._unbinned + len(born_us) > _UNBINNED_AGES:
            self._bin_waiting()
        if len(born_us) > _UNBINNED_AGES:
            self._bin(int(now_s * 1e6) - born_us)
        else:
            start, self._unbinned = self._unbinned, self._unbinned + len(born_us)
            np.subtract(int(now_s * 1e6), born_us, self._ages_us[start : self._unbinned])

    def note_actor(self, sender: replay_pb2.Sender) -> None:
        if actor := sender.id:
            name = sender.name[:_NAME_LENGTH]
            self._actors[actor] = (name, sender.params_version, time.monotonic())
            self._actors.move_to_end(actor)
            self._forget_silent()

    def forget_actor(self, actor: int) -> None:
        self._actors.pop(actor, None)

    def tell(self, seen: monitor_pb2.Observation) -> None:
        now = time.monotonic()
        if self._inserted_at is not None:
            seen.since_insert_s = now - self._inserted_at
        if self._sampled_at is not None:
            seen.since_sample_s = now - self._sampled_at
        self._bin_waiting()
        seen.age_bins.update(bins.sparse(self._age_bins))
        seen.age_sum_s = self._age_sum_s
        self._forget_silent()
        seen.actor_count = len(self._actors)
        latest = itertools.islice(reversed(self._actors.items()), _LISTED_ACTORS)
        for actor, (name, version, heard_at) in latest:
            sender = seen.actors.add(silent_s=now - heard_at).sender
            sender.id, sender.name, sender.params_version = actor, name, version

    def _forget_silent(self) -> None:
        actors, since = self._actors, time.monotonic() - _FORGET_AFTER_S
        while len(actors) > _REMEMBERED_ACTORS or (
            actors and next(iter(actors.values()))[2] < since
        ):
            actors.popitem(last=False)

    def _bin_waiting(self) -> None:
        self._bin(self._ages_us[: self._unbinned])
        self._unbinned = 0

    def _bin(self, ages_us: Ints) -> None:
        ages_s = np.maximum(ages_us, 0) / 1e6  # the clock may have been set back
        self._age_bins += np.bincount(bins.places(ages_s), minlength=bins.COUNT)
        self._age_sum_s += float(ages_s.sum())
