"""What learners and actors that keep running see of a service that is restored."""

import numpy as np
import pytest

import apex_replay as ar
from support import eventually, free_port

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("shards", "had_params"), [(1, True), (2, True), (1, False)])
def test_params_from_after_the_snapshot_do_not_come_back(serve, tmp_path, shards, had_params):
    port = free_port()
    server = serve(port=port, shards=shards)
    address = server.address
    with ar.Client(address) as client, ar.Learner(address) as learner, ar.Actor(address) as actor:
        client.insert({"id": np.arange(4)})
        if had_params:
            learner.publish([1], step=1)
        client.snapshot(tmp_path / "snapshot")
        learner.publish([2], step=2)
        lost = eventually(lambda: (got := actor.poll_params()) and got.step == 2 and got)
        server.close()
        serve(port=port, shards=shards, restore=tmp_path / "snapshot")
        learner.sample()
        # It has found that the service restarted, and has decided not to send them again.
        eventually(lambda: learner._backend.params._kept is None)
        if had_params:
            for params in (actor.wait_for_params(), client.fetch_params(lost.version)):
                assert (params.step, params.data) == (1, [1])
        else:
            assert client.fetch_params() is None
        learner.publish([3], step=3)
        eventually(lambda: (got := actor.poll_params()) and got.step == 3)


@pytest.mark.parametrize("reader", ["Learner", "Client"])
def test_a_queue_goes_on_after_the_last_batch_that_was_handed_out(serve, tmp_path, reader):
    address = serve(sampler="fifo").address
    with ar.Client(address) as client, ar.Learner(address, batch_size=4, prefetch=5) as learner:
        client.insert({"id": np.arange(100)})
        for _ in range(3):
            learner.sample() if reader == "Learner" else client.sample(4)
        if reader == "Learner":
            eventually(lambda: client.info().size == 100 - 8 * 4)
        last = learner.sample() if reader == "Learner" else client.sample(4)
        client.snapshot(tmp_path / "snapshot")
    assert last.id.tolist() == [12, 13, 14, 15]
    with ar.Client(serve(restore=tmp_path / "snapshot").address, timeout=20) as client:
        assert client.sample(84).id.tolist() == [*range(16, 100)]
