"""Checkpoints keep the steps, and never clear or double a shared table."""

import base64
import copy
import json
import multiprocessing
import pickle
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import CheckpointCallback

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.sb3 import PrioritizedDQN, ReplayBuffer, _on_table
from apex_replay_server import Local
from sb3_tasks import assert_same_rows, distinct_rows, model_of, noise

pytestmark = pytest.mark.slow


def trainer(**buffer_keywords):
    keywords = {"n_steps": 3, **buffer_keywords}
    return model_of(noise("dict"), replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=keywords)


def size_of(address):
    with ar.Client(address) as client:
        return client.info().size


def test_a_saved_buffer_has_its_steps_and_goes_on():
    first, second = trainer(), trainer()
    second.save_replay_buffer("empty")
    first.learn(100, CheckpointCallback(50, "run", save_replay_buffer=True))
    first.save_replay_buffer("buffer")
    second.load_replay_buffer("buffer")
    assert_same_rows(distinct_rows(second.replay_buffer), distinct_rows(first.replay_buffer))
    assert second.learn(20).replay_buffer.size() == second.replay_buffer.client.info().size == 120
    second.load_replay_buffer("run/rl_model_replay_buffer_50_steps")
    assert second.replay_buffer.client.info().size == 49  # the callback comes before the add
    second.load_replay_buffer("empty")
    assert second.learn(8).replay_buffer.client.info().size == 8


def test_prioritized_dqn_keeps_its_options_and_priorities():
    model = model_of(noise(), PrioritizedDQN, alpha=0.5, n_steps=2, learning_starts=20).learn(100)
    model.save("model")
    model.save_replay_buffer("buffer")
    model.save("both", include=["replay_buffer"])
    loaded = PrioritizedDQN.load("model", noise())
    assert (loaded.replay_buffer.alpha, loaded.replay_buffer.n_steps) == (0.5, 2)
    loaded.load_replay_buffer("buffer")
    priorities = next(model.replay_buffer.client.scan()).priority
    assert np.ptp(priorities) > 1
    for each in (loaded, PrioritizedDQN.load("both", noise())):
        assert next(each.replay_buffer.client.scan()).priority.tolist() == priorities.tolist()
        assert each.learn(8, reset_num_timesteps=False).replay_buffer.size() == 108


def test_a_shared_table_is_neither_cleared_nor_doubled(serve, caplog):
    address = serve(shards=2, capacity=2000).address
    model = trainer(address=address).learn(100)
    model.save("model")
    model.save_replay_buffer("buffer")
    loaded = sb3.DQN.load("model", noise("dict"))
    loaded.load_replay_buffer("buffer")
    assert loaded.replay_buffer.size() == 100
    assert "are not loaded, since the shared table has items" in caplog.text

    model.replay_buffer.client.clear()
    models, together = [trainer(address=address) for _ in range(3)], threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda each: (together.wait(), each.load_replay_buffer("buffer")), models))
    assert size_of(address) == 100


def test_a_checkpoint_outlives_its_service(serve, monkeypatch, caplog):
    monkeypatch.setattr(_on_table, "_PROBE_S", 0.3)
    server = serve(capacity=2000)
    model = trainer(address=server.address).learn(100)
    model.save("model")
    model.save_replay_buffer("buffer")
    model.replay_buffer.close()
    server.close()
    loaded = sb3.DQN.load("model", noise("dict"))
    loaded.load_replay_buffer("buffer")
    assert "move_to(address)" in caplog.text
    loaded.save_replay_buffer("again")
    loaded.load_replay_buffer("again")
    loaded.replay_buffer.move_to(address := serve(capacity=2000).address)
    assert loaded.learn(8).replay_buffer.size() == size_of(address) == 108


def all_bytes_of(path):
    """A saved model's files, with the pickles inside its JSON decoded."""
    with zipfile.ZipFile(path) as archive:
        parts = [archive.read(name) for name in archive.namelist()]
        entries = json.loads(archive.read("data")).values()
    pickles = [
        each[":serialized:"] for each in entries if isinstance(each, dict) and ":type:" in each
    ]
    return b"".join([*parts, *map(base64.b64decode, pickles)])


@pytest.mark.parametrize("algorithm", [sb3.DQN, PrioritizedDQN])
def test_a_token_reaches_no_file(serve, monkeypatch, algorithm):
    (token := Path("token")).write_text("correct horse")
    keywords = {"address": serve(token_file=token, capacity=2000).address, "token": "correct horse"}
    own = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": keywords}
    model = model_of(noise(), algorithm, **own).learn(8)
    model.save("model")
    model.save("both", include=["replay_buffer"])
    model.save_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    assert model.replay_buffer.size() == 8
    model.save_replay_buffer("again")
    files = ["model.zip", "both.zip"]
    for name in files[:]:
        loaded = algorithm.load(name, replay_buffer_kwargs=keywords)
        assert loaded.replay_buffer.size() == 8
        loaded.save(f"again_{name}", include=["replay_buffer"])
        files.append(f"again_{name}")
    written = [*map(all_bytes_of, files), *(path.read_bytes() for path in Path().glob("*.pkl"))]
    assert len(written) == 6
    assert all(keywords["address"].encode() in each and b"horse" not in each for each in written)
    assert keywords["token"] == "correct horse"

    with pytest.raises(ar.AccessDenied):
        algorithm.load("model").replay_buffer.size()
    monkeypatch.setenv("APEX_REPLAY_TOKEN", "correct horse")
    assert algorithm.load("model").replay_buffer.size() == 8


def test_a_copy_or_a_child_process_stays_on_the_shared_table_with_its_token(serve):
    (token := Path("token")).write_text("correct horse")
    address = serve(token_file=token, capacity=2000).address
    model = trainer(address=address, token="correct horse").learn(8)
    ours, childs = multiprocessing.Pipe()
    ours.send(model.replay_buffer)
    copies = [copy.deepcopy(model.replay_buffer), childs.recv()]
    assert model.learn(8).replay_buffer.size() == 16
    assert [each.size() for each in copies] == [16, 16]


def test_a_model_on_a_local_of_the_users_can_be_saved():
    model = trainer(address=(replay := Local(capacity=2000))).learn(40)
    model.save("model")
    model.save_replay_buffer("buffer")
    loaded = sb3.DQN.load("model")
    loaded.load_replay_buffer("buffer")
    assert (loaded.replay_buffer.address, loaded.replay_buffer.client.info().size) == (None, 40)
    model.load_replay_buffer("buffer")
    assert model.learn(8).replay_buffer.size() == size_of(replay) == 48


def test_a_private_run_gets_a_shared_tables_steps_and_stays_private(serve):
    shared = trainer(address=(address := serve(shards=2, capacity=2000).address)).learn(100)
    shared.save_replay_buffer("buffer")
    rows = distinct_rows(shared.replay_buffer)
    shared.learn(20).replay_buffer.close()
    for model in (trainer(), model_of(noise("dict"))):
        model.load_replay_buffer("buffer")
        assert_same_rows(distinct_rows(model.replay_buffer), rows)
        assert model.learn(8).replay_buffer.size() == 108
    unpickled = pickle.loads(Path("buffer.pkl").read_bytes())
    assert (unpickled.address, unpickled.client.info().size) == (None, 100)
    assert size_of(address) == 120


def test_a_shared_run_loads_a_private_buffer_into_its_table_or_refuses(serve):
    trainer().learn(40).save_replay_buffer("own")
    model = trainer(address=(address := serve(capacity=2000).address))
    model.load_replay_buffer("own")
    assert model.learn(8).replay_buffer.size() == size_of(address) == 48
    with pytest.raises(ar.InvalidInput, match="has 48 steps of its own, so the buffer's 40"):
        model.load_replay_buffer("own")

    private = trainer().learn(20).replay_buffer
    with pytest.raises(ar.InvalidInput, match="has 48 steps of its own, so the buffer's 20"):
        private.move_to(address)
    assert (private.address, private.client.info().size, size_of(address)) == (None, 20, 48)


def test_a_checkpoint_is_not_dropped_for_a_few_steps_or_a_small_table(monkeypatch):
    monkeypatch.setattr(_table, "_STILL_S", 0.1)
    trainer(address=Local(capacity=2000)).learn(100).save_replay_buffer("buffer")
    with pytest.raises(ar.InvalidInput, match="100 steps, but the table's capacity is 50"):
        trainer(address=Local(capacity=50)).load_replay_buffer("buffer")
    restarted = Local(capacity=2000)
    trainer(address=restarted).learn(4).replay_buffer.close()
    with pytest.raises(ar.InvalidInput, match="has 4 steps of its own"):
        trainer(address=restarted).load_replay_buffer("buffer")
    between_trims = trainer(address=Local(capacity=90))
    between_trims.load_replay_buffer("buffer")
    assert between_trims.replay_buffer.size() >= 90


def test_the_loading_model_decides_how_steps_are_drawn():
    model_of(noise(), PrioritizedDQN, learning_starts=20).learn(200).save_replay_buffer("buffer")
    plain = model_of(noise())
    plain.load_replay_buffer("buffer")
    assert np.ptp(plain.replay_buffer.client.sample(200).probability) == 0
    other = model_of(noise(), PrioritizedDQN, n_steps=3, gamma=0.5, alpha=1, learning_starts=0)
    other.load_replay_buffer("buffer")
    assert other.learn(8).replay_buffer.client.info().options["alpha"] == 1
    assert other.replay_buffer.sample(200).discounts.min() == 0.125
    with pytest.raises(ar.InvalidInput, match=r"alpha is 0\.6, but only a PrioritizedDQN"):
        pickle.loads(Path("buffer.pkl").read_bytes()).sample(4)

    wider = model_of(noise(envs=2))
    wider.load_replay_buffer("buffer")
    with pytest.raises(ar.InvalidInput, match="the buffer was made for 1 environments"):
        wider.learn(8)
