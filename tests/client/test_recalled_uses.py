"""Under max_uses, a stop or another process's snapshot counts only the batches handed out."""

from collections import Counter

import numpy as np
import pytest

import apex_replay as ar
from support import eventually, run_command

pytestmark = pytest.mark.slow

ITEMS = 60


def fill(address):
    with ar.Client(address) as client:
        for start in range(0, ITEMS, 10):
            client.insert({"id": np.arange(start, start + 10)})


def take_one_and_prefetch(learner, address):
    used = learner.sample().id.tolist()
    with ar.Client(address) as client:
        eventually(lambda: client.info().sampled >= 4 * len(used))
    return used


def assert_rest_is_there(address, used):
    with ar.Client(address, timeout=5) as client:
        rest = client.sample(2 * ITEMS - len(used)).id.tolist()
        assert Counter(used + rest) == dict.fromkeys(range(ITEMS), 2)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_snapshot_by_another_process(serve, tmp_path, shards):
    address = serve(shards=shards, max_uses=2).address
    fill(address)
    with ar.Learner(address, batch_size=8, prefetch=4) as learner:
        used = take_one_and_prefetch(learner, address)
        assert run_command("snapshot", address, str(tmp_path / "copy")).returncode == 0
        later = learner.sample().id.tolist()
    assert_rest_is_there(address, used + later)
    assert_rest_is_there(serve(restore=tmp_path / "copy").address, used)


def test_a_stop(serve, tmp_path):
    server = serve(shards=2, max_uses=2, data_dir=tmp_path)
    fill(server.address)
    with ar.Learner(server.address, batch_size=8, prefetch=4) as learner:
        used = take_one_and_prefetch(learner, server.address)
        server.close()
    assert_rest_is_there(serve(shards=2, data_dir=tmp_path).address, used)
