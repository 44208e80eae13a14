"""The release's clients work with today's service, and today's clients with the release's."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Server
from building import MAIN_JOB, attempt, need, run, users_environment
from installation import CONSTRAINTS, Installation
from support import ROOT, assert_same, contents, missing, run_command, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

RELEASE = "628cb53"
CONFIG = """
[tables.replay]
[tables.paced]
samples_per_insert = 2
ratio_tolerance = 64
[tables.ordered]
"""


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    need("git", "tar")
    folder = tmp_path_factory.mktemp("release")
    if attempt("git", "cat-file", "-e", f"{RELEASE}^{{commit}}", cwd=ROOT).returncode:
        missing(f"the repository's history, back to {RELEASE}")
    run("git", "archive", "--prefix=sources/", "-o", folder / "release.tar", RELEASE, cwd=ROOT)
    run("tar", "-xf", "release.tar", cwd=folder)
    release = Installation(folder, "-c", CONSTRAINTS, folder / "sources")
    assert str(folder) in release.python("-c", "import apex_replay; print(apex_replay.__file__)")
    return {"release": release.bin / "python", "today": sys.executable}


@pytest.mark.parametrize(("client", "service"), [("release", "today"), ("today", "release")])
def test_a_client_of_one_works_with_a_service_of_the_other(pythons, tmp_path, client, service):
    (tmp_path / "replay.toml").write_text(CONFIG)

    def serving(*options):
        command = [pythons[service], "-I", "-m", "apex_replay_cli", "serve", "--port", 0, *options]
        return running(command, cwd=tmp_path, env=users_environment())

    def use(*arguments):
        return run(pythons[client], "-I", *arguments, cwd=tmp_path)

    with (
        serving("--shards", 2, "--config", "replay.toml", "--data-dir", "data") as tables,
        serving("--sampler", "fifo", "--capacity", 16, "--data-dir", "queue") as queue,
    ):
        address, queue_address = (each.stdout.readline().split()[-1] for each in (tables, queue))
        assert sum(json.loads(use(MAIN_JOB, address))) == 1000
        job = Path(__file__).with_name("mixed_versions_job.py")
        assert use(job, address, queue_address) == "all checks passed"
        command = ("-m", "apex_replay_cli")
        assert "1,000" in use(*command, "status", address)
        assert "1,000" in use(*command, "export", address, "items.npz")
        use(*command, "snapshot", address, "snapshot")
        assert "1,000" in use(*command, "verify", "snapshot")
        for each in (tables, queue):
            each.terminate()
            assert "Traceback" not in each.communicate(timeout=30)[1]


@pytest.fixture
def release(pythons, tmp_path):
    """Runs the release's Python with these arguments."""
    return lambda *arguments: attempt(pythons["release"], "-I", *arguments, cwd=tmp_path)


@pytest.fixture
def old_service(pythons, tmp_path):
    command = [pythons["release"], "-I", "-m", "apex_replay_cli", "serve", "--port", 0]
    with running(command, cwd=tmp_path, env=users_environment()) as process:
        yield process.stdout.readline().split()[-1]


def test_the_releases_export_and_snapshot_open_whole(release, old_service, serve, tmp_path):
    data = {"obs": (np.arange(60.0).reshape(20, 3), np.ones((20, 700), np.uint8))}
    with ar.Client(old_service) as client:
        client.insert(data, np.arange(20))
    assert release("-m", "apex_replay_cli", "export", old_service, "items.npz").returncode == 0
    assert release("-m", "apex_replay_cli", "snapshot", old_service, "copy").returncode == 0
    imported, restored = serve().address, serve(data_dir=tmp_path / "copy").address
    assert run_command("import", imported, tmp_path / "items.npz").returncode == 0
    for address in (imported, restored):
        assert_same(contents(address).data, data)
        assert_same(contents(address).priorities, contents(old_service).priorities)


def test_the_release_refuses_steps_in_every_form(release, old_service, tmp_path):
    def refusal(*arguments):
        result = release(*arguments)
        assert result.returncode, result.stdout
        return result.stderr

    command, data = ("-m", "apex_replay_cli"), {"x": np.arange(9)}
    with Server(port=0, data_dir=tmp_path / "data") as server, ar.Client(server.address) as client:
        client.insert(data, episode=0)
        start = f"import apex_replay as ar; address = {server.address!r}; "
        for use in (
            "ar.Learner(address, batch_size=2, timeout=20).sample()",
            "ar.Client(address, timeout=20).sample(2)",
            "ar.Client(address, timeout=20).insert({'x': [1]})",
        ):
            assert "upgrade" in refusal("-c", start + use)
        assert "upgrade" in refusal(*command, "export", server.address, "old.npz")
        assert "upgrade" in refusal(*command, "snapshot", server.address, "old")
        assert run_command("export", server.address, tmp_path / "steps.npz").returncode == 0
        assert client.info().size == 9
    assert "upgrade" in refusal(*command, "import", old_service, "steps.npz")
    assert "upgrade" in refusal(*command, "serve", "--port", 0, "--data-dir", "data")
    with ar.Client(old_service, timeout=20) as client:
        with pytest.raises(ar.InvalidInput, match="upgrade"):
            client.insert(data, episode=0)
        client.insert(data)
        with pytest.raises(ar.InvalidInput, match="upgrade"):
            client.sample(2, window=ar.Sequence(2))


def test_the_release_and_what_it_lacks_are_kept_apart_by_name(pythons, serve, tmp_path):
    address = serve().address
    with ar.Client(address) as client:
        client.insert({"text": ["a"]})
    script = f"import apex_replay as ar; ar.Client({address!r}).sample(1)"
    refusal = attempt(pythons["release"], "-I", "-c", script, cwd=tmp_path)
    assert "holds variable_fields, which this client cannot read" in refusal.stderr
    command = [pythons["release"], "-I", "-m", "apex_replay_cli", "serve", "--port", 0]
    with running(command, cwd=tmp_path, env=users_environment()) as old:
        with ar.Client(old.stdout.readline().split()[-1]) as client:
            for call in (
                lambda: client.insert({"text": ["a"]}),
                lambda: client.publish({"name": "a"}),
                lambda: client.delete(client.insert({"x": [1]})),
            ):
                with pytest.raises(ar.InvalidInput, match="the service is too old to"):
                    call()
