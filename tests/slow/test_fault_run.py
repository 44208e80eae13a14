"""The short form of tests/faults/run.py."""

import json
import sys

import pytest
from faults.network import UNSHARE

from building import attempt, need, run
from support import ROOT, missing

pytestmark = pytest.mark.slow


def test_kills_suspensions_and_partitions_lose_and_repeat_nothing():
    need("ip", "unshare")
    if attempt(*UNSHARE, "true").returncode:
        missing("leave to make user and network namespaces")
    result = json.loads(run(sys.executable, ROOT / "tests/faults/run.py", 9))
    assert result["faults"].keys() == {"kill", "suspension", "partition"}
    assert min(result["acknowledged"], result["sampled_and_checked"]) > 1000
    assert (result["lost"], result["duplicated"], result["corrupt"]) == (0, 0, 0)
