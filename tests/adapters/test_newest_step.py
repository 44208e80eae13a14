"""As in the frameworks' own buffers, a step can be drawn as soon as it has been added."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from tensordict import TensorDict

from apex_replay_adapters import sb3, torchrl
from apex_replay_server import Local
from torchrl_twin import their_buffer

pytestmark = pytest.mark.slow

SIZE = 6  # steps of each environment, so that 1000 draws find them all


def drawable(buffer):
    samples = buffer.sample(1000)
    fields = (samples.observations, samples.next_observations, samples.rewards, samples.dones)
    return torch.cat(fields, 1).unique(dim=0).tolist()


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(("envs", "undrawn"), [(1, 0), (1, 4200), (2, 0)])
def test_stable_baselines3(envs, undrawn, n_steps, is_shared):
    np.random.seed(0)  # noqa: NPY002 - both buffers draw by it
    arguments = (SIZE * envs, spaces.Box(0, 1e6, (1,)), spaces.Discrete(2), "cpu", envs)
    ring = Local(capacity=SIZE * envs, hard_capacity=SIZE * envs, sampler="uniform", seed=0)
    returns = {"n_steps": n_steps, "gamma": 0.5}
    ours = sb3.ReplayBuffer(*arguments, address=ring if is_shared else None, **returns)
    theirs = buffers.NStepReplayBuffer(*arguments, **returns)
    for step in range(undrawn + 16):
        obs = step + 100_000 * np.arange(envs)[:, None]
        done = (step + np.arange(envs)) % 5 == 2
        for buffer in (ours, theirs):
            buffer.add(obs, obs + 1, np.zeros(envs), np.ones(envs), done, [{}] * envs)
        if step >= undrawn:
            rows = drawable(ours)
            assert rows == drawable(theirs)
            assert rows[-1][0] == obs.max()


@pytest.mark.parametrize("slice_len", [None, 2])
def test_torchrl(slice_len):
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 - which TorchRL's sampler draws from
    options = {"capacity": SIZE, "batch_size": 400, "slice_len": slice_len}
    pair = [new(**options) for new in (torchrl.ReplayBuffer, their_buffer)]
    for step in range(10):
        found = []
        for buffer in pair:
            buffer.add(TensorDict({"step": step, "episode": 0, "next": {"done": [False]}}))
            if step:
                found.append(buffer.sample(400)["step"].unique().tolist())
        assert found == [[*range(step + 1)][-SIZE:]] * len(found)
