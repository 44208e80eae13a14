"""What the packaging and image tests share."""

import os
import shutil
import subprocess
from pathlib import Path

from support import ROOT, missing

MAIN_JOB = Path(__file__).with_name("main_job.py")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


def users_environment():
    """This process's environment, less whatever would steer apex-replay, Python or git."""
    steering = ("APEX_REPLAY_", "PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    return {name: value for name, value in os.environ.items() if not name.startswith(steering)}


def attempt(*command, env=None, timeout_s=600, **options):
    return subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout_s,
        env=users_environment() | (env or {}),
        **options,
    )


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


def copy_sources(target):
    """The working tree without what git ignores, so that a build neither litters nor borrows."""
    need("git")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    return target
