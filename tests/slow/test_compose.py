"""Brings docker/compose.yaml up with docker-compose, and uses it from the host and from within."""

import json
import secrets
import shutil
import sys

import pytest

from building import MAIN_JOB, need, run
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FILE = ROOT / "docker/compose.yaml"
SHARDS = ["shard-0", "shard-1", "shard-2"]


class Project:
    def __init__(self, engine, environment, override):
        self.engine, self._environment = engine, environment
        self.name = f"apex-replay-test-{secrets.token_hex(6)}"
        self._flags = [f"--project-name={self.name}", f"--file={FILE}", f"--file={override}"]

    def compose(self, *arguments):
        return run("docker-compose", *self._flags, *arguments, env=self._environment, timeout_s=120)

    def up(self):
        self.compose("up", "--detach", "--wait", "--no-build")

    def python(self, *arguments):
        return json.loads(self.engine.on_host(sys.executable, *arguments))

    def status(self):
        return self.python("-m", "apex_replay_cli", "status", "localhost", "--json")


@pytest.fixture(scope="module")
def project(engine, base, image, tmp_path_factory):
    need("docker-compose", "prometheus")
    # Nothing is pulled, so this machine's Prometheus stands in for its image.
    prometheus = {
        "image": base,
        "entrypoint": ["/prometheus", "--config.file=/etc/prometheus/prometheus.yml"],
        "volumes": [f"{shutil.which('prometheus')}:/prometheus:ro"],
    }
    override = tmp_path_factory.mktemp("compose") / "override.json"
    override.write_text(json.dumps({"services": {"prometheus": prometheus}}))
    settings = {"REPLAY_IMAGE": image, "APEX_REPLAY_CAPACITY": "30k"}
    with engine.with_networks() as engine, engine.api() as api:
        project = Project(engine, api | settings, override)
        try:
            with engine.checking_health(project.name):
                project.up()
                yield project
        finally:
            project.compose("--profile=*", "down", "--volumes")


def test_only_the_shards_start_unasked_and_every_port_is_on_loopback():
    need("docker-compose")
    config = ["docker-compose", f"--file={FILE}"]
    assert sorted(run(*config, "config", "--services").split()) == SHARDS
    services = json.loads(run(*config, "--profile=*", "config", "--format=json"))["services"]
    assert sorted(services) == ["loadtest", "prometheus", *SHARDS]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    build = services["shard-0"]["build"]
    assert (build["context"], build["dockerfile"]) == (str(ROOT), "docker/Dockerfile")


def test_the_load_test_reaches_every_shard_from_its_container(project):
    flags = ["--seconds=1", "--items=10k", "--json"]
    report = json.loads(project.compose("run", "--rm", "--no-TTY", "loadtest", *flags))
    assert report["shards"] == 3
    assert report["checked_items"] > 0
    assert project.status()["size"] == 0


def test_the_host_finds_every_shard_from_one_and_the_items_outlast_the_containers(project):
    sizes = project.python(MAIN_JOB, "localhost")
    assert len(sizes) == 3
    assert min(sizes) > 0
    assert project.status()["capacity"] == 30_000
    project.compose("down")
    project.up()
    assert [shard["size"] for shard in project.status()["shards"]] == sizes
