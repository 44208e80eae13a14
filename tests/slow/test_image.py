"""Builds docker/Dockerfile and uses the image from the host, over ports published on loopback.

The base is the local image named in BASE_IMAGE, or else a stand-in made with debootstrap.
"""

import json
import os
import secrets
import sys
import time
import warnings

import pytest

from apex_replay_server._ports import find_free
from building import MAIN_JOB, copy_sources, run
from containers import Engine, stand_in_base
from support import eventually, free_port, missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="module")
def base(engine):
    name = os.environ.get("BASE_IMAGE")
    if not name:
        warnings.warn(
            f"NOT TESTED: the official Python base image. {engine.name} builds on a stand-in; "
            "pull a base and name it in BASE_IMAGE to use that.",
            stacklevel=1,
        )
        name = stand_in_base(engine)
    if not engine.has(name):
        missing(f"the image {name}; pull it first")
    with engine.disposable(name) as tag:
        yield tag


@pytest.fixture(scope="module")
def image(engine, base, tmp_path_factory):
    tag = f"localhost/apex-replay-test:{secrets.token_hex(6)}"
    built = engine.build(copy_sources(tmp_path_factory.mktemp("sources")), base, tag)
    assert built.returncode == 0, built.stdout[-4000:] + built.stderr[-4000:]
    yield tag
    engine.run("rmi", tag)


class Container:
    def __init__(self, engine, name):
        self.engine, self.name = engine, name

    def wait_until_listening(self):
        def said():
            logs = self.engine.attempt("logs", self.name)
            assert self.engine.inspect(self.name)["State"]["Running"], logs.stderr
            return logs.stdout.strip()

        return eventually(said, timeout_s=60)

    def python(self, code):
        return self.engine.run("exec", self.name, "python", "-c", code)

    def check_health(self):
        """Runs the image's HEALTHCHECK by hand: podman schedules it only under systemd."""
        kind, *command = self.engine.inspect(self.name)["Config"]["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.engine.attempt("exec", self.name, *command)


@pytest.fixture
def start(engine, image):
    names = []

    def start(*flags, command=()):
        names.append(f"apex-replay-test-{secrets.token_hex(6)}")
        engine.run("run", "--detach", "--pull=never", "--name", names[-1], *flags, image, *command)
        return Container(engine, names[-1])

    yield start
    for name in names:
        engine.attempt("kill", name)
        engine.attempt("rm", "--force", name)


def main_job(address):
    return json.loads(run(sys.executable, MAIN_JOB, address))


def test_it_serves_with_no_arguments_and_stops_cleanly(engine, start):
    port = free_port()
    container = start(f"--publish=127.0.0.1:{port}:50051")
    assert container.wait_until_listening() == "listening on 0.0.0.0:50051"
    assert main_job(f"127.0.0.1:{port}") == [1000]
    assert "using the C kernels" in engine.attempt("logs", container.name).stderr
    assert container.python("import psutil; print(*psutil.Process(1).uids())") == (
        "10001 10001 10001"
    )
    assert container.check_health().returncode == 0

    began = time.monotonic()
    engine.run("stop", container.name)
    assert time.monotonic() - began < 5
    assert engine.inspect(container.name)["State"]["ExitCode"] == 0


def test_two_shards_are_found_on_remapped_ports_in_a_locked_down_container(start):
    port = find_free("127.0.0.1", 2)
    container = start(
        f"--publish=127.0.0.1:{port}-{port + 1}:50051-50052",
        *("--read-only", "--cap-drop=ALL", "--memory=1g"),
        command=["serve", "--shards", "2"],
    )
    container.wait_until_listening()
    sizes = main_job(f"127.0.0.1:{port}")
    assert len(sizes) == 2
    assert min(sizes) > 0
    assert container.check_health().stdout == "shards serving: 2\n"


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
    (sources / "server/apex_replay_server/memory/kernels/tree.c").write_text("#error\n")
    built = engine.build(sources, base, "localhost/apex-replay-test:broken")
    assert built.returncode != 0
    assert "the C kernels were not built" in built.stdout + built.stderr
