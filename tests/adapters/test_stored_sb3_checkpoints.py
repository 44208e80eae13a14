"""Every later release must load tests/fixtures/checkpoints-2-sb3, from 0.2. Never write it again.

Each buffer there has the steps 0 to 5, whose rewards are those numbers. They are one terminated
episode, except in her_running.pkl, whose last two steps are of a running one.
"""

import base64
import json
import pickle
import zipfile

import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.envs import BitFlippingEnv

from apex_replay_adapters.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from sb3_tasks import discounts_of, distinct_rows, model_of, noise
from support import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / "tests/fixtures/checkpoints-2-sb3"
# With n_steps=3 and gamma=0.5.
RETURNS = [0 + 1 / 2 + 2 / 4, 1 + 2 / 2 + 3 / 4, 2 + 3 / 2 + 4 / 4, 3 + 4 / 2 + 5 / 4, 4 + 5 / 2, 5]


def loaded(algorithm, name):
    return algorithm.load(FOLDER / name, noise(), device="cpu")


def returns_of(buffer):
    return distinct_rows(buffer, by="observations.")["rewards."].flatten().tolist()


def test_an_n_step_buffer():
    model = model_of(noise(), replay_buffer_class=ReplayBuffer)
    model.load_replay_buffer(FOLDER / "n_step.pkl")
    assert returns_of(model.replay_buffer) == RETURNS
    assert returns_of(loaded(sb3.DQN, "n_step_with_buffer.zip").replay_buffer) == RETURNS


def test_a_model_whose_options_would_now_be_refused_goes_on_as_it_trained():
    """It has n_steps=2 and gamma=0.9, and its buffer had n_steps=3, gamma=0.5 and alpha=0.6."""
    assert discounts_of(loaded(sb3.DQN, "contradictory.zip").learn(40).replay_buffer)[0] == 0.125


def test_prioritized_dqn():
    model = loaded(PrioritizedDQN, "prioritized.zip")
    model.load_replay_buffer(FOLDER / "prioritized.pkl")
    client = model.replay_buffer.client
    assert next(client.scan()).priority == pytest.approx([1, 2, 3, 4, 5, 6], abs=1e-5)
    assert client.info().options["alpha"] == 0.5
    assert returns_of(model.replay_buffer) == RETURNS
    model._setup_learn(1)
    model.train(1, 4)


def test_a_shared_table_with_a_token_and_more_steps_than_buffer_size():
    model = loaded(sb3.DQN, "shared.zip")
    assert model.replay_buffer.address is not None
    assert b"not a secret" not in pickle.dumps(model.replay_buffer_kwargs)
    model.replay_buffer.move_to(None)
    model.load_replay_buffer(FOLDER / "shared.pkl")
    assert returns_of(model.replay_buffer) == [*range(6)]
    assert b"not a secret" not in pickle.dumps(model.replay_buffer)


def test_a_model_with_its_buffer_does_not_save_its_token_again():
    def has_token(path):
        entries = json.loads(zipfile.ZipFile(path).read("data")).values()
        pickles = [each.get(":serialized:", "") for each in entries if isinstance(each, dict)]
        decoded = b"".join(map(base64.b64decode, pickles))
        return b"not a secret" in decoded + str(entries).encode()

    assert has_token(FOLDER / "token_with_buffer.zip")
    model = sb3.DQN.load(FOLDER / "token_with_buffer.zip", device="cpu")
    model.save("with.zip", include=["replay_buffer"])
    model.save("without.zip")
    assert not has_token("with.zip")
    assert not has_token("without.zip")
    assert sb3.DQN.load("with.zip").replay_buffer.client.info().size == 6


@pytest.mark.parametrize(("truncates", "steps"), [(True, 6), (False, 4)])
def test_hindsight_with_a_running_episode(truncates, steps):
    model = model_of(BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer)
    model.load_replay_buffer(FOLDER / "her_running.pkl", truncate_last_traj=truncates)
    assert next(model.replay_buffer.client.scan()).data["reward"].tolist() == [*range(steps)]
    assert model.learn(8).replay_buffer.sample(4).rewards.shape == (4, 1)
