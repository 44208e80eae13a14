"""The arrays of a real Stable-Baselines3 buffer import as the transitions that it would sample."""

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

import apex_replay as ar
from apex_replay_server import Local
from support import contents

NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(("size", "state"), [(900, ()), (210, ()), (210, ("pos", "full"))])
def test_the_steps_are_the_buffers_own(tmp_path, envs, size, state):
    env = make_vec_env("CartPole-v1", envs, seed=0, env_kwargs={"max_episode_steps": 18})
    model = DQN("MlpPolicy", env, buffer_size=size, learning_starts=999, seed=0, device="cpu")
    buffer = model.learn(300).replay_buffer
    np.savez(tmp_path / "d.npz", **{name: getattr(buffer, name) for name in (*NAMES, *state)})
    obs, next_obs, action, reward, done, timeout = (
        getattr(buffer, name)[: buffer.size()].reshape(buffer.size() * envs, -1) for name in NAMES
    )
    wanted = np.hstack([obs, next_obs, action, reward, 0.5 * (1 - done * (1 - timeout))])
    with Local() as replay, ar.Client(replay) as client:
        assert client.import_from(tmp_path / "d.npz") == len(wanted)
        batch = client.sample(len(wanted), window=ar.NStep(1, 0.5))
        positions = contents(replay).episodes[:, 1]
    got = np.column_stack([batch.obs, batch.next_obs, batch.action, batch.reward, batch.discount])
    assert sorted(got.tolist()) == sorted(wanted.tolist())
    assert (timeout.any(), (done > timeout).any(), positions.max()) == (True, True, 17)
