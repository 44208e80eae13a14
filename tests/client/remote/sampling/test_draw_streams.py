"""A learner's requests on its streams: long answers, ends, and two that fail together."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote import grpc_draws as grpc_draws
from apex_replay._remote.grpc_draws import DirectCall, PublicCall
from apex_replay._remote.sampling import depth
from apex_replay._remote.sampling.draw_calls import DrawCalls
from apex_replay_core import names
from apex_replay_proto.v1 import replay_pb2 as pb
from support import eventually

DRAW = f"/{names.SERVICE}/Draw"


@pytest.fixture(params=[DirectCall, PublicCall])
def call(request, address):
    with grpc.insecure_channel(address) as channel:
        call = request.param(channel, DRAW, None)
        yield call
        call.close()
        assert call.is_freed()


def test_a_call_stays_open_while_unused(client, call):
    client.insert({"id": np.arange(3)})
    for _ in range(3):
        call.send(pb.SampleRequest(counts=[2]).SerializeToString())
        assert len(pb.SampleResponse.FromString(call.receive()).keys) == 2 * 8
        time.sleep(2 * grpc_draws._RECENT_S)
        assert not call.has_ended()


def test_a_call_that_has_ended_says_why_each_time(call):
    for _ in range(3):
        call.send(pb.SampleRequest(table="other").SerializeToString())
        with pytest.raises(grpc.RpcError) as raised:
            call.receive()
        assert raised.value.code() == grpc.StatusCode.NOT_FOUND
        assert "'other'" in raised.value.details()
        assert call.has_ended()


def test_closing_a_call_wakes_the_thread_that_waits_on_it(call):
    threading.Timer(0.05, call.close).start()
    with pytest.raises(grpc.RpcError) as raised:
        call.receive()
    assert raised.value.code() == grpc.StatusCode.CANCELLED


def test_the_pinned_and_the_installed_grpcio_are_tested_ones():
    constraints = (Path(__file__).parents[4] / "constraints.txt").read_text()
    assert re.search(r"^grpcio==(\d+\.\d+)", constraints, re.M)[1] in grpc_draws.TESTED_GRPCIO
    assert DirectCall.is_usable(), f"grpcio {grpc.__version__} is not in TESTED_GRPCIO"


@pytest.mark.parametrize("version", ["1.79.0", "1.8.0", "1.860.0", "2.0.0"])
def test_with_an_untested_grpcio_a_learner_keeps_out_of_its_private_layer(
    client, address, monkeypatch, version
):
    keys = client.insert({"id": np.arange(9)})
    monkeypatch.setattr(grpc, "__version__", version)
    monkeypatch.setattr(grpc_draws, "importlib", None)
    threads = set(threading.enumerate())
    with ar.Learner(address, batch_size=9, prefetch=0) as learner:
        for _ in range(3):
            assert sorted(learner.sample().key) == sorted(keys)
    eventually(lambda: threads.issuperset(threading.enumerate()))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_with_grpcios_fork_support_a_learner_does_not_hold_up_a_forked_child(client, address):
    client.insert({"id": np.arange(9)})
    script = f"""if True:
        import os, psutil, apex_replay as ar
        with ar.Learner({address!r}, batch_size=9, prefetch=0) as learner:
            learner.sample()
            if not (pid := os.fork()):
                os._exit(0)
            try:
                assert psutil.Process(pid).wait(20) == 0
            except psutil.TimeoutExpired:
                os.kill(pid, 9)
                raise
    """
    environment = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=60)


def test_an_answer_of_several_responses_is_not_taken_for_the_next(client, address):
    rows = np.random.default_rng(0).random((16, 1 << 15))  # 4 MiB, where a response holds 2
    keys = client.insert({"id": np.arange(16), "row": rows})
    with ar.Learner(address, batch_size=16, prefetch=0, shared_memory=False) as learner:
        for size in (16, 1, 16, 16):
            batch = learner.sample(size)
            assert (batch.key == keys[batch.id]).all()
            assert (batch.row == rows[batch.id]).all()


def test_requests_that_fail_together_raise_once(client, address, monkeypatch):
    keys = client.insert({"id": np.arange(9)})
    asked = []
    has_raised = threading.Event()

    def fail(calls):
        asked.append(calls)
        if calls is asked[0]:
            eventually(lambda: len(asked) > 1)
        else:
            has_raised.wait(20)
        raise ar.InvalidInput("refused")

    monkeypatch.setattr(depth, "MIN_AHEAD", depth._OVERLAP_AHEAD)
    with ar.Learner(address, batch_size=4) as learner:
        with monkeypatch.context() as patch:
            patch.setattr(DrawCalls, "read_heads", fail)
            with pytest.raises(ar.InvalidInput, match="refused"):
                learner.sample()
            has_raised.set()
            eventually(lambda: not learner._feed._prefetcher.requests)
        learner.update(keys, np.full(9, 2))
        learner.flush()
        assert client.info().mass == 18
