"""RayServer on a real Ray cluster of three nodes, each with a loopback address of its own.

test_ray.py runs this file where Ray is installed, in a network namespace with only loopback.
"""

import contextlib
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import apex_replay as ar
import main_job
from apex_replay_server.config.memory_limit import memory_limit_bytes
from apex_replay_server.ray import RayServer
from pages import RELEASED, script_of

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
NODE = {"num_cpus": 2, "resources": {"TPU": 0}}
EXAMPLE = Path(__file__).parents[2] / "examples/ray_cartpole.py"


def eventually(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # Ray asks the clouds' metadata services who it is, whatever its settings.
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    cluster = Cluster()
    quick = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
    cluster.add_node(
        node_ip_address=HOSTS[0], include_dashboard=False, _system_config=quick, **NODE
    )
    cluster.add_node(node_ip_address=HOSTS[1], **NODE)
    cluster.add_node(node_ip_address=HOSTS[2], num_cpus=2, resources={"TPU": 0, "large": 2})
    ray.init(address=cluster.address, _node_ip_address=HOSTS[0])
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    eventually(lambda: not shard_processes())
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def shard_processes():
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "apex_replay_server.rpc.main" in " ".join(process.info["cmdline"] or ())
    ]


def process_on(address):
    port = int(address.rpartition(":")[2])
    listening = (c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN)
    pid = next((c.pid for c in listening if c.laddr.port == port), None)
    with contextlib.suppress(psutil.NoSuchProcess):  # one that was killed may have just ended
        return pid and psutil.Process(pid)
    return None


def shards_up(client):
    return [shard.up for shard in client.info().shards]


def fill(client):
    """Items on every shard, by their keys."""
    keys = [client.insert({"x": np.arange(first, first + 50)}) for first in range(0, 300, 50)]
    assert min(shard.size for shard in client.info().shards) > 0
    return np.concatenate(keys)


def test_shards_are_spread_over_the_nodes_and_serve_a_ray_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("replay.toml").write_text('capacity = "30k"')
    with RayServer(shards=3, config="replay.toml", http_port=8080) as server:
        assert server.address == "127.0.0.2:50051,127.0.0.3:50052,127.0.0.4:50053"
        eventually(lambda: ray.available_resources()["CPU"] == 3)
        job = ray.remote(runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}})
        ray.get(job(main_job.main).remote(server.address))
        with ar.Client("127.0.0.3:50052") as client:
            info = client.info()
        page = http.client.HTTPConnection(HOSTS[2], 8082, timeout=20)
        page.request("GET", "/metrics")
        assert b'apex_replay_size_items{shard="2"' in page.getresponse().read()
    assert (info.size, info.capacity) == (1000, 30_000)
    assert ",".join(shard.address for shard in info.shards) == server.address
    assert min(shard.size for shard in info.shards) > 0


def test_a_shard_returns_after_the_loss_of_its_process_its_actor_or_its_node(cluster, tmp_path):
    options = {"shards": 3, "port": 0, "data_dir": tmp_path}
    with RayServer(**options) as server, ar.Client(server.address) as client:
        address = server.address.split(",")[1]
        keys = fill(client)

        def assert_back(lost):
            eventually(lambda: process_on(address) not in (None, lost))
            eventually(lambda: all(shards_up(client)))
            assert client.get(keys)["x"].tolist() == list(range(300))

        (lost := process_on(address)).kill()
        assert_back(lost)

        lost = process_on(address)
        actor = lost.parent()
        assert actor.cmdline()[0].startswith("ray::")
        actor.kill()
        assert_back(lost)

        lost = process_on(address)
        node = next(node for node in cluster.worker_nodes if node.node_ip_address == HOSTS[1])
        cluster.remove_node(node, allow_graceful=False)
        eventually(lambda: shards_up(client) == [True, False, True])
        assert len(client.sample(64).key) == 64
        cluster.add_node(node_ip_address=HOSTS[1], **NODE)
        assert_back(lost)
        client.update(keys, np.full(300, 7.0))

    # Only a clean stop is sure to keep the latest priorities.
    with RayServer(**options) as server, ar.Client(server.address) as client:
        assert client.info().size == 300
        assert client.sample(64).priority == pytest.approx(7.0)


@contextlib.contextmanager
def more_endless_tasks_than_cpus():
    tasks = [ray.remote(lambda: time.sleep(600)).remote() for _ in range(10)]
    try:
        eventually(lambda: not ray.available_resources().get("CPU"))
        yield
    finally:
        for task in tasks:
            ray.cancel(task, force=True)


def test_a_shard_returns_though_queued_tasks_take_every_cpu_that_comes_free(cluster):
    with RayServer(shards=3, port=0) as server, more_endless_tasks_than_cpus():
        address = server.address.split(",")[1]
        lost = process_on(address)
        lost.parent().kill()
        eventually(lambda: process_on(address) not in (None, lost))

        lost = process_on(address)
        node = next(node for node in cluster.worker_nodes if node.node_ip_address == HOSTS[1])
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(node_ip_address=HOSTS[1], **NODE)
        eventually(lambda: process_on(address) not in (None, lost))
        with ar.Client(server.address) as client:
            eventually(lambda: all(shards_up(client)))


def plan_of(server):
    plan = server._shards[0].__ray_call__.remote(lambda actor: actor._server._shards[0].plan)
    return ray.get(plan)


def test_the_tables_keep_within_the_memory_that_is_reserved():
    free = ray.cluster_resources()["memory"]
    with RayServer(port=0, resources={"memory": 600e6}) as server:
        eventually(lambda: ray.available_resources()["memory"] == free - 600e6)
        noise = np.random.default_rng(0).random((1000, 1000))
        with ar.Client(server.address) as client:
            for round_ in range(100):  # 800 MB
                client.insert({"x": noise + round_})
            info = client.info()
        assert info.inserted == 100_000
        assert info.size_bytes > 100e6
        actors = [*server._shards, *server._reservations]
        pids = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors])
        actors_bytes = sum(psutil.Process(pid).memory_full_info().uss for pid in pids)
        assert info.shards[0].resident_bytes + actors_bytes < 600e6


def test_too_large_a_max_bytes_is_warned_of(caplog):
    tables = {"large": {"max_bytes": "1G"}, "other": {}}
    with RayServer(port=0, resources={"memory": 500e6}, tables=tables) as server:
        assert plan_of(server).tables["large"].max_bytes == 10**9
        assert plan_of(server).tables["other"].max_bytes > 10e6
    assert "max_bytes gives each shard 1,000,000,000 B" in caplog.text


def test_a_ray_actor_that_is_killed_leaves_no_shard_and_nothing_reserved():
    @ray.remote(num_cpus=0)
    class Owner:
        def start(self):
            self.server = RayServer(port=0)
            return self.server.address

    owner = Owner.remote()
    shard = process_on(ray.get(owner.start.remote()))
    eventually(lambda: ray.available_resources()["CPU"] == 5)
    ray.kill(owner)
    eventually(lambda: shard not in shard_processes())
    eventually(lambda: ray.available_resources()["CPU"] == 6)


def test_resources_choose_the_node_whose_memory_its_shards_share(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("token").write_text("secret")
    with RayServer(shards=2, port=0, resources={"large": 1}, token_file="token") as server:
        assert re.fullmatch(r"127\.0\.0\.4:\d+,127\.0\.0\.4:\d+", server.address)
        with ar.Client(server.address) as client, pytest.raises(ar.AccessDenied):
            client.info()
        with ar.Client(server.address, token="secret") as client:
            assert shards_up(client) == [True, True]
        assert 0.25 < plan_of(server).tables["replay"].max_bytes / memory_limit_bytes() < 0.4
        assert {name: t.given for name, t in plan_of(server).tables.items()} == {"replay": ()}
        assert [name for name in dir(server) if name[0] != "_"] == ["address", "close"]


def test_the_shards_take_the_drivers_token_and_their_own_stored_options(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_REPLAY_TOKEN", "secret")
    options = {"shards": 2, "port": 0, "host": "0.0.0.0", "data_dir": tmp_path}
    RayServer(sampler="uniform", min_size=5, **options).close()
    with RayServer(min_size=None, **options) as server:
        with ar.Client(server.address) as client:
            info = client.info()
        assert (info.options["sampler"], info.min_size) == ("uniform", 1)
        with ar.Client(server.address, token="wrong") as client, pytest.raises(ar.AccessDenied):
            client.info()

    # As if Ray had chosen a node that did not have this shard before.
    shutil.rmtree(tmp_path / "shard-1-of-2")
    (tmp_path / "has-shard-1-of-2").unlink()
    with pytest.raises(ar.InvalidInput, match=r"the node of shard 1, .* has no shard-1-of-2"):
        RayServer(**options)
    RayServer(salvage=True, **options).close()


def test_a_failed_last_save_is_raised(tmp_path):
    server = RayServer(port=0, data_dir=tmp_path)
    with ar.Client(server.address) as client:
        keys = fill(client)
        (tmp_path / "shard-0-of-1").rename(tmp_path / "moved")
        client.update(keys, np.ones(300))
    with pytest.raises(ar.Unavailable, match=r"^shard 0 on .*: the last save failed"):
        server.close()


def test_a_cluster_with_no_room_is_refused_with_what_it_has():
    with pytest.raises(ar.Unavailable, match=r"no room for 7 shards .* has \{'CPU': 6.0\} free"):
        RayServer(shards=7, timeout=1)


def test_a_shard_that_cannot_start_is_named_and_the_others_stop():
    with socket.create_server((HOSTS[2], 50053)):
        with pytest.raises(ar.Unavailable, match=r"^shard 2 on 127.0.0.4:50053: cannot listen"):
            RayServer(shards=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capcity": 5}, "'capcity' is not an option"),
        ({"shards": 2, "capacity": 1}, "too few for 2 shards"),
        ({"peers": "a,b", "shard_index": 0}, "give only shards"),
        ({"resources": {"CPU": 0}}, "amounts above 0"),
        ({"http_port": 0}, "give a number"),
        ({"resources": 2}, "amounts above 0"),
        ({"timeout": "soon"}, "timeout is 'soon'"),
        ({"resources": {"memory": 8}}, "memory is 8, but is in bytes"),
        ({"token_file": "/absent"}, "shard 0 on .*cannot read the token file"),
        ({"host": "0.0.0.0"}, "^host is '0.0.0.0', but the service has neither a token"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ar.InvalidInput, match=message):
        RayServer(**options)


@contextlib.contextmanager
def driver(cluster, monkeypatch, *arguments):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


def test_no_shard_outlives_a_driver_that_is_killed(cluster, monkeypatch):
    code = (
        "from apex_replay_server.ray import RayServer; import time; "
        "server = RayServer(port=0); print(server.address, flush=True); time.sleep(600)"
    )
    with driver(cluster, monkeypatch, "-c", code) as job:
        shard = process_on(job.stdout.readline())
        assert shard in shard_processes()
    eventually(lambda: shard not in shard_processes())


def test_the_code_of_the_manual(cluster, monkeypatch):
    with driver(cluster, monkeypatch, "-c", script_of("docs/cluster.md")) as job:
        output, _ = job.communicate()
    assert job.returncode == 0, output
    assert re.search(r"^127\.0\.0\.\d:\d+,127\.0\.0\.\d:\d+ 0$", output, re.MULTILINE)


def test_the_code_of_the_released_manual_after_its_upgrade_step(cluster, monkeypatch):
    script = script_of(RELEASED / "cluster.md").replace("RayServer(", "RayServer(no_auth=True, ")
    with driver(cluster, monkeypatch, "-c", script) as job:
        output, _ = job.communicate()
    assert job.returncode == 0, output


def test_the_example_learns(cluster, monkeypatch):
    with driver(cluster, monkeypatch, EXAMPLE) as job:
        output, _ = job.communicate()
    assert job.returncode == 0, output
    assert int(re.findall(r"return (\d+)", output)[-1]) >= 150
    assert len(set(re.findall(r"(127\.0\.0\.\d):", output))) == 2
