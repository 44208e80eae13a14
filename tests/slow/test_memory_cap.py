"""A service on default settings in a cgroup of 500 MiB, which the kernel kills if it takes more."""

import contextlib
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import apex_replay as ar
from support import ROOT, missing, running

pytestmark = pytest.mark.slow

CAP_BYTES = 500 << 20
CGROUPS = runpy.run_path(ROOT / "benchmarks/cgroups.py")
SERVICE = """
import json, sys
from apex_replay_server import Server
with Server(port=0, **json.loads(sys.argv[1])) as server:
    print(server.address, flush=True)
    for line in sys.stdin:
        server.configure(**json.loads(line))
        print("done", flush=True)
"""
NOISE = np.random.default_rng(0).integers(0, 256, (100, 40_000), np.uint8)


class Service:
    def __init__(self, process):
        self._process = process
        self.address = process.stdout.readline().strip()
        (self.shard,) = psutil.Process(process.pid).children()

    def configure(self, **options):
        print(json.dumps(options), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"


@contextlib.contextmanager
def capped(**options):
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(CGROUPS["capped_group"](CAP_BYTES))
        except OSError:
            missing("leave to make a memory cgroup")
        options = json.dumps({"capacity": "100M"} | options)
        command = CGROUPS["inside"](group, sys.executable, "-c", SERVICE, options)
        process = stack.enter_context(running(command, stdin=subprocess.PIPE))
        service = Service(process)
        try:
            yield service
            assert service.shard.is_running(), "the shard was killed"
        finally:
            process.communicate(timeout=60)
        for peak in group.glob("memory.max_usage_in_bytes"):
            print(f"peak: {int(peak.read_text()) / CAP_BYTES:.2f} of the cap")


def overfill(client, insert):
    """Until a third of the table has been pushed out."""
    for _ in range(2000):
        insert()
        if (info := client.info()).trimmed > info.size / 3:
            return info
    pytest.fail("the table never filled")


def small_steps(client):
    client.insert({"x": np.zeros(250_000, np.int32)}, episode=0)


def test_steps_in_short_runs():
    rows = {"x": np.zeros(65_536, np.int32)}
    with capped() as service, ar.Client(service.address) as client:
        info = overfill(client, lambda: client.insert(rows, episode=np.arange(65_536) % 4096))
        assert info.size > 1_000_000


def test_new_masses_for_a_full_table_and_three_shapes_of_whole_window():
    with capped() as service, ar.Client(service.address) as client:
        size = overfill(client, lambda: small_steps(client)).size
        service.configure(alpha=0.3)
        assert client.info().size == size > 4_000_000
        for length in (2, 3, 4):
            client.sample(8, window=ar.Sequence(length, whole=True))
        service.configure(sampler="rank")
        assert client.info().size > 300_000


def test_large_batches_and_params_beside_a_full_table():
    def learn(_):
        with ar.Learner(service.address, batch_size=500) as learner:
            return [len(learner.sample().key) for _ in range(6)]

    with capped() as service, ar.Client(service.address) as client:
        assert overfill(client, lambda: client.insert({"x": NOISE})).size_bytes > CAP_BYTES / 2
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(learn, range(4))) == [[500] * 6] * 4
            learning = pool.map(learn, range(4))
            for version in range(1, 5):
                client.publish({"w": np.full(60_000_000, version, np.uint8)})
                assert client.fetch_params().data["w"][-1] == version
                client.insert({"x": NOISE})
            assert len(list(learning)) == 4


def test_forty_tables():
    names = [f"t{i}" for i in range(40)]
    with capped(tables={name: {} for name in names}) as service, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(ar.Client(service.address, table=name)) for name in names]
        for _ in range(4):
            for index, client in enumerate(clients):
                client.insert({"x": NOISE} if index % 2 else {"x": np.zeros(80_000, np.int32)})
        assert all(client.info().trimmed for client in clients)


def test_max_bytes_holds_for_streams_that_come_a_row_at_a_time():
    rows = {"x": np.zeros(4096, np.int32)}
    with capped(max_bytes="100M") as service, ar.Client(service.address) as client:
        before = service.shard.memory_info().rss
        overfill(client, lambda: client.insert(rows, episode=np.arange(4096)))
        taken = service.shard.memory_info().rss - before
        print(f"{taken / 1e6:.0f} MB")
        assert taken < 140_000_000
