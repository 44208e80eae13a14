"""Several shards: finding them, and going on when one is away."""

import contextlib
import os
import signal

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote import discovery
from support import contents, eventually, free_port, shard_of, shard_pids
from tunnel import Tunnel
from waiting import assert_times_out


@pytest.mark.slow
def test_a_peer_is_kept_by_its_own_address_rather_than_a_shared_name(peers):
    addresses, start = peers
    for index in range(3):
        start(index)
    with ar.Client(addresses[1].replace("127.0.0.1", "localhost")) as client:
        assert [shard.address for shard in client.info().shards] == addresses


def add_items(actor, ids):
    for id_ in ids:
        actor.add(id_, 0, 0, id_, True)
    actor.flush()


@pytest.mark.slow
def test_peers_make_one_table_that_goes_on_without_a_shard(peers, caplog):
    addresses, start = peers
    servers = [start(index) for index in range(3)]
    with (
        ar.Client(addresses[1]) as client,
        ar.Actor(addresses[2]) as actor,
        ar.Learner(addresses[0], batch_size=60, prefetch=0, normalize="none", beta=1) as learner,
    ):
        for id_ in range(6):
            add_items(actor, [id_])
        first = learner.sample()
        assert sorted(first.obs) == sorted(list(range(6)) * 10)

        servers[0].close()
        batch = learner.sample()
        assert set(shard_of(batch.key)) == {1, 2}
        assert (set(batch.probability), set(batch.weight)) == ({1 / 4}, {1})
        learner.update(first, np.ones(60))
        assert_times_out(learner, learner.flush, "20 priority updates were dropped", ar.Unavailable)
        assert learner.dropped_updates == 20
        for id_ in range(6, 10):
            add_items(actor, [id_])
        assert [(s.up, s.size) for s in client.info().shards] == [(False, 0), (True, 4), (True, 4)]
        assert actor.possible_duplicates == 0

        start(0)
        eventually(lambda: add_items(actor, [99]) or client.info().shards[0].size)
        eventually(lambda: 0 in shard_of(learner.sample().key))
    assert "shard 0 is down" in caplog.text
    assert "shard 0 restarted" in caplog.text


def test_shards_that_disagree_are_refused_by_name(peers):
    addresses, start = peers
    start(0), start(1, alpha=0.5)
    with ar.Client(addresses[0]) as client:
        with pytest.raises(ar.InvalidInput, match=r"disagree on alpha: shard 1 at .* has 0.5"):
            client.info()


def test_a_port_that_is_not_published_is_named(serve):
    with ar.Client(serve(shards=2).address) as direct:
        inner = [shard.address for shard in direct.info().shards]
    first = Tunnel(inner[0])
    port = int(first.address.split(":")[1]) + 1
    with contextlib.closing(first), ar.Client(first.address) as client:
        assert_times_out(
            client,
            lambda: client.insert({"x": [1, 2]}),
            f"shard 1 of 2.*publish port {port}",
            ar.Unavailable,
        )
        assert [shard.up for shard in client.info().shards] == [True, False]
        with ar.Client([inner[1], first.address]) as listed:
            assert sorted(shard_of(listed.insert({"x": [1, 2]}))) == [0, 1]


@pytest.mark.slow
def test_one_slow_shard_does_not_starve_a_learner(serve):
    with ar.Client(serve(shards=2).address) as direct:
        direct.insert({"x": [1, 2]})
        near, far = (shard.address for shard in direct.info().shards)
    with contextlib.closing(Tunnel(far)) as tunnel:
        tunnel.delay_s = 0.15
        with ar.Learner([near, tunnel.address], batch_size=2, timeout=20) as learner:
            assert sorted(learner.sample().x) == [1, 2]


@pytest.mark.slow
def test_a_client_that_only_watches_follows_a_restart_of_the_whole_service(serve):
    first = serve(shards=2)
    with ar.Client(first.address) as client:
        client.info()
        first.close()
        serve(shards=2, port=first.address.split(":")[1], capacity=50)
        eventually(lambda: [shard.up for shard in client.info().shards] == [True, True])
        assert client.info().capacity == 50


def test_a_shard_of_another_service_is_refused(serve, shared_sharded_server):
    ours, theirs = ar.Client(shared_sharded_server.address), ar.Client(serve(shards=3).address)
    with ours, theirs:
        mixed = [shard.address for shard in (ours.info().shards[0], *theirs.info().shards[1:])]
    with ar.Client(mixed) as client, pytest.raises(ar.InvalidInput, match="of another service"):
        client.info()


def test_an_insert_whose_acknowledgement_is_lost_is_stored_once(client, address):
    with contextlib.closing(Tunnel(address)) as tunnel, ar.Actor(tunnel.address) as actor:
        add_items(actor, [0])
        tunnel.is_losing_answers = True
        actor.add(1, 0, 0, 1, True)
        eventually(lambda: client.info().size == 2)
        tunnel.cut()
        add_items(actor, [2])
    assert contents(address).data["obs"].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_shard_that_is_killed_is_restarted_empty(serve):
    server = serve()
    with ar.Client(server.address) as client:
        old = client.insert({"x": [1, 2]})
        os.kill(shard_pids(server)[0], signal.SIGKILL)
        assert client.update(old, [1, 1]) == 0
        assert client.insert({"x": [3]})[0] > old.max()
        assert client.sample(2).x.tolist() == [3, 3]


@pytest.mark.slow
def test_a_frozen_shard_is_a_timeout_and_the_client_stays_usable(serve):
    server = serve()
    with ar.Client(server.address) as client:
        client.insert({"x": [1]})
        os.kill(shard_pids(server)[0], signal.SIGSTOP)
        try:
            for call in (client.info, lambda: client.sample(1), lambda: client.insert({"x": [2]})):
                assert_times_out(client, call, "waiting for")
        finally:
            os.kill(shard_pids(server)[0], signal.SIGCONT)
        assert client.get(client.insert({"x": [3]}))["x"].tolist() == [3]


@pytest.mark.slow
def test_a_full_queue_refuses_the_step_and_loses_none(serve):
    port, taken = free_port(), 0
    with ar.Actor(f"127.0.0.1:{port}", n_step=1, timeout=0.5) as actor:
        with pytest.raises(ar.Unavailable, match="items not acknowledged"):  # noqa: PT012
            while taken < 100_000:
                actor.add(taken, 0, 0, taken + 1, False)
                taken += 1
        with ar.Client(serve(port=port).address) as client:
            eventually(lambda: client.info().size > taken - 5000)
        actor._guard.timeout_s = 60
        actor.add(taken, 0, 0, taken + 1, False)
    assert contents(f"127.0.0.1:{port}").data["obs"].tolist() == list(range(taken + 1))


@pytest.mark.parametrize("call", ["info", "clear", "fetch_params"])
def test_a_service_of_an_earlier_release_is_refused(address, monkeypatch, call):
    monkeypatch.setattr(discovery, "VERSION", "0.10.0")
    refusal = f"runs apex-replay {ar.__version__}, which is older than this client's 0.10.0"
    with ar.Client(address) as client, pytest.raises(ar.InvalidInput, match=refusal):
        getattr(client, call)()


def test_a_service_of_a_later_release_is_accepted(address, monkeypatch):
    monkeypatch.setattr(discovery, "VERSION", "0.2.9")
    with ar.Client(address) as client:
        assert client.info().size == 0
