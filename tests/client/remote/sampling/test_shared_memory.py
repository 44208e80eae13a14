"""Batches by way of shared memory: the same items, and gRPC wherever that cannot be had."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
import images
from apex_replay._remote import shared_buffer
from apex_replay._remote.sampling import draw_calls
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb
from support import assert_same, eventually, rows, shard_pids

pytestmark = [pytest.mark.core, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]


def shares_of(pid):
    found = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:apex-replay" in os.readlink(path):
                found.add(path.stat().st_ino)
    return len(found)


@pytest.fixture
def routes(monkeypatch):
    """For each response with items, whether they came through a share."""
    found, blocks = [], draw_calls.Routes.shared_blocks

    def noting(shares, link, head):
        if head.keys:
            found.append(bool(head.shared))
        return blocks(shares, link, head)

    monkeypatch.setattr(draw_calls.Routes, "shared_blocks", noting)
    return found


def fill(address):
    """Items in two layouts, of which one is encoded."""
    frames = images.game(np.random.default_rng(0), 304)
    stacks = images.stacks(frames, 4, np.stack)
    data = {"id": np.arange(300), "obs": stacks[:-1], "next_obs": stacks[1:]}
    with ar.Client(address) as client:
        client.insert(rows(data, slice(1, None)))
    with ar.Client(address) as client:
        client.insert(rows(data, slice(1)), 30.0)
    return data


def check(learner, data, count=12):
    batches = [learner.sample() for _ in range(count)]
    for batch in batches:  # later requests have used the share again by now
        assert_same(batch.data, rows(data, batch.id))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_both_routes_give_what_went_in(sharded_address, routes, shared_memory):
    data = fill(sharded_address)
    with ar.Learner(sharded_address, batch_size=64, shared_memory=shared_memory) as learner:
        check(learner, data)
    assert set(routes) == {shared_memory}


@pytest.mark.slow
def test_shares_are_bounded_and_go_with_their_learners(serve, routes):
    server = serve()
    data, (pid,) = fill(server.address), shard_pids(server)
    with contextlib.ExitStack() as stack:
        for _ in range(limits.SHARES + 1):
            check(stack.enter_context(ar.Learner(server.address, batch_size=8)), data, 3)
        assert shares_of(pid) == limits.SHARES
        assert set(routes) == {True, False}
    eventually(lambda: not shares_of(pid))


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [{"pid": 2**31}, {"fd": 2}, {"secret": b"another machine"}])
def test_an_offer_that_leads_elsewhere_is_declined(serve, routes, monkeypatch, wrong):
    server, opened = serve(), shared_buffer.open_file

    def as_if_from_afar(offer, for_inserts):
        offer.MergeFrom(pb.ShareResponse(**wrong))
        return opened(offer, for_inserts)

    monkeypatch.setattr(shared_buffer, "open_file", as_if_from_afar)
    with ar.Learner(server.address, batch_size=8) as learner:
        check(learner, fill(server.address))
        eventually(lambda: not shares_of(shard_pids(server)[0]))
    assert not any(routes)


@pytest.mark.slow
def test_a_batch_that_is_larger_than_a_share_comes_over_grpc(address, client, routes):
    noise = np.random.default_rng(0).integers(0, 256, (4, limits.SHARE_BYTES // 8), np.uint8)
    client.insert(data := {"id": np.arange(4), "obs": noise})
    with ar.Learner(address, batch_size=9, prefetch=0) as learner:
        check(learner, data, 3)
    assert not any(routes)


def test_smaller_batches_after_one_that_was_too_large_are_shared_again(
    address, client, routes, monkeypatch
):
    monkeypatch.setattr(draw_calls, "_TOO_SMALL_S", 0)
    noise = np.random.default_rng(0).integers(0, 256, (4, limits.SHARE_BYTES // 8), np.uint8)
    client.insert(data := {"id": np.arange(4), "obs": noise})
    with ar.Learner(address, batch_size=1, prefetch=0) as learner:
        learner.sample(9)
        check(learner, data, 4)
    assert routes == [False, True, True, True, True]


@pytest.mark.slow
def test_a_restarted_shard_is_shared_with_again(serve, routes, tmp_path):
    server = serve(data_dir=tmp_path)
    data = fill(server.address)
    with ar.Learner(server.address, batch_size=8, prefetch=0) as learner:
        check(learner, data)
        os.kill(shard_pids(server)[0], signal.SIGKILL)
        check(learner, data)
    assert routes[-1]
