"""A host name that does not resolve at first, as a pod's does not until it has an address."""

import sys

import pytest

from building import run
from isolation import isolated

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, subprocess, sys
import apex_replay as ar
from apex_replay_server import Server

hosts = pathlib.Path(sys.argv[1])
hosts.write_text("127.0.0.1 localhost\\n")
subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
with Server(port=7000), ar.Client("late.test:7000", timeout=4) as client:
    # By the end of these, gRPC's own pause between look-ups is over twice the timeout.
    for _ in range(5):
        try:
            sys.exit(f"the name resolved: {client.info()}")
        except ar.Unavailable as error:
            assert "late.test" in str(error), error
    hosts.write_text("127.0.0.1 localhost late.test\\n")
    print(client.info().capacity)
"""


def test_a_name_is_used_soon_after_it_begins_to_resolve(tmp_path):
    assert run(*isolated(), sys.executable, "-c", SCRIPT, tmp_path / "hosts") == "2000000"
