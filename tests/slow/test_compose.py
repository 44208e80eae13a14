"""Brings docker/compose.yaml up with docker-compose, and uses it from the host and from within."""

import json
import secrets
import shutil
import sys

import pytest

from building import MAIN_JOB, attempt, need, run
from support import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FILE = ROOT / "docker/compose.yaml"
TOKEN = secrets.token_hex(16)
WITH_TOKEN = {"APEX_REPLAY_TOKEN": TOKEN}


class Project:
    def __init__(self, engine, environment, override):
        self.engine, self._environment = engine, environment
        self.name = f"apex-replay-test-{secrets.token_hex(6)}"
        self._flags = [f"--project-name={self.name}", f"--file={FILE}", f"--file={override}"]

    def compose(self, *arguments):
        return run("docker-compose", *self._flags, *arguments, env=self._environment, timeout_s=120)

    def up(self, *services):
        self.compose("up", "--detach", "--wait", "--no-build", *services)

    def python(self, *arguments):
        return json.loads(self.engine.on_host(sys.executable, *arguments, env=WITH_TOKEN))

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
    services = {"replay": {"image": image}, "loadtest": {"image": image}, "prometheus": prometheus}
    override.write_text(json.dumps({"services": services}))
    with engine.with_networks() as engine, engine.api() as api:
        project = Project(engine, api | WITH_TOKEN | {"APEX_REPLAY_CAPACITY": "30k"}, override)
        try:
            with engine.checking_health(project.name):
                project.up()
                yield project
        finally:
            project.compose("--profile=*", "down", "--volumes")


def test_only_the_shards_start_unasked_with_a_token_and_every_port_is_on_loopback():
    need("docker-compose")
    config = ["docker-compose", f"--file={FILE}"]
    refused = attempt(*config, "config")
    assert (refused.returncode, "APEX_REPLAY_TOKEN" in refused.stderr) == (1, True)
    assert run(*config, "config", "--services", env=WITH_TOKEN) == "replay"
    whole = run(*config, "--profile=*", "config", "--format=json", env=WITH_TOKEN)
    services = json.loads(whole)["services"]
    assert sorted(services) == ["loadtest", "prometheus", "replay"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    build = services["replay"]["build"]
    assert (build["context"], build["dockerfile"]) == (str(ROOT), "docker/Dockerfile")


def test_the_load_test_reaches_every_shard_from_its_container(project):
    flags = ["--workload=vector", "--seconds=1", "--items=10k", "--json"]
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


def test_the_host_sees_the_page_and_prometheus_scrapes_every_shard(project):
    assert "<html" in project.engine.fetch("http://localhost:8080/", "--oauth2-bearer", TOKEN)
    assert not project.engine.fetch("http://localhost:8080/metrics")
    project.up("prometheus")
    wanted = {str(i): str(shard["size"]) for i, shard in enumerate(project.status()["shards"])}

    def scraped():
        url = "http://localhost:9090/api/v1/query?query=apex_replay_size_items"
        answer = project.engine.fetch(url)
        series = json.loads(answer)["data"]["result"] if answer else []
        return {each["metric"]["shard"]: each["value"][1] for each in series}

    eventually(lambda: scraped() == wanted, timeout_s=60)
