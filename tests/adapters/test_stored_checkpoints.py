"""Every later release must load tests/fixtures/checkpoints-1. Never write it again.

Each buffer there has the steps 0 to 5 of one episode, whose rewards are those numbers.
"""

import pytest
from stable_baselines3.common.envs import BitFlippingEnv

from apex_replay_adapters import sb3, torchrl
from sb3_tasks import model_of, noise
from support import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / "tests/fixtures/checkpoints-1"


@pytest.mark.parametrize("name", ["sb3", "sb3_her"])
def test_stable_baselines3(name):
    is_her = name == "sb3_her"
    kind = sb3.HerReplayBuffer if is_her else sb3.ReplayBuffer
    model = model_of(BitFlippingEnv(3) if is_her else noise(), replay_buffer_class=kind)
    model.load_replay_buffer(FOLDER / f"{name}.pkl")
    assert next(model.replay_buffer.client.scan()).data["reward"].tolist() == [*range(6)]
    assert model.learn(8).replay_buffer.size() == 14
    assert model.replay_buffer.sample(4).rewards.shape == (4, 1)


def test_torchrl():
    buffer = torchrl.ReplayBuffer(slice_len=6)
    buffer.loads(FOLDER / "torchrl")
    assert buffer.sample(6)["next", "reward"].flatten().tolist() == [*range(6)]
