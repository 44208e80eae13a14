"""Applies deploy/kubernetes to a real control plane, and runs the pods that it makes."""

import json
import secrets
import shutil
import sys

import pytest

from building import MAIN_JOB
from control_plane import control_plane
from pods import Node
from support import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NAMESPACE = "training"
PODS = ["apex-replay-0", "apex-replay-1", "apex-replay-2"]
TOKEN = secrets.token_hex(32)
PROBE = """
import grpc, sys
check = grpc.insecure_channel(sys.argv[1]).unary_unary("/grpc.health.v1.Health/Check")
print(check(b"", timeout=10).hex())
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    manifests = shutil.copytree(ROOT / "deploy/kubernetes", folder / "manifests")
    (manifests / "token").write_text(f"{TOKEN}\n")
    with control_plane(folder) as plane:
        plane.kubectl("create", "namespace", NAMESPACE)
        plane.kubectl("config", "set-context", "--current", f"--namespace={NAMESPACE}")
        strict = "pod-security.kubernetes.io/enforce=restricted"
        plane.kubectl("label", "namespace", NAMESPACE, strict)
        plane.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", manifests)
        eventually(lambda: names(plane, "pods") == PODS, timeout_s=60)
        yield plane


@pytest.fixture(scope="module")
def node(plane, engine, image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with engine.with_networks() as engine:
        with Node(engine, image, folder, lambda *what: get(plane, *what)) as node:
            yield node


@pytest.fixture(scope="module")
def containers(plane, node):
    started = [node.start(get(plane, "pod", name)) for name in PODS]
    for container in started:
        container.wait_until_listening()
    return started


@pytest.fixture(scope="module")
def written(node, containers, image):
    """The size of each shard after the main job, which runs as a pod beside them would."""
    flags = [f"--network={node.network}", f"--env=APEX_REPLAY_TOKEN={TOKEN}", "--entrypoint=python"]
    job = ["-c", MAIN_JOB.read_text(), "apex-replay-0.apex-replay"]
    return json.loads(node.engine.run("run", "--rm", *flags, image, *job))


def get(plane, *what):
    return json.loads(plane.kubectl("get", *what, "--output=json"))


def names(plane, *what):
    return [item["metadata"]["name"] for item in get(plane, *what)["items"]]


def test_a_restricted_namespace_takes_the_pods_and_each_has_a_claim(plane):
    claims = names(plane, "pvc", "--selector=app.kubernetes.io/name=apex-replay")
    assert claims == [f"data-{pod}" for pod in PODS]
    assert "violates PodSecurity" in plane.attempt("run", "unrestricted", "--image=none").stderr


def test_the_main_job_reaches_every_pod_from_one(written):
    assert len(written) == 3
    assert min(written) > 0


def test_the_probes_need_no_token_and_clients_do(plane, node, containers):
    (spec,) = get(plane, "pod", PODS[2])["spec"]["containers"]
    probes = ("startupProbe", "readinessProbe", "livenessProbe")
    (port,) = {spec[probe]["grpc"]["port"] for probe in probes}
    answer = node.engine.on_host(sys.executable, "-c", PROBE, f"{containers[2].address()}:{port}")
    assert answer == "0801"  # SERVING
    refused = node.engine.attempt("exec", containers[2].name, "apex-replay", "status", "localhost")
    assert refused.returncode != 0
    assert "token" in refused.stderr


def test_the_metrics_need_the_token(plane, node, containers, written):
    (spec,) = get(plane, "pod", PODS[2])["spec"]["containers"]
    port = next(port["containerPort"] for port in spec["ports"] if port["name"] == "http")
    url = f"http://{containers[2].address()}:{port}/metrics"
    assert not node.engine.fetch(url)
    line = f'apex_replay_size_items{{shard="2",table="replay"}} {written[2]}'
    eventually(lambda: line in node.engine.fetch(url, "--oauth2-bearer", TOKEN))


def test_a_deleted_pod_returns_with_its_items(plane, node, containers, written):
    deleted = get(plane, "pod", PODS[1])
    plane.kubectl("delete", "pod", PODS[1], "--wait=false")
    node.engine.run("stop", containers[1].name)
    assert node.engine.inspect(containers[1].name)["State"]["ExitCode"] == 0
    eventually(lambda: names(plane, "pods") == PODS)
    successor = get(plane, "pod", PODS[1])
    assert successor["metadata"]["uid"] != deleted["metadata"]["uid"]
    node.start(successor).wait_until_listening()

    command = "apex-replay status localhost --json --token-file /etc/apex-replay/secret/token"
    status = json.loads(node.engine.run("exec", containers[0].name, *command.split()))
    assert [shard["size"] for shard in status["shards"]] == written
