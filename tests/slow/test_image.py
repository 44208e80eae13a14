"""Builds docker/Dockerfile and uses the image from the host, over ports published on loopback."""

import contextlib
import json
import secrets
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server.supervisor.ports import find_free
from building import MAIN_JOB, copy_sources, need, run
from support import assert_same, contents, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOKEN = secrets.token_hex(16)


@pytest.fixture
def start(engine, image, monkeypatch):
    """Starts containers with a token, which this process's clients have too."""
    monkeypatch.setenv("APEX_REPLAY_TOKEN", TOKEN)
    with contextlib.ExitStack() as stack:

        def start(*flags, command=(), token=TOKEN):
            flags = [f"--env=APEX_REPLAY_TOKEN={token}", *flags]
            return stack.enter_context(engine.start(image, flags, command))

        yield start


@pytest.fixture
def volume(engine):
    name = f"apex-replay-test-{secrets.token_hex(6)}"
    yield name
    engine.run("volume", "rm", name)


def main_job(address):
    return json.loads(run(sys.executable, MAIN_JOB, address, env={"APEX_REPLAY_TOKEN": TOKEN}))


def test_it_serves_with_only_a_token_and_stops_cleanly(engine, start):
    port = free_port()
    container = start(f"--publish=127.0.0.1:{port}:50051")
    assert container.wait_until_listening() == "listening on 0.0.0.0:50051"
    assert main_job(f"127.0.0.1:{port}") == [1000]
    with ar.Client(f"127.0.0.1:{port}", token="wrong") as client, pytest.raises(ar.AccessDenied):
        client.info()
    assert "using the C kernels" in engine.attempt("logs", container.name).stderr
    assert container.python("import psutil; print(*psutil.Process(1).uids())") == (
        "10001 10001 10001"
    )
    assert container.check_health().returncode == 0

    engine.run("stop", "--time=60", container.name)  # after which it would be killed, with 137
    assert engine.inspect(container.name)["State"]["ExitCode"] == 0


def test_with_no_token_it_starts_only_if_told_to(engine, image, start):
    refused = engine.attempt("run", "--rm", "--pull=never", image)
    assert refused.returncode == 2
    assert "Set APEX_REPLAY_TOKEN" in refused.stderr
    container = start(command=["serve", "--no-auth"], token="")
    container.wait_until_listening()
    engine.run("exec", container.name, "apex-replay", "status", "localhost")


def test_a_config_file_chooses_the_host_and_the_data_folder(start, tmp_path):
    config = tmp_path / "replay.toml"
    config.write_text('host = "127.0.0.1"\ndata_dir = "/data/run"')
    config.chmod(0o644)
    container = start(
        f"--volume={config}:/replay.toml:ro,z", command=["serve", "--config=/replay.toml"], token=""
    )
    assert container.wait_until_listening() == "listening on 127.0.0.1:50051"
    assert container.python("import glob; print(*glob.glob('/data/**/shard-*', recursive=1))") == (
        "/data/run/shard-0-of-1"
    )


def test_two_shards_are_found_on_remapped_ports_in_a_locked_down_container(engine, start):
    port = find_free("127.0.0.1", 2)
    container = start(
        f"--publish=127.0.0.1:{port}-{port + 1}:50051-50052",
        *(*engine.read_only(), "--cap-drop=ALL", "--memory=1g"),
        command=["serve", "--shards", "2"],
    )
    container.wait_until_listening()
    sizes = main_job(f"127.0.0.1:{port}")
    assert len(sizes) == 2
    assert min(sizes) > 0
    assert container.check_health().stdout == "shards serving: 2\n"


def test_the_load_test_runs_with_no_temporary_directory(engine, start):
    container = start(*engine.read_only())
    container.wait_until_listening()
    assert engine.attempt("exec", container.name, "mktemp").returncode != 0
    flags = ["--workload=vector", "--seconds=0.1", "--items=1k", "--json"]
    report = json.loads(engine.run("exec", container.name, "apex-replay", "loadtest", *flags))
    assert report["checked_items"] > 0
    assert container.python("import os; print(os.listdir('/dev/shm'))") == "[]"


def test_the_items_outlast_a_stop_a_kill_and_the_container(engine, volume, start):
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--publish={address}:50051", f"--volume={volume}:/data"]
    container = start(*flags)
    container.wait_until_listening()
    main_job(address)
    before = tuple(contents(address))

    engine.run("stop", container.name)
    assert engine.inspect(container.name)["State"]["ExitCode"] == 0
    engine.run("start", container.name)
    assert_same(tuple(contents(address)), before)

    engine.run("kill", container.name)
    engine.run("rm", "--force", container.name)
    start(*flags).wait_until_listening()
    assert_same(tuple(contents(address)), before)


@pytest.mark.parametrize(
    ("flag", "folders"),
    [("--user=12345:0", ["shard-0-of-1"]), ("--env=APEX_REPLAY_DATA_DIR=", [])],
    ids=["an assigned user can write it", "an empty variable turns it off"],
)
def test_the_data_folder(start, flag, folders):
    container = start(flag)
    container.wait_until_listening()
    assert container.python("import glob; print(glob.glob('shard-*', root_dir='/data'))") == (
        str(folders)
    )


def test_it_survives_twice_its_memory_limit_in_items(engine, start):
    port = free_port()
    container = start(f"--publish=127.0.0.1:{port}:50051", "--memory=400m", "--memory-swap=400m")
    container.wait_until_listening()
    noise = np.random.default_rng(0).random((1000, 1000))
    with ar.Client(f"127.0.0.1:{port}") as client:
        for round_ in range(100):
            newest = client.insert({"x": noise + round_})
        info = client.info()
        assert info.inserted == 100_000
        assert 100e6 < info.size_bytes < 400e6
        assert_same(client.get(newest), {"x": noise + round_})
    log = engine.attempt("logs", container.name).stderr
    assert "share of max_bytes" in log
    assert "restarting" not in log


def test_the_health_check_passes_with_tls_and_a_token(start, tmp_path):
    need("openssl")
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-out", tmp_path / "cert", "-keyout", tmp_path / "key"),
    )
    (tmp_path / "token").write_text("secret")
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o755)
    files = ["--tls-cert=/s/cert", "--tls-key=/s/key", "--tls-client-ca=/s/cert"]
    container = start(
        f"--volume={tmp_path}:/s:ro,z", command=["serve", "--token-file=/s/token", *files]
    )
    container.wait_until_listening()
    assert container.check_health().stdout == "shards serving: 1\n"


@pytest.mark.parametrize("source", ["flag", "environment", "file"])
def test_the_health_check_follows_the_port(start, tmp_path, source):
    config = tmp_path / "replay.toml"
    config.write_text("port = 6000")
    config.chmod(0o644)
    flags, options = {
        "flag": ([], ["--port", "6000"]),
        "environment": (["--env=APEX_REPLAY_PORT=6000"], []),
        "file": ([f"--volume={config}:/replay.toml:ro,z"], ["--config", "/replay.toml"]),
    }[source]
    container = start(*flags, command=["serve", *options])
    assert container.wait_until_listening() == "listening on 0.0.0.0:6000"
    health = container.check_health()
    assert health.returncode == 0, health.stderr


def test_the_health_check_fails_when_nothing_serves(start):
    health = start("--entrypoint=sleep", command=["600"]).check_health()
    assert health.returncode == 1
    assert "no shard is running" in health.stderr


def test_the_health_check_fails_when_one_shard_hangs(start):
    container = start(command=["serve", "--shards", "2"])
    container.wait_until_listening()
    container.python(
        "import psutil; max(psutil.Process(1).children(), key=lambda shard: shard.pid).suspend()"
    )
    health = container.check_health()
    assert health.returncode == 1
    assert "127.0.0.1:50052 does not answer" in health.stderr


def test_it_adds_at_most_150_mb_to_its_base(engine, base, image):
    added_bytes = engine.inspect(image)["Size"] - engine.inspect(base)["Size"]
    print(f"the image adds {added_bytes / 1e6:.0f} MB to its base")
    assert 0 < added_bytes <= 150e6


# With the image built, the layer that installs the compiler is in the cache.
@pytest.mark.usefixtures("image")
def test_the_build_fails_if_a_kernel_does_not_compile(engine, base, tmp_path):
    sources = copy_sources(tmp_path)
    (sources / "server/apex_replay_server/table/kernels/tree.c").write_text("#error\n")
    built = engine.build(sources, base, "localhost/apex-replay-test:broken")
    assert built.returncode != 0
    assert "the C kernels were not built" in built.stdout + built.stderr
