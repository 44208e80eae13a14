"""Installs apex-replay as users do, each way in a fresh environment, and runs the main job."""

import json
import re
import sys
import tomllib
import zipfile

import pytest

from building import MAIN_JOB, attempt, copy_sources, need, run
from installation import CONSTRAINTS, Installation, numbers
from support import ROOT, missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PACKAGES = (
    "apex_replay",
    "apex_replay_adapters",
    "apex_replay_cli",
    "apex_replay_core",
    "apex_replay_proto",
    "apex_replay_server",
)
PROTOCOLS = ("v1/replay", "v1/storage", "v1/monitor", "standard/health", "standard/reflection")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PAGE = "apex_replay_server/dashboard/page"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    need("cc")
    sources = copy_sources(tmp_path_factory.mktemp("sources"))
    # With no flags, this builds the sdist and then the wheel from it.
    built = attempt(sys.executable, "-m", "build", cwd=sources, env={"PYTHONDONTWRITEBYTECODE": ""})
    assert built.returncode == 0, built.stdout[-4000:] + built.stderr[-4000:]
    assert not re.findall(r"(?im)^.*warning(?!s\.py).*", built.stdout + built.stderr)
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
        *(f"apex_replay_proto/{name}.proto" for name in PROTOCOLS),
        *(f"apex_replay_proto/{name}_pb2.pyi" for name in PROTOCOLS),
        *(f"{PAGE}/{file.name}" for file in (ROOT / "server" / PAGE).iterdir()),
        "apex_replay/_recording/kernels/_native.abi3.so",
        "apex_replay_core/codec/kernels/_native.abi3.so",
        "apex_replay_server/table/kernels/_native.abi3.so",
    }


def test_the_wheel_runs_on_the_newest_dependencies(wheel, tmp_path):
    installation = Installation(tmp_path, wheel)
    pinned = re.search(r"^protobuf==(.*)", CONSTRAINTS.read_text(), re.MULTILINE)[1]
    assert installation.protobuf_version() >= numbers(pinned)
    assert "using the C kernels" in installation.run_main_job()


def test_the_wheel_runs_on_the_newest_python(wheel, tmp_path):
    newest = max(re.findall(r"Python :: (3\.\d+)", str(PROJECT["classifiers"])), key=numbers)
    need(f"python{newest}")
    installation = Installation(tmp_path, wheel, python=f"python{newest}")
    assert installation.python("--version").startswith(f"Python {newest}.")
    assert "using the C kernels" in installation.run_main_job()
    # As the workflow runs it on the wheels of every platform.
    embedded = installation.python(MAIN_JOB, env={"APEX_REPLAY_KERNELS": "c"})
    assert sum(json.loads(embedded)) == 1000


def test_the_wheel_runs_on_the_oldest_dependencies(wheel, tmp_path):
    if sys.version_info >= (3, 12):
        missing("Python 3.11, for which the oldest dependencies were built")
    floors = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["atari"]]
    oldest = [requirement.replace(">=", "==") for requirement in floors]
    installation = Installation(tmp_path, wheel, *oldest, "hypothesis", "pytest", "pytest-timeout")
    assert installation.protobuf_version()[:2] == (4, 25)
    assert "using the C kernels" in installation.run_main_job()
    # What one short job does not reach. The floors of grpcio, psutil and ale-py rest on these.
    tests = [
        ROOT / "tests/client/recording/test_atari.py",
        ROOT / "tests/server/rpc/test_bad_clients.py",
    ]
    chosen = ["-m", "slow or not slow", "-k", "atari or idle_client or connections"]
    installation.python("-m", "pytest", "-p", "no:cacheprovider", *chosen, *tests)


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
