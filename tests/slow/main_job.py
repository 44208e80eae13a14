"""An Actor writes, a Learner samples and updates, and params come back: main_job.py ADDRESS.

It needs an empty table with the default options, and only apex-replay installed. It prints the
size of each shard as JSON.
"""

import json
import sys
import time

import numpy as np

import apex_replay as ar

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


if __name__ == "__main__":
    main(sys.argv[1])
