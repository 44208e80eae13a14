"""Stand-ins for srun, scancel and scontrol. The first argument says which.

The nodes are the network namespaces node0, node1 and so on. $SPOOL has a file for each live task.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

SPOOL = Path(os.environ["SPOOL"])


def srun(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--overlap", action="store_true")
    for flag in ("--nodes", "--ntasks", "--ntasks-per-node"):
        parser.add_argument(flag, type=int, default=int(os.environ["SLURM_NNODES"]))
    parser.add_argument("command", nargs=argparse.REMAINDER)
    step = parser.parse_args(arguments)
    # A task is no child of the batch script's, so it must not inherit what that ignores.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    tasks = []
    for rank in range(step.ntasks):
        variables = {"SLURM_PROCID": str(rank), "SLURM_NTASKS": str(step.ntasks)}
        command = ["ip", "netns", "exec", f"node{rank % step.nodes}", *step.command]
        tasks.append(subprocess.Popen(command, env=os.environ | variables))
        (SPOOL / f"task-{tasks[-1].pid}").touch()
    statuses = [task.wait() for task in tasks]
    for task in tasks:
        (SPOOL / f"task-{task.pid}").unlink()
    return max(status if status >= 0 else 128 - status for status in statuses)


def scancel(arguments):
    """With a signal, it reaches the job's tasks but not its batch script."""
    number = signal.Signals[f"SIG{arguments[0].removeprefix('--signal=')}"]
    for task in SPOOL.glob("task-*"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(task.name.removeprefix("task-")), number)


def scontrol(arguments):
    if arguments[0] == "requeue":
        (SPOOL / "requeued").touch()
    else:
        print("JobState=RUNNING Reason=None")


sys.exit({"srun": srun, "scancel": scancel, "scontrol": scontrol}[sys.argv[1]](sys.argv[2:]))
