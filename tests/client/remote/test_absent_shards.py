"""Shards that leave and return, and links that are slow: the real processes, stopped or killed."""

import contextlib
import os
import signal
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote.grpc_transport import PingTimedOut
from apex_replay._remote.link import Link, PingTimeout
from apex_replay_core.net.address import Address, Place
from support import add_counting, eventually, shard_of, shard_pids
from tunnel import Tunnel


@contextlib.contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def wait_until_up(address):
    with ar.Client(address) as client:
        eventually(lambda: all(shard.up for shard in client.info().shards))


@pytest.mark.slow
def test_both_sides_keep_the_ratio_as_a_shard_leaves_returns_and_returns_empty(serve):
    server = serve(shards=2, min_size=2000, samples_per_insert=4, ratio_tolerance=1000, alpha=1)
    with (
        ar.Actor(server.address, n_step=1, timeout=600) as actor,
        ar.Learner(server.address, batch_size=200, prefetch=0, timeout=20) as learner,
    ):

        def run_in_proportion(turns=40):
            """Far past the tolerance, so that either side would wait if the lead were wrong."""
            shards = set()
            for _ in range(turns):
                add_counting(actor, 50, episode=50)
                batch = learner.sample()
                # Nearly all draws are from shard 0, so the shards' own counts drift far apart.
                learner.update(batch, np.where(shard_of(batch.key) == 0, 1, 1e-3))
                shards |= set(shard_of(batch.key).tolist())
            return shards

        add_counting(actor, 2000, episode=50)
        assert run_in_proportion(60) == {0, 1}
        for away in (0, 1):
            with suspended(shard_pids(server)[away]):
                assert run_in_proportion() == {1 - away}
            eventually(lambda: run_in_proportion(1) == {0, 1})
            run_in_proportion()
        os.kill(shard_pids(server)[0], signal.SIGKILL)
        wait_until_up(server.address)
        eventually(lambda: run_in_proportion(1) == {0, 1})
        run_in_proportion()
        assert actor.possible_duplicates == 0


@pytest.mark.slow
def test_a_wait_on_the_ratio_says_that_a_shard_is_down(peers):
    addresses, start = peers
    for index in range(2):
        start(index, samples_per_insert=1, ratio_tolerance=4)
    with ar.Client(addresses[0], timeout=1) as client:
        client.insert({"x": np.arange(4)})
        client.sample(7)
        with pytest.raises(ar.ReplayTimeout, match=r"for actors.*not counting 1 of 3 shards"):
            client.sample(7)


@pytest.mark.slow
def test_an_idle_client_uses_a_restarted_shard_at_once(serve, tmp_path, caplog):
    server = serve(shards=2, data_dir=tmp_path)
    with (
        ar.Client(server.address) as watcher,
        ar.Client(server.address) as client,
        ar.Learner(server.address, batch_size=8, prefetch=0) as learner,
    ):
        client.insert({"x": np.arange(8)})
        watcher.info(), learner.sample()
        killed = shard_pids(server)[1]
        os.kill(killed, signal.SIGKILL)
        eventually(lambda: shard_pids(server)[1] != killed)
        wait_until_up(server.address)
        caplog.clear()
        assert [shard.up for shard in watcher.info().shards] == [True, True]
        for batch in (client.sample(8), learner.sample()):
            assert sorted(batch.x) == list(range(8))
    assert caplog.text.count("shard 1 restarted, and has 4 items") == 3
    assert "is down" not in caplog.text


@pytest.mark.slow
def test_a_new_client_with_every_address_starts_while_a_shard_is_suspended(serve):
    server = serve(shards=2)
    with ar.Client(server.address) as client:
        addresses = [shard.address for shard in client.info().shards]
    with ar.Client(addresses, timeout=4) as client:
        with suspended(shard_pids(server)[0]):
            assert set(shard_of(client.insert({"x": [1, 2]}))) == {1}
            assert set(client.sample(2).x) == {1, 2}
        eventually(lambda: 0 in shard_of(client.insert({"x": [1, 2]})))


@pytest.mark.slow
def test_a_client_at_the_connection_limit_is_told_of_it(address):
    with contextlib.closing(Tunnel(address)) as tunnel:
        with ar.Client(tunnel.address, timeout=1) as known:
            known.info()
            tunnel.is_hanging_up = True  # as gRPC does at its limit
            tunnel.cut()
            with pytest.raises(
                ar.Unavailable,
            ) as refusal:
                known.info()
            assert "tls" not in str(refusal.value).lower()
        with ar.Client(tunnel.address, timeout=1) as new:
            with pytest.raises(ar.Unavailable, match=r"limit of connections.*or.*uses TLS"):
                new.info()


@pytest.mark.parametrize(
    ("outages", "seconds"),
    [  # whether each was a ping's timeout, and when it began and ended
        ([(True, 0, 1)], 3),
        ([(True, 0, 1), (True, 60, 61), (True, 120, 121)], 3),
        ([(False, 0, 1), (True, 4, 5), (False, 6, 7)], 3),
        ([(True, 0, 1), (True, 5, 6)], 12),
        ([(True, 4 * n, 4 * n + 1) for n in range(9)], 48),
    ],
)
def test_only_timeouts_in_a_row_make_a_ping_wait_longer(outages, seconds):
    ping = PingTimeout()
    for is_timeout, began, ended in outages:
        ping.note_failure(is_timeout, began)
        ping.note_return(ended)
    assert ping.seconds == seconds


@pytest.mark.parametrize(("size_bytes", "seconds"), [(10_000, [3]), (1_000_000, [3, 12])])
def test_timeouts_with_little_on_the_way_leave_a_link_quick_to_notice_faults(size_bytes, seconds):
    dial = mock.Mock()
    link = Link(Place(Address("host", 1)), dial)
    for _ in range(2):
        link.note_transfer(size_bytes)
        link.note_down(PingTimedOut())
        link.note_return()
    assert [call.args[1] for call in dial.call_args_list] == seconds
