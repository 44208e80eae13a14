"""Requests that may trim tell their shard the sizes of the others."""

import random

import numpy as np

from apex_replay._recording.backlog import PendingBlock
from apex_replay._remote.writing.delivery import Delivery
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Round
from apex_replay._table_view import ShardView, TableView
from apex_replay._values import nests
from apex_replay._values.warn_once import never_warn
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb

SCHEMA = Schema(nests.flatten_items({"x": np.zeros(1)})[0], False)


def view_of(sizes):
    view = TableView("replay", pb.Sender())
    view.shards = [ShardView(index) for index in range(len(sizes))]
    for shard, size in zip(view.shards, sizes, strict=True):
        shard.is_up, shard.stats = True, pb.Stats(size=size, mass=size)
    return view


class Writer:
    """A Delivery, and shards that answer it at once unless they are frozen."""

    def __init__(self, sizes):
        self.sizes, self.view = list(sizes), view_of(sizes)
        self.frozen, self.polls = set(), 0
        self._delivery = Delivery(self.view, 60, random.Random(0), False)

    def insert(self, now, *shards):
        """Ten items for each of these shards. Returns what the requests said, and the delay."""
        for shard in shards:
            block = Block(10, b"", b"", ())
            self._delivery.submit(PendingBlock(SCHEMA, block, np.ones(10), False, shard))
        told, began = [], now
        while len(told) < len(shards):
            actions = self._delivery.advance(now)
            told += [list(call.request.shard_sizes) for call in actions.calls if call.blocks]
            for call in actions.calls:
                self._answer(call)
            now = now if actions.calls else actions.wake_at
        self._delivery.advance(now)
        return told, now - began

    def _answer(self, call):
        index = call.shard.index
        self.polls += not call.blocks
        if index not in self.frozen:
            self.sizes[index] += sum(block.items for block in call.blocks)
            call.shard.stats = pb.Stats(size=self.sizes[index])
            call.response = pb.InsertResponse(first_key=1) if call.blocks else pb.SampleResponse()


def test_a_writer_that_has_paused_asks_before_it_inserts():
    writer = Writer([5, 700, 30])
    assert writer.insert(0, 0) == ([[5, 700, 30]], 0)
    writer.sizes[1] = 0  # another client has deleted these
    assert writer.insert(100, 0) == ([[15, 0, 30]], 0)


def test_a_writer_that_keeps_to_one_shard_asks_the_others_once_a_second():
    writer = Writer([0, 0])
    for tick in range(100):
        writer.sizes[1] = tick
        ((_, told),), delay = writer.insert(tick / 10, 0)
        assert (tick - 12 <= told <= tick, delay) == (True, 0)
    assert writer.polls <= 12


def test_a_shard_that_is_frozen_or_down_counts_with_its_last_size():
    writer = Writer([0, 40, 50])
    writer.frozen, writer.view.shards[2].is_up = {1}, False
    assert writer.insert(0, 0) == ([[0, 40, 50]], 0.25)
    assert writer.insert(1, 0) == ([[10, 40, 50]], 0)


def test_items_on_their_way_to_another_shard_count_once():
    writer = Writer([100, 200])
    assert writer.insert(0, 0, 1)[0] == [[100, 210], [110, 200]]
    assert writer.insert(0, 0)[0] == [[110, 210]]


def test_a_draw_has_every_shard_s_size_unless_there_is_only_one():
    for sizes, expected in [([3, 0, 9], [3, 0, 9]), ([3], [])]:
        view = view_of(sizes)
        view.shards[-1].is_up = len(sizes) == 1
        spec = Spec(2, "batch", True, True)
        requests = Round(Reader([view], never_warn), view.live(), spec, 1, False).requests()
        assert {tuple(request.shard_sizes) for request in requests} == {tuple(expected)}
