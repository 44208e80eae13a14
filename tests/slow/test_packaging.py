"""Installs apex-replay as users do, each way in a fresh environment, and runs the main job."""

import json
import re
import sys
import tomllib
import venv
import zipfile

import pytest
from building import MAIN_JOB, copy_sources, need, run, users_environment

from support import ROOT, missing, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PACKAGES = ("apex_replay", "apex_replay_cli", "apex_replay_proto", "apex_replay_server")
CONSTRAINTS = ROOT / "constraints.txt"


class Installation:
    """A fresh virtual environment, used from a folder that is outside any checkout."""

    def __init__(self, folder, *requirements, env=None):
        self._folder, self._bin = folder, folder / "venv/bin"
        venv.create(folder / "venv", symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self._bin / "python"]
        run(*pip, "install", "--no-compile", *requirements, env=env, cwd=folder)

    def python(self, *arguments):
        return run(self._bin / "python", "-I", *arguments, cwd=self._folder)

    def protobuf_version(self):
        """As reported once the committed stubs have loaded, with no warning about their age."""
        code = (
            "import apex_replay_proto.v1.replay_pb2_grpc, google.protobuf as protobuf; "
            "print(protobuf.__version__)"
        )
        return numbers(self.python("-W", "error::UserWarning", "-c", code))

    def run_main_job(self):
        """Runs the job and `status` against `serve`, and returns the service's log."""
        command = self._bin / "apex-replay"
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    need("cc")
    sources = copy_sources(tmp_path_factory.mktemp("sources"))
    # With no flags, this builds the sdist and then the wheel from it.
    run(sys.executable, "-m", "build", cwd=sources)
    (wheel,) = sources.glob("dist/*.whl")
    return wheel


def test_one_wheel_holds_the_packages_their_types_the_protocol_and_the_kernels(wheel):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {
        path.relative_to(package.parent).as_posix()
        for name in PACKAGES
        for package in wheel.parent.parent.glob(f"*/{name}")
        for path in package.rglob("*.py")
    }
    assert names == modules | {f"{package}/py.typed" for package in PACKAGES} | {
        "apex_replay_proto/v1/replay.proto",
        "apex_replay_proto/v1/replay_pb2.pyi",
        "apex_replay_proto/kernels/_native.abi3.so",
        "apex_replay_server/memory/kernels/_native.abi3.so",
    }


def test_the_wheel_runs_on_the_newest_dependencies(wheel, tmp_path):
    installation = Installation(tmp_path, wheel)
    pinned = re.search(r"^protobuf==(.*)", CONSTRAINTS.read_text(), re.MULTILINE)[1]
    assert installation.protobuf_version() >= numbers(pinned)
    assert "using the C kernels" in installation.run_main_job()


def test_the_wheel_runs_on_the_oldest_dependencies(wheel, tmp_path):
    if sys.version_info >= (3, 12):
        missing("Python 3.11, for which the oldest dependencies were built")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    installation = Installation(tmp_path, wheel, *oldest)
    assert installation.protobuf_version()[:2] == (4, 25)
    assert "using the C kernels" in installation.run_main_job()


def test_an_install_from_a_git_url_runs(tmp_path):
    need("cc")
    repository = copy_sources(tmp_path / "repository")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Sources"]):
        run(*git, *step, cwd=repository)
    installation = Installation(tmp_path, "--constraint", CONSTRAINTS, f"git+{repository.as_uri()}")
    assert "using the C kernels" in installation.run_main_job()


def test_an_install_with_no_compiler_runs_and_says_that_it_is_slower(tmp_path):
    sources = copy_sources(tmp_path / "sources")
    no_compiler = {"CC": str(tmp_path / "absent")}
    installation = Installation(tmp_path, "--constraint", CONSTRAINTS, sources, env=no_compiler)
    assert not list(tmp_path.glob("venv/**/_native.*"))
    assert "using the NumPy kernels, which are slower" in installation.run_main_job()
