"""Clients that are running when their service comes back with another number of shards."""

import contextlib

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.steps import Extent
from apex_replay_server import reshard
from apex_replay_server.supervisor import ports
from support import add_counting, contents, eventually, rows, sealing_every, shard_of
from tunnel import Tunnel

pytestmark = pytest.mark.slow
PLAIN = {"alpha": 1, "epsilon": 0}


@pytest.mark.parametrize("found_by", ["port", "rendezvous"])
def test_actors_learners_and_idle_clients_carry_on(serve, tmp_path, found_by):
    where = {"port": ports.find_free("127.0.0.1", 3)}
    if found_by == "rendezvous":
        where = {"rendezvous": tmp_path / "service", "host": "127.0.0.1"}
    tables = {"replay": PLAIN, "other": PLAIN}
    server = serve(shards=2, tables=tables, **where)
    address = server.address
    with contextlib.ExitStack() as stack:

        def make(kind, **options):
            return stack.enter_context(kind(address, timeout=60, **options))

        stack.enter_context(sealing_every(7))
        client, idle, other = make(ar.Client), make(ar.Client), make(ar.Client, table="other")
        late = make(ar.Client)
        actor = make(ar.StepActor)
        learner = make(ar.Learner, batch_size=32)
        mixed = make(ar.Learner, batch_size=12, table={"replay": 0.5, "other": 0.5})
        steps = 0
        for shards in (3, 1):
            add_counting(actor, 200, start=steps, episode=30)
            actor.flush()
            other.insert(rows(contents(address).data, slice(12)), episode=0)
            old = contents(address).keys
            learner.sample(), idle.info(), late.info()
            mix = mixed.sample()
            client.snapshot(tmp_path / f"before-{shards}")
            server.close()
            add_counting(actor, 20, start=steps + 200, episode=30)
            learner.update(old, np.full(len(old), 99.0))
            server = serve(shards=shards, restore=tmp_path / f"before-{shards}", **where)

            mixed.update(mix, np.full(12, 99.0))
            mixed.flush()
            for _ in range(70):  # more than it draws ahead
                assert mixed.sample().table.sum() == 6
            # The first call of each knows only the old shards, and must reach all of the new.
            assert other.expire("obs", 10**6) == 12
            assert idle.update(old, np.full(len(old), 99.0)) == idle.delete(old) == 0
            with pytest.raises(ar.InvalidInput, match="gone"):
                idle.get(old[-1:])
            # New shards come up one by one, and an episode stays on the one that it began on.
            eventually(lambda: len(actor._backend.view.live()) == shards)  # noqa: B023
            add_counting(actor, 200, start=steps + 220, episode=30)
            steps += 420
            actor.flush()
            learner.update(old, np.full(len(old), 99.0))
            learner.flush()
            found = contents(address)
            assert sorted(found.data["obs"]) == list(range(steps))
            assert set(shard_of(found.keys[found.data["obs"] >= steps - 200])) == {*range(shards)}
            assert set(found.priorities) == {1}
            assert late.update(found.keys, found.priorities) == steps
            eventually(lambda: np.isin(learner.sample().key, found.keys).all())  # noqa: B023
            eventually(lambda: set(shard_of(learner.sample().key)) == {*range(shards)})  # noqa: B023
            assert (learner.dropped_updates, actor.possible_duplicates) == (0, 0)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_block_whose_acknowledgement_was_lost_is_stored_once(serve, tmp_path, shards):
    port = ports.find_free("127.0.0.1", 2)
    server = serve(port=port, data_dir=tmp_path / "old")
    with contextlib.closing(Tunnel(server.address)) as tunnel:
        both = [tunnel.address, f"127.0.0.1:{port + 1}"][:shards]
        with sealing_every(1), ar.Actor(both, n_step=1, timeout=20) as actor:
            add_counting(actor, 1, episode=1)
            actor.flush()
            tunnel.is_losing_answers = True
            add_counting(actor, 1, start=1, episode=1)
            # The check of resets would hold this step for about as long as a ping may take.
            assert actor._sender.seal_if_free(Extent.FLUSH, 20)
            with ar.Client(server.address) as client:
                eventually(lambda: client.info().size == 2)
            tunnel.is_hanging_up = True
            server._stop()  # as in another process, where `close` would not wait for the actor
            reshard(tmp_path / "old", tmp_path / "new", shards)
            tunnel.cut()
            serve(port=port, shards=shards, data_dir=tmp_path / "new")
            tunnel.is_hanging_up = False
            add_counting(actor, 1, start=2, episode=1)
    assert sorted(contents(server.address).data["obs"]) == [0, 1, 2]
