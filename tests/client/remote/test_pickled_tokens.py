"""A token that was given as text reaches other processes of multiprocessing, and no pickle."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest

import apex_replay as ar
from apex_replay_server import Server

TOKEN = "correct horse battery"


class OwnClient(ar.Client):
    def __init__(self, address, secret):
        super().__init__(address, token=secret)


class PickledInside:
    """Pickles its value by itself, as the wrappers around vector environments' arguments do."""

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return cloudpickle.dumps(self.value)

    def __setstate__(self, state):
        self.value = pickle.loads(state)


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("secret") / "token").write_text(TOKEN)
    return path


@pytest.fixture(scope="module")
def guarded(token_file):
    with Server(port=0, token_file=token_file) as server:
        yield server.address


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda kind=kind: kind("localhost:1", token=TOKEN)
            for kind in (ar.Client, ar.Learner, ar.Actor, ar.StepActor)
        ),
        lambda: ar.SequenceActor("localhost:1", length=4, token=TOKEN),
        lambda: OwnClient("localhost:1", TOKEN),
        lambda: OwnClient("localhost:1", secret=TOKEN),
        lambda: ar.Learner("localhost:2", token=ar.Client("localhost:1", token=TOKEN)),
    ],
)
def test_no_pickle_has_the_token(make):
    with make() as client:
        for each in (client, copy.copy(client), copy.deepcopy(client)):
            assert TOKEN.encode() not in cloudpickle.dumps(each)
            for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
                assert TOKEN.encode() not in pickle.dumps(each, protocol)


def test_a_loaded_client_reads_the_variable_or_says_why_it_has_no_token(
    guarded, token_file, monkeypatch
):
    saved = pickle.dumps(ar.Client(guarded, token=TOKEN))
    with pytest.raises(ar.AccessDenied, match=r"APEX_REPLAY_TOKEN.*came from a pickle"):
        pickle.loads(saved).info()
    assert pickle.loads(pickle.dumps(ar.Client(guarded, token=token_file))).tables() == ["replay"]
    monkeypatch.setenv("APEX_REPLAY_TOKEN", TOKEN)
    assert pickle.loads(saved).tables() == ["replay"]


def test_a_copy_in_memory_and_a_client_that_is_given_another_have_the_token(guarded):
    first = ar.Client(guarded, token=TOKEN)
    second = ar.Client(guarded, token=first)
    first.close()
    copies = [copy.copy(first), copy.deepcopy(second), copy.deepcopy(OwnClient(guarded, TOKEN))]
    for client in (second, *copies):
        with client:
            assert client.tables() == ["replay"]


def insert_one(client):
    with getattr(client, "value", client) as own:
        own.insert({"x": [1]})


def insert_with_each(*clients):
    for client in clients:
        insert_one(client)


@pytest.mark.slow
def test_a_spawned_child_and_a_pool_receive_the_token(guarded):
    spawn = multiprocessing.get_context("spawn")
    with ar.Client(guarded, token=TOKEN) as client:
        child = spawn.Process(target=insert_with_each, args=(client, PickledInside(client)))
        child.start()
        with ProcessPoolExecutor(1, spawn) as pool:
            pool.submit(insert_one, client).result()
        child.join()
        assert client.info().size == 3
