"""A link so slow that a ping's answer waits for seconds behind the data."""

import contextlib

import numpy as np
import pytest

import apex_replay as ar
from tunnel import Tunnel

pytestmark = pytest.mark.slow
ROWS = np.random.default_rng(0).integers(0, 256, (100, 50_000), np.uint8)  # 5 MB of noise


@pytest.fixture
def tunnel(address):
    with contextlib.closing(Tunnel(address)) as tunnel:
        tunnel.bytes_per_s = 1_250_000
        yield tunnel


def test_a_learner_gets_its_batches(client, tunnel):
    client.insert({"id": np.arange(100), "row": ROWS})
    with ar.Learner(tunnel.address, batch_size=100, shared_memory=False) as learner:
        for _ in range(3):
            batch = learner.sample()
            np.testing.assert_array_equal(batch.row, ROWS[batch.id])


def test_a_writer_sends_an_item_that_takes_longer_than_a_ping_may(client, tunnel):
    item = np.concatenate([ROWS, ~ROWS[:50]])[None]
    with ar.Client(tunnel.address) as writer:
        keys = writer.insert({"item": item})
    np.testing.assert_array_equal(client.get(keys)["item"], item)
    assert client.info().inserted == 1
