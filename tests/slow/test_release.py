"""The release's clients work with today's service, and today's clients with the release's."""

import json
import sys
from pathlib import Path

import pytest

from building import MAIN_JOB, attempt, need, run, users_environment
from installation import CONSTRAINTS, Installation
from support import ROOT, missing, running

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
