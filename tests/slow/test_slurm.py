"""The manual's batch script, under an imitation of Slurm in network namespaces."""

import json
import sys

import pytest
from faults.network import UNSHARE

from building import attempt, need, run
from pages import code
from support import ROOT, missing

pytestmark = pytest.mark.slow


def test_a_job_that_is_preempted_goes_on_and_its_neighbour_notices_nothing(tmp_path):
    need("ip", "unshare", "bash")
    if attempt(*UNSHARE, "true").returncode:
        missing("leave to make user and network namespaces")
    script = code((ROOT / "docs/checkpoints.md").read_text(), "bash")
    assert script.count("4 * SLURM_NNODES") == 1
    home = tmp_path / "a home"
    home.mkdir()
    (home / "job.sh").write_text(script.replace("4 * SLURM_NNODES", "SLURM_NNODES"))
    found = json.loads(run(sys.executable, ROOT / "tests/slow/slurm/scheduler.py", home))
    preempted, resumed, other = found["preempted"], found["resumed"], found["other"]

    for job, status in [(preempted, 75), (resumed, 0), (other, 0)]:
        ending = (job["status"], job["is_requeued"], job["files_left"])
        assert ending == (status, status == 75, 0), job["log"]
        assert [host for host, _ in job["places"]] == found["hosts"]
        assert not any(word in job["log"] for word in ("is down", "ERROR", "Traceback")), job["log"]
    assert resumed["places"] != preempted["places"]
    assert other["places"] == found["other_places"]
    for before, after in zip(preempted["steps"], resumed["steps"], strict=True):
        assert 25 <= before < after
    for id_, job in [(1, resumed), (2, other)]:
        each_once = [
            [id_, rank, t] for rank, steps in enumerate(job["steps"]) for t in range(steps)
        ]
        assert job["items"] == each_once
