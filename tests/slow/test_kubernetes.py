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


def get(plane, *what):
    return json.loads(plane.kubectl("get", *what, "--output=json"))


def names(plane, kind):
    return [item["metadata"]["name"] for item in get(plane, kind)["items"]]


def test_a_restricted_namespace_takes_the_pods_and_each_has_a_claim(plane):
    assert names(plane, "pvc") == [f"data-{pod}" for pod in PODS]
    assert "violates PodSecurity" in plane.attempt("run", "unrestricted", "--image=none").stderr


def test_the_pods_serve_and_a_deleted_one_returns_with_its_items(plane, engine, image, tmp_path):
    with (
        engine.with_networks() as engine,
        Node(engine, image, tmp_path, lambda *what: get(plane, *what)) as node,
    ):

        def client(*command):
            flags = [f"--network={node.network}", f"--env=APEX_REPLAY_TOKEN={TOKEN}"]
            return engine.run("run", "--rm", *flags, "--entrypoint=python", image, *command)

        def sizes(address):
            status = json.loads(client("-m", "apex_replay_cli", "status", address, "--json"))
            return [shard["size"] for shard in status["shards"]]

        pods = [get(plane, "pod", name) for name in PODS]
        containers = [node.start(pod) for pod in pods]
        for container in containers:
            container.wait_until_listening()
        written = json.loads(client("-c", MAIN_JOB.read_text(), "apex-replay-0.apex-replay"))
        assert len(written) == 3
        assert min(written) > 0

        # A probe goes to the pod's address, with no token. Nothing else may.
        host = containers[2].address()
        (spec,) = pods[2]["spec"]["containers"]
        probes = ("startupProbe", "readinessProbe", "livenessProbe")
        (port,) = {spec[probe]["grpc"]["port"] for probe in probes}
        assert engine.on_host(sys.executable, "-c", PROBE, f"{host}:{port}") == "0801"  # SERVING
        refused = engine.attempt("exec", containers[2].name, "apex-replay", "status", "localhost")
        assert refused.returncode != 0
        assert "token" in refused.stderr

        plane.kubectl("delete", "pod", PODS[1], "--wait=false")
        engine.run("stop", containers[1].name)
        assert engine.inspect(containers[1].name)["State"]["ExitCode"] == 0
        eventually(lambda: names(plane, "pods") == PODS)
        successor = get(plane, "pod", PODS[1])
        assert successor["metadata"]["uid"] != pods[1]["metadata"]["uid"]
        node.start(successor).wait_until_listening()
        assert sizes("apex-replay-2.apex-replay") == written
