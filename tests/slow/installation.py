"""apex-replay as a user has it: installed, away from any checkout."""

import json
import re
import sys

from building import MAIN_JOB, run, users_environment
from support import ROOT, running

CONSTRAINTS = ROOT / "constraints.txt"


class Installation:
    """A fresh virtual environment, used from a folder that is outside any checkout."""

    def __init__(self, folder, *requirements, env=None, python=sys.executable):
        self._folder, self.bin = folder, folder / "venv/bin"
        run(python, "-m", "venv", "--without-pip", folder / "venv")
        pip = [python, "-m", "pip", "--python", self.bin / "python"]
        run(*pip, "install", "--no-compile", *requirements, env=env, cwd=folder)

    def python(self, *arguments, env=None):
        return run(self.bin / "python", "-I", *arguments, cwd=self._folder, env=env)

    def protobuf_version(self):
        """As reported once the committed stubs have loaded, with no warning about their age."""
        code = (
            "import apex_replay_proto.v1.replay_pb2_grpc, google.protobuf as protobuf; "
            "print(protobuf.__version__)"
        )
        return numbers(self.python("-W", "error::UserWarning", "-c", code))

    def run_main_job(self):
        """Runs the job and `status` against `serve`, and returns the service's log."""
        command = self.bin / "apex-replay"
        serve = [command, "serve", "--port", "0", "--shards", "2"]
        with running(serve, cwd=self._folder, env=users_environment()) as service:
            line = service.stdout.readline()
            assert line.startswith("listening on "), service.stderr.read()
            address = line.split()[-1]
            assert sum(json.loads(self.python(MAIN_JOB, address))) == 1000
            assert "1,000" in run(command, "status", address, cwd=self._folder)
            service.terminate()
            _, log = service.communicate(timeout=20)
        assert service.returncode == 0, log
        assert "Traceback" not in log
        return log


def numbers(version):
    return tuple(map(int, re.findall(r"\d+", version)))
