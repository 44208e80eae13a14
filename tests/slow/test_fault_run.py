"""The short form of tests/faults/run.py."""

import json
import sys

import pytest
from faults.network import UNSHARE

from building import attempt, need, run
from support import ROOT, missing

pytestmark = pytest.mark.slow


def test_faults_of_every_kind_lose_and_repeat_nothing():
    need("ip", "unshare")
    if attempt(*UNSHARE, "true").returncode:
        missing("leave to make user and network namespaces")
    result = json.loads(run(sys.executable, ROOT / "tests/faults/run.py", 9))
    assert result["faults"].keys() == {
        "kill",
        "suspension",
        "partition",
        "stalled disk",
        "full disk",
    }
    done = ("acknowledged", "sampled_and_checked", "deleted", "cold_bytes", "rewritten", "used")
    assert min(result[name] for name in done) > 1000
    assert result["snapshots"]
    wrongs = ("lost", "duplicated", "corrupt", "back_from_deletion", "across_episodes", "overused")
    assert [result[name] for name in wrongs] == [0] * 6
