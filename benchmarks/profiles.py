"""Flame graphs of the learner loop, from py-spy: profiles.py [WORKLOAD] [FOLDER].

It writes learner.svg and shard.svg. Looking into a running process takes root, or leave to ptrace.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from apex_replay_cli.loadtest.workloads import record
from apex_replay_server import Server
from common import loop, play

SECONDS = 10


def main(workload="tiny", folder="build/profile"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--native", "--rate", "50"]
    with Server(port=0) as server:
        play(server.address, record(workload), 200_000)
        for name, pid in (("learner", os.getpid()), ("shard", psutil.Process().children()[0].pid)):
            output = Path(folder, f"{name}.svg")
            with subprocess.Popen(
                [*spy, "--duration", str(SECONDS), "--pid", str(pid), "--output", output]
            ) as spying:
                loop(server.address, SECONDS + 1)
            if spying.returncode:
                sys.exit(spying.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
