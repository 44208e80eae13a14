"""A signal to every process of a job, as a scheduler sends it, leaves the shards to the parent."""

import os
import subprocess
import sys

import psutil
import pytest

import apex_replay as ar
from apex_replay_server import verify
from apex_replay_server.config.handshake import JOB_SIGNALS
from support import running, shard_pids

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")


def test_a_shard_ignores_them_from_its_very_start(serve, monkeypatch):
    def start_and_signal(*arguments, start=subprocess.Popen, **options):
        process = start(*arguments, **options)
        for number in JOB_SIGNALS:
            process.send_signal(number)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_signal)
    server = serve()
    pids = shard_pids(server)
    with ar.Client(server.address) as client:
        client.insert({"x": [1, 2, 3]})
        for number in JOB_SIGNALS:
            os.kill(pids[0], number)
        assert [client.info().size for _ in range(20)] == [3] * 20
    assert shard_pids(server) == pids


@pytest.mark.slow
def test_a_job_that_is_told_to_stop_can_still_take_a_snapshot(tmp_path):
    script = """if True:
        import signal, sys, time, numpy as np, apex_replay as ar
        from apex_replay_server import Server
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        with Server(port=0, shards=2) as server, ar.Client(server.address) as client:
            for start in range(0, 30_000, 1000):
                client.insert({"id": np.arange(start, start + 1000)})
            print("training", flush=True)
            while not told:
                time.sleep(0.01)
            time.sleep(0.5)  # the rest of a training step, in which a shard could have stopped
            client.snapshot(sys.argv[1])
    """
    with running([sys.executable, "-c", script, tmp_path / "snapshot"]) as job:
        assert job.stdout.readline() == "training\n"
        shards = psutil.Process(job.pid).children()
        for process in [*shards, job]:
            process.terminate()
        assert (job.communicate(timeout=60)[1], job.returncode) == ("", 0)
    assert (len(shards), any(shard.is_running() for shard in shards)) == (2, False)
    assert verify(tmp_path / "snapshot").items == {"replay": 30_000}
