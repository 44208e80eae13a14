"""Measures this project beside its peers. Writes results.json, results.md and results.png."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from apex_replay_cli.loadtest.workloads import Tape, noise_tape, record

from . import plan
from .case import BATCH_SIZE
from .chart import draw
from .loopback import require_only_loopback
from .measure import measure
from .pictures import camera_tape, game_tape
from .steps import robot_tape
from .table import markdown


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=plan.WORKLOADS, default=plan.WORKLOADS)
    add("--cases", nargs="+", choices=plan.CASES, default=list(plan.CASES))
    add(
        "--systems",
        nargs="+",
        default=list(plan.SYSTEMS),
        help=f"of {', '.join(plan.SYSTEMS)}; NAME:KEY=VALUE,... changes settings or VARIABLES",
    )
    add("--commits", nargs="*", default=[], help="of this project, each as one more peer")
    add("--repeats", type=int, default=5, help="turns for each system (default: %(default)s)")
    add("--seconds", type=float, default=1.5, help="of one turn (default: %(default)s)")
    add("--items", type=int, help="in every table (default: as in plan.py)")
    add("--venvs", type=Path, default=Path(), help="the folder with the peers' .venv-NAME")
    add("--out", type=Path, default=Path("build/bench"), help="(default: %(default)s)")
    flags = parser.parse_args()
    if flags.repeats < 1 or flags.seconds <= 0:
        parser.error("--repeats and --seconds must be above 0")
    ours = [name for name in flags.systems if name in (plan.OURS, f"{plan.OURS}-grpc")]
    flags.systems += [f"{name}@{commit}" for commit in flags.commits for name in ours]
    for name in flags.systems:
        try:
            system = plan.system(name)
        except (KeyError, ValueError):
            parser.error(f"{name!r} is not a system, or its settings are not KEY=VALUE")
        venv = system.venv if set(system.cases) & set(flags.cases) else None
        if venv and not (flags.venvs / f".venv-{venv}").is_dir():
            parser.error(f"{flags.venvs} has no .venv-{venv}; `make bench` installs it")
    return flags


def _conditions(flags: argparse.Namespace) -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True)
    return {
        "commit": commit.stdout.decode().strip(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "load_before": os.getloadavg()[0],
        "python": platform.python_version(),
        "batch_size": BATCH_SIZE,
        "repeats": flags.repeats,
        "seconds": flags.seconds,
    }


def _tape(workload: str) -> Tape:
    if workload == "robot":
        return Tape(**robot_tape())
    if workload in ("game", "camera"):
        return game_tape() if workload == "game" else camera_tape()
    widths = {"small": 17, "goals": 28, "tokens": 1}  # rollouts need no tape
    return noise_tape(widths[workload]) if workload in widths else record(workload)


def main() -> None:
    flags = _flags()
    require_only_loopback()
    started_at, rows = time.monotonic(), []
    results = {"conditions": _conditions(flags), "rows": rows}
    flags.out.mkdir(parents=True, exist_ok=True)
    for workload in flags.workloads:
        with tempfile.TemporaryDirectory() as folder:
            _tape(workload).save(Path(folder))
            for case in (case for case in flags.cases if workload in plan.CASES[case]):
                print(
                    f"{time.monotonic() - started_at:4.0f} s  {case}, {workload}", file=sys.stderr
                )
                rows += measure(case, workload, Path(folder), flags)
                (flags.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if not rows:
        raise SystemExit("none of these systems has such a case on these workloads")
    (flags.out / "results.md").write_text(text := markdown(results))
    draw(results, flags.out / "results.png")
    print(f"{text}\nWritten to {flags.out} after {time.monotonic() - started_at:.0f} s.")


if __name__ == "__main__":
    main()
