import contextlib

import pytest
from hypothesis import HealthCheck, settings

import apex_replay as ar
from apex_replay_server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def serve():
    """Starts services of the test's own, on free ports."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(**{"port": 0, **options}))


@pytest.fixture(scope="session")
def _shared_servers():
    # With alpha 1 and epsilon 0, a priority is its mass and the value that was given.
    options = {"port": 0, "alpha": 1, "epsilon": 0, "capacity": 300_000}
    with Server(**options) as one, Server(shards=3, **options) as three:
        yield one, three


def _emptied(server):
    with ar.Client(server.address) as client:
        client.clear()
    return server.address


@pytest.fixture
def address(_shared_servers):
    """An empty table on one shard, with alpha 1 and epsilon 0."""
    return _emptied(_shared_servers[0])


@pytest.fixture
def sharded_address(_shared_servers):
    """An empty table on three shards, with alpha 1 and epsilon 0."""
    return _emptied(_shared_servers[1])


@pytest.fixture
def client(address):
    with ar.Client(address, timeout=20) as client:
        yield client


@pytest.fixture
def sharded_client(sharded_address):
    with ar.Client(sharded_address, timeout=20) as client:
        yield client
