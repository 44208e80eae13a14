"""Stable-Baselines3 with device="cuda"."""

import numpy as np
import pytest

from gpu import keep_busy, needed, needs_gpu, torch
from support import assert_same

sb3 = needed("stable_baselines3")
ours = needed("apex_replay_adapters.sb3")
pytestmark = [needs_gpu, pytest.mark.both]

SMALL = {"learning_starts": 100, "buffer_size": 1000, "batch_size": 32, "seed": 0, "device": "cuda"}


@pytest.fixture
def where(transport, serve):
    """The buffer's keywords for its own table, or for a service's."""
    return {} if transport == "local" else {"address": serve(alpha=0.6, capacity=1000).address}


@pytest.mark.parametrize("n_steps", [1, 3])
def test_samples_are_whole_while_the_gpu_is_busy(where, n_steps):
    spaces = needed("gymnasium").spaces
    images = np.random.default_rng(0).integers(256, size=(101, 1, 4, 84, 84), dtype=np.uint8)
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = ours.ReplayBuffer(
        1000, space, spaces.Discrete(100), "cuda", n_steps=n_steps, gamma=0.99, **where
    )
    for t in range(100):
        buffer.add(images[t], images[t + 1], np.array([t]), np.ones(1), np.array([t == 99]), [{}])
    assert buffer.client.info().size == 100
    keep_busy()
    for samples in [buffer.sample(256) for _ in range(10)]:
        assert all(tensor.is_cuda for tensor in samples if tensor is not None)
        t = samples.actions[:, 0].cpu().numpy()
        after = np.minimum(t + n_steps, 100)
        assert_same(samples.observations.cpu().numpy(), images[t, 0])
        assert_same(samples.next_observations.cpu().numpy(), images[after, 0])
        assert samples.dones[:, 0].tolist() == (after == 100).tolist()
    buffer.close()


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3", "PrioritizedDQN", "HER"])
def test_training_and_a_checkpoint(where, name, tmp_path):
    algorithm = {"PrioritizedDQN": ours.PrioritizedDQN, "HER": sb3.DQN}.get(name) or vars(sb3)[name]
    task = ("MlpPolicy", "CartPole-v1" if "DQN" in name else "Pendulum-v1")
    kind = ours.HerReplayBuffer if name == "HER" else ours.ReplayBuffer
    if name == "HER":
        task = ("MultiInputPolicy", needed("stable_baselines3.common.envs").BitFlippingEnv(4))
    model = algorithm(*task, replay_buffer_class=kind, replay_buffer_kwargs=where, **SMALL)
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    after = torch.nn.utils.parameters_to_vector(model.learn(160).policy.parameters())
    assert after.is_cuda
    assert after.isfinite().all()
    assert not torch.equal(before, after)
    priorities = next(model.replay_buffer.client.scan()).priority
    assert (len(set(priorities)) > 50) == (name == "PrioritizedDQN")

    model.save_replay_buffer(tmp_path / "buffer.pkl")
    model.replay_buffer.close()
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    assert model.replay_buffer.sample(8).rewards.is_cuda
    assert model.replay_buffer.client.info().size >= len(priorities)
    model.replay_buffer.close()
