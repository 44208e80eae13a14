"""Checkpoints keep the steps, and never clear or double a shared table."""

import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import CheckpointCallback

import apex_replay as ar
from apex_replay_adapters.sb3 import PrioritizedDQN, ReplayBuffer, _buffer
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
    monkeypatch.setattr(_buffer, "_PROBE_S", 0.3)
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


def test_a_token_reaches_a_file_only_with_a_warning(serve):
    (token := Path("token").resolve()).write_text("correct horse")
    address = serve(token_file=token, capacity=2000).address
    with pytest.warns(UserWarning, match="will write this token"):
        trainer(address=address, token="correct horse")
    model = trainer(address=address, token=token).learn(8)
    model.save("model")
    model.save_replay_buffer("buffer")
    assert (
        b"horse" not in zipfile.ZipFile("model.zip").read("data") + Path("buffer.pkl").read_bytes()
    )
    assert sb3.DQN.load("model").replay_buffer.size() == 8


def test_a_local_of_the_users_is_saved_as_its_steps():
    with pytest.warns(UserWarning, match="exclude="):
        model = trainer(address=Local(capacity=2000)).learn(40)
    model.save("model", exclude=["replay_buffer_kwargs"])
    model.save_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    assert (model.replay_buffer.address, model.replay_buffer.client.info().size) == (None, 40)


def test_a_load_says_that_it_leaves_the_models_table_and_can_move_there(serve, caplog):
    trainer().learn(40).save_replay_buffer("own")
    model = trainer(address=(address := serve(capacity=2000).address))
    model.load_replay_buffer("own")
    assert "uses a table of its own" in caplog.text
    model.learn(8).replay_buffer.move_to(address)
    assert model.learn(8).replay_buffer.size() == size_of(address) == 56


def test_a_buffer_with_other_options_than_the_model_is_named(caplog):
    model_of(noise(), PrioritizedDQN, learning_starts=20).learn(200).save_replay_buffer("buffer")
    for model, message in [
        (model_of(noise(), PrioritizedDQN, n_steps=3, learning_starts=0), "n_steps=3, but its"),
        (model_of(noise(envs=2)), "2 environments, but the buffer was made for 1"),
    ]:
        model.load_replay_buffer("buffer")
        with pytest.raises(ar.InvalidInput, match=message):
            model.learn(8)
    model.train(3)
    assert "no importance weights" in caplog.text
