"""A learner's requests on its streams: long answers, and two requests that fail together."""

import threading

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._sampling import prefetch
from apex_replay._sampling.round_calls import RoundCalls
from support import eventually


def test_an_answer_of_several_responses_is_not_taken_for_the_next(client, address, monkeypatch):
    monkeypatch.setattr("apex_replay._connection.draw_streams._MAX_STREAMED_BYTES", 1 << 30)
    rows = np.random.default_rng(0).random((16, 1 << 15))  # 4 MiB, where a response holds 2
    keys = client.insert({"id": np.arange(16), "row": rows})
    with ar.Learner(address, batch_size=16, prefetch=0, shared_memory=False) as learner:
        for size in (16, 1, 16, 16):
            batch = learner.sample(size)
            assert (batch.key == keys[batch.id]).all()
            assert (batch.row == rows[batch.id]).all()


def test_two_requests_that_fail_together_raise_once(client, address, monkeypatch):
    keys = client.insert({"id": np.arange(9)})
    both_asked, has_raised, failed = threading.Barrier(2), threading.Event(), []

    def fail(_):
        if both_asked.wait(20):
            has_raised.wait(20)
        failed.append(True)
        raise ar.InvalidInput("refused")

    monkeypatch.setattr(prefetch, "_MIN_AHEAD", prefetch._OVERLAP_AHEAD)
    with ar.Learner(address, batch_size=4) as learner:
        with monkeypatch.context() as patch:
            patch.setattr(RoundCalls, "read_heads", fail)
            with pytest.raises(ar.InvalidInput, match="refused"):
                learner.sample()
            has_raised.set()
            eventually(lambda: len(failed) == 2 and not learner._prefetcher._in_round)
        learner.update(keys, np.full(9, 2))
        learner.flush()
        assert client.info().mass == 18
