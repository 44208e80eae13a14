"""An Actor writes, a Learner samples and updates, and params come back: main_job.py [ADDRESS].

It needs an empty table with the default options, and only apex-replay installed. It prints the
size of each shard as JSON. With no address it embeds a Server with a data directory, and goes on to
check that a stop and a kill both keep the table.
"""

import json
import sys
import tempfile
import time

import numpy as np
import psutil

import apex_replay as ar
from apex_replay_server import Server

EPISODES, STEPS, N_STEP, GAMMA = 20, 50, 3, 0.5
FRAMES = np.random.default_rng(0).integers(0, 4, (STEPS + 4, 32, 32), dtype=np.uint8)


def observation(step):
    return FRAMES[step : step + 4]


def write(actor):
    for _ in range(EPISODES):
        for step in range(STEPS):
            ended = step == STEPS - 1
            actor.add(observation(step), step, step, observation(step + 1), ended, priority=1.0)
        actor.flush()


def check(batch):
    for row, step in enumerate(batch.action):
        end = min(step + N_STEP, STEPS)
        np.testing.assert_array_equal(batch.obs[row], observation(step))
        np.testing.assert_array_equal(batch.next_obs[row], observation(end))
        assert batch.reward[row] == sum(GAMMA ** (t - step) * t for t in range(step, end))
        assert batch.discount[row] == (0 if end == STEPS else GAMMA**N_STEP)


def main(address):
    with (
        ar.Actor(address, n_step=N_STEP, gamma=GAMMA, timeout=30) as actor,
        ar.Learner(address, batch_size=64, timeout=30) as learner,
        ar.Client(address, timeout=30) as client,
    ):
        write(actor)
        assert client.info().size == EPISODES * STEPS
        for _ in range(5):
            batch = learner.sample()
            check(batch)
            learner.update(batch, np.full(64, -7.0))
        weights = np.arange(6, dtype=np.float32).reshape(2, 3)
        learner.publish({"weights": weights})
        learner.flush()
        np.testing.assert_allclose(client.info().max_priority, 7.0, rtol=1e-5)

        deadline = time.monotonic() + 30
        while not (params := actor.poll_params()):
            assert time.monotonic() < deadline, "the params never arrived"
            time.sleep(0.01)
        np.testing.assert_array_equal(params.data["weights"], weights)
        print(json.dumps([shard.size for shard in client.info().shards]))


def check_kept(address):
    with ar.Client(address, timeout=30) as client:
        info = client.info()
        assert (info.size, [shard.up for shard in info.shards]) == (EPISODES * STEPS, [True] * 2)
        np.testing.assert_allclose(info.max_priority, 7.0, rtol=1e-5)
        assert client.fetch_params().data["weights"].shape == (2, 3)
        check(client.sample(64))


def main_embedded():
    with tempfile.TemporaryDirectory() as folder:
        options = {"port": 0, "shards": 2, "data_dir": folder}
        with Server(**options) as server:
            main(server.address)
        with Server(**options) as server:
            check_kept(server.address)
            for shard in psutil.Process().children():
                shard.kill()
        with Server(**options) as server:
            check_kept(server.address)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else main_embedded()
