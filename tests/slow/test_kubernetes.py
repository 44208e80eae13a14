"""Applies deploy/kubernetes to a real control plane, and runs the pods that it makes."""

import json
import re
import secrets
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from building import MAIN_JOB, run
from control_plane import control_plane
from pages import code
from pods import Node
from support import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MANIFESTS = "deploy/kubernetes"
NAMESPACE = "training"
PODS = ["apex-replay-0", "apex-replay-1", "apex-replay-2"]
TOKEN = secrets.token_hex(32)
PROBE = """
import grpc, sys
check = grpc.insecure_channel(sys.argv[1]).unary_unary("/grpc.health.v1.Health/Check")
print(check(b"", timeout=10).hex())
"""


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    folder = shutil.copytree(ROOT / MANIFESTS, tmp_path_factory.mktemp("clone") / MANIFESTS)
    (folder / "token").write_text(f"{TOKEN}\n")
    return folder


@pytest.fixture(scope="module")
def plane(manifests, tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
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


def status(container):
    command = "apex-replay status localhost --json --token-file /etc/apex-replay/secret/token"
    return json.loads(container.engine.run("exec", container.name, *command.split()))


def sizes(container):
    return [shard["size"] for shard in status(container)["shards"]]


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


def test_an_edit_of_the_options_restarts_no_pod(plane, node, containers, written, manifests):
    def state():
        pods = [pod["metadata"]["uid"] for pod in get(plane, "pods")["items"]]
        starts = [node.engine.inspect(each.name)["State"]["StartedAt"] for each in containers]
        return get(plane, "statefulset", "apex-replay")["metadata"]["generation"], pods, starts

    before, file = state(), manifests / "replay.toml"
    file.write_text(file.read_text().replace('"2M"', '"3M"') + "alpha = 0.25\n")
    plane.kubectl("apply", "-k", manifests)
    node.update_config(get(plane, "pod", PODS[0]))
    for container in containers:
        eventually(
            lambda own=container: "is applied" in node.engine.attempt("logs", own.name).stderr
        )
    found = status(containers[1])
    assert (found["capacity"], found["options"]["alpha"]) == (3_000_000, 0.25)
    assert (state(), sizes(containers[0])) == (before, written)


def test_a_deleted_pod_returns_with_its_items(plane, node, containers, written):
    deleted = get(plane, "pod", PODS[1])
    plane.kubectl("delete", "pod", PODS[1], "--wait=false")
    node.engine.run("stop", containers[1].name)
    assert node.engine.inspect(containers[1].name)["State"]["ExitCode"] == 0
    eventually(lambda: names(plane, "pods") == PODS)
    successor = get(plane, "pod", PODS[1])
    assert successor["metadata"]["uid"] != deleted["metadata"]["uid"]
    containers[1] = node.start(successor)
    containers[1].wait_until_listening()
    assert sizes(containers[0]) == written


def test_the_manuals_steps_change_the_number_of_shards(
    plane, node, containers, written, manifests, monkeypatch
):
    """It leaves two pods, so it comes last. It does the kubelet's part of each step itself."""
    monkeypatch.chdir(manifests.parents[1])
    running = dict(zip(PODS, containers, strict=True))
    for name in PODS:  # only a pod that has a node holds on to its claim
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
        Path("binding.json").write_text(json.dumps(binding | {"target": {"name": "node"}}))
        plane.kubectl("create", "--filename=binding.json")

    def located(path):
        pod, _, inside = path.rpartition(":")
        return f"{running[pod].name}:{inside}" if pod else Path(path).absolute()

    def end_deleted_pods():
        for pod in get(plane, "pods")["items"]:
            if "deletionTimestamp" in pod["metadata"]:
                node.engine.run("rm", "--force", running.pop(pod["metadata"]["name"]).name)
                plane.kubectl("delete", "pod", pod["metadata"]["name"], "--force")
        return not running

    def take(step):
        match shlex.split(step, comments=True):
            case []:  # the comment that says what to edit
                file = manifests / "statefulset.yaml"
                text = file.read_text().replace("replicas: 3", "replicas: 2")
                file.write_text(re.sub(r",\s+apex-replay-2\S+", "", text))
            case ["kubectl", "exec", pod, "--", *command]:
                node.engine.run("exec", running[pod].name, *command)
            case ["kubectl", "cp", *_, source, target]:
                node.engine.run("cp", located(source), located(target))
            case ["kubectl", "delete", "-k", folder]:
                plane.kubectl("delete", "-k", folder)
                eventually(end_deleted_pods, timeout_s=120)
            case ["kubectl", "delete", *what]:  # which waits for as long as a pod has the claim
                plane.kubectl("delete", *what, "--timeout=60s")
            case ["kubectl", "rollout", "status", _]:
                eventually(lambda: names(plane, "pods") == PODS[:2], timeout_s=60)
                running.update({name: node.start(get(plane, "pod", name)) for name in PODS[:2]})
                for container in running.values():
                    container.wait_until_listening()
            case ["kubectl", *arguments]:
                plane.kubectl(*arguments)
            case ["python3", *arguments]:
                run(sys.executable, *arguments)
            case _:
                pytest.fail(f"no way to run {step!r}")

    def items():
        with np.load("run.npz") as file:
            return sorted(zip(file["action"], map(bytes, file["obs"]), strict=True))

    section = (ROOT / "docs/cluster.md").read_text().split("### Changing the number of shards")[1]
    steps = code(section.split("\n## ")[0], "sh").replace("\\\n", "").splitlines()
    for step in steps:
        take(step)
    before, after = items(), sizes(running[PODS[0]])
    assert (len(after), sum(after), len(before)) == (2, sum(written), sum(written))
    for step in steps[:2]:  # which export again
        take(step)
    assert items() == before
