import contextlib
import gc
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import apex_replay as ar
from apex_replay_server import Local, Server
from support import emptied, free_port, missing

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

collect_ignore = ["adapters"]  # see its conftest.py

# Tests start hundreds of processes, and most of their time would go into starting.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would its children, but tests send it to both.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if "transport" in metafunc.fixturenames and marked("both") and not marked("service_only"):
        marks = [pytest.mark.slow] if marked("slow_on_a_service") else []
        metafunc.parametrize("transport", [pytest.param("grpc", marks=marks), "local"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A Local is one shard, so a case for more would only repeat the case for one."""

    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("transport") == "local" and params.get("shards", 1) > 1

    items[:] = [item for item in items if not is_repeat(item)]


def pytest_collection_finish():
    """Many tests collect garbage, which need not walk through pytest's own objects each time."""
    gc.freeze()


@pytest.fixture
def transport():
    """What `serve`, `address` and `client` lead to. Tests marked `both` also get "local"."""
    return "grpc"


@pytest.fixture
def serve(transport):
    """Starts services of the test's own, on free ports. A Local is one shard, whatever is asked."""
    with contextlib.ExitStack() as stack:

        def open_local(shards=1, **options):
            replay = stack.enter_context(Local(**options))
            return SimpleNamespace(address=replay, close=replay.close)

        def start(**options):
            return stack.enter_context(Server(**{"port": 0, **options}))

        yield open_local if transport == "local" else start


@pytest.fixture
def peers(serve):
    """The addresses of a cluster of three, and a function that starts one of them."""
    ports = set()
    while len(ports) < 3:
        ports.add(free_port())
    addresses = [f"127.0.0.1:{port}" for port in ports]

    def start(index, **options):
        options = {"alpha": 1, "epsilon": 0, "peers": ",".join(addresses)} | options
        return serve(port=addresses[index].split(":")[1], shard_index=index, **options)

    return addresses, start


# With alpha 1 and epsilon 0, a priority is its mass and the value that was given.
_PLAIN = {"alpha": 1, "epsilon": 0, "capacity": 300_000}


@pytest.fixture(scope="session")
def shared_server():
    with Server(port=0, **_PLAIN) as server:
        yield server


@pytest.fixture(scope="session", params=["local", pytest.param("grpc", marks=pytest.mark.slow)])
def shared_either(request):
    """For property tests, which empty it for each example."""
    if request.param == "grpc":
        yield request.getfixturevalue("shared_server")
        return
    with Local(**_PLAIN) as replay:
        yield SimpleNamespace(address=replay)


@pytest.fixture(scope="session")
def shared_sharded_server():
    with Server(port=0, shards=3, **_PLAIN) as server:
        yield server


@pytest.fixture
def address(transport, serve, request):
    """An empty table on one shard, with alpha 1 and epsilon 0."""
    if transport == "local":
        return serve(**_PLAIN).address
    return emptied(request.getfixturevalue("shared_server"))


@pytest.fixture
def sharded_address(shared_sharded_server):
    """An empty table on three shards, with alpha 1 and epsilon 0."""
    return emptied(shared_sharded_server)


@pytest.fixture
def client(address):
    with ar.Client(address, timeout=20) as client:
        yield client


@pytest.fixture
def sharded_client(sharded_address):
    with ar.Client(sharded_address, timeout=20) as client:
        yield client


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    """Certificates that sign themselves, by name, and their keys."""
    if not shutil.which("openssl"):
        missing("openssl")
    folder, made = tmp_path_factory.mktemp("pems"), {}
    for name in ("server", "client", "stranger"):
        made[name] = {"cert": folder / f"{name}.pem", "key": folder / f"{name}.key"}
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}.test,IP:127.0.0.1"]
        files = ["-out", made[name]["cert"], "-keyout", made[name]["key"]]
        subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return made
