"""Runs the batch script in the given folder as two jobs on two nodes, and preempts the first.

It prints what it found as JSON. It runs as the nodes' router, where it can reach nothing else.
"""

import contextlib
import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

HERE = Path(__file__).parent
sys.path += [str(HERE.parents[1]), str(HERE.parents[1] / "helpers")]

from faults.network import Host, isolate  # noqa: E402

from support import contents, eventually  # noqa: E402

HOME = Path(sys.argv[1])
ACTORS = 2
_WAIT_S = 200


def wait_for(condition, job):
    assert eventually(lambda: condition() or job.process.poll() is not None, _WAIT_S)
    assert condition(), f"job {job.id} has ended early:\n{job.log.read_text()}"


class Job:
    def __init__(self, id_, restarts=0):
        self.id = id_
        self.run = HOME / "runs" / str(id_)
        self.address = f"file:{self.run}/service"
        self.spool = HOME / f"spool-{id_}-{restarts}"
        self.spool.mkdir()
        self.log = self.spool / "log"
        variables = {
            "HOME": HOME,
            "PATH": f"{HOME}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SPOOL": self.spool,
            "SLURM_JOB_ID": id_,
            "SLURM_NNODES": 2,
        }
        if restarts:
            variables["SLURM_RESTART_COUNT"] = restarts
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", "node0", "bash", HOME / "job.sh"],
                cwd=HERE,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
            )

    def wait_until_training(self):
        for name in ["learning", *(f"acting-{rank}" for rank in range(ACTORS))]:
            wait_for((self.run / name).exists, self)

    def files(self):
        return {path: path.read_bytes() for path in (self.run / "service").iterdir()}

    def places(self):
        found = sorted(map(json.loads, self.files().values()), key=lambda f: f["first_shard"])
        return [[each["host"], each["port"]] for each in found]

    def preempt(self):
        script = psutil.Process(self.process.pid)
        for process in [script, *script.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        return self.ending()

    def ending(self):
        return {
            "status": self.process.wait(_WAIT_S),
            "is_requeued": (self.spool / "requeued").exists(),
            "log": self.log.read_text(),
            "files_left": len(self.files()),
        }

    def finish(self):
        """What the actors have added, and what the table then holds."""
        (self.run / "enough").touch()
        wait_for(lambda: len(list(self.run.glob("steps-*"))) == ACTORS, self)
        steps = [int(path.name.split("-")[2]) for path in sorted(self.run.glob("steps-*"))]
        found = {"steps": steps, "places": self.places()}
        found["items"] = sorted(contents(self.address).data["obs"].tolist())
        (self.run / "finish").touch()
        return found | self.ending()


def main():
    isolate()
    hosts = [Host(f"node{index}", index + 1).address for index in range(2)]
    (HOME / "bin").mkdir()
    for name in ("srun", "scancel", "scontrol"):
        command = shlex.join([sys.executable, "-S", str(HERE / "commands.py"), name])
        (HOME / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (HOME / "bin" / name).chmod(0o755)

    first, other = Job(1), Job(2)
    first.wait_until_training()
    other.wait_until_training()
    files = first.files()
    result = {"hosts": hosts, "other_places": other.places()}
    result["preempted"] = {"places": first.places()} | first.preempt()
    saved = sorted(first.run.glob("actor-*.pickle"))
    result["preempted"]["steps"] = [pickle.loads(path.read_bytes())[0] for path in saved]

    for path, text in files.items():  # as if its service had been killed
        path.write_bytes(text)
    for path in [first.run / "learning", *first.run.glob("acting-*")]:
        path.unlink()
    resumed = Job(1, restarts=1)
    resumed.wait_until_training()
    print(json.dumps(result | {"resumed": resumed.finish(), "other": other.finish()}))


main()
