"""Delivery's rules, one at a time, with the calls answered by hand."""

import random

import numpy as np
import pytest

from apex_replay._recording.backlog import PendingBlock
from apex_replay._remote.writing.calls import NotSent
from apex_replay._remote.writing.delivery import Delivery
from apex_replay._remote.writing.shard_sizes import SizeRefresher
from apex_replay._table_view import ShardView, TableView
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import AccessDenied, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.run import OLD

TIMEOUT_S = 60


@pytest.fixture(autouse=True)
def no_calls_for_sizes(monkeypatch):
    """Those are the subject of test_shard_sizes.py."""
    monkeypatch.setattr(SizeRefresher, "refresh", lambda *_: True)


def start(**settings):
    """Two shards, and the calls that follow from one block."""
    view = TableView("replay", pb.Sender(id=1))
    view.settings, view.shards = pb.TableSettings(**settings), [ShardView(0), ShardView(1)]
    for shard in view.shards:
        shard.is_up = True
    delivery = Delivery(view, TIMEOUT_S, random.Random(0), starts_anywhere=False)
    delivery.submit(block := PendingBlock(OLD, Block(3, bytes(24), b"", ()), np.ones(3)))
    return delivery, block, delivery.advance(0).calls


@pytest.mark.parametrize(
    ("error", "moves_at", "duplicates"), [(NotSent(), 1, 0), (Unavailable(), TIMEOUT_S, 3)]
)
def test_a_block_leaves_a_dead_shard_at_once_only_if_it_was_never_sent(error, moves_at, duplicates):
    delivery, _, (call,) = start()
    call.error, call.shard.is_up = error, False
    now = 1
    while not (actions := delivery.advance(now)).calls:
        now = actions.wake_at
    assert (now, actions.calls[0].shard.index) == (moves_at, 1)
    assert delivery.progress().possible_duplicates == duplicates


def test_a_request_keeps_its_number_through_a_registration():
    """A copy of it may still be on its way, and would be stored beside one with another number."""
    delivery, block, (insert,) = start()
    insert.response = pb.InsertResponse(unregistered=True)
    made = []
    while not isinstance((calls := delivery.advance(1).calls)[0].request, pb.InsertRequest):
        for call in calls:
            is_describe = isinstance(call.request, pb.DescribeRequest)
            call.response = pb.DescribeResponse(claim=7) if is_describe else pb.RegisterResponse()
            made.append((call.shard.index, is_describe or call.request.claim))
    assert made == [(0, True), (1, True), (0, 7), (1, 7)]
    assert calls[0].request == insert.request
    calls[0].response = pb.InsertResponse(first_key=2**60 + 1)
    assert (delivery.advance(2).settled, block.first_key) == ([block], 2**60 + 1)


def test_a_refusal_of_access_while_asking_about_the_ratio_is_the_blocks_error():
    delivery, block, calls = start(samples_per_insert=1, ratio_tolerance=10)
    for call in calls:
        call.error = AccessDenied("wrong token")
    assert delivery.advance(1).settled == [block]
    assert isinstance(block.error, AccessDenied)


@pytest.mark.parametrize(("instance_id", "moves_at"), [(0, TIMEOUT_S), (1, 2)])
def test_a_full_disk_ends_the_doubt_about_a_block_only_after_a_restart(instance_id, moves_at):
    delivery, _, (call,) = start()
    call.error, now = Unavailable(), 2
    while not (calls := (actions := delivery.advance(now)).calls) or not calls[0].shard.index:
        for call in calls:
            call.response = pb.InsertResponse(unwritten="full", stats={"instance_id": instance_id})
        now = now if calls else actions.wake_at
    assert now == moves_at


def test_later_blocks_pass_one_that_is_being_written_to_a_stalled_disk():
    delivery, first, (call,) = start()
    call.response = pb.InsertResponse(busy=True, stats={"disk_problem": "does not respond"})
    for now in (1, 1.001, 1.002):
        delivery.submit(PendingBlock(OLD, first.block, np.ones(3)))
        (call,) = delivery.advance(now).calls
        assert call.shard.index == 1
        call.response = pb.InsertResponse(first_key=2**60 + 2)
    progress = delivery.progress()
    assert (progress.stranded_items, progress.disk_problem) == (3, "shard 0 does not respond")
