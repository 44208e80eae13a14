"""The clients of the fault run: roles.py ROLE ADDRESS LEDGER NUMBER.

Each step of each actor has an id, from which every byte of its item follows.
"""

import logging
import sys
import time

import numpy as np

import apex_replay as ar

EPISODE, STEPS_AN_ACTOR, MOST_PROCESSES = 40, 10**8, 1000
LEDGER = np.dtype(
    [
        ("acknowledged", "i8", MOST_PROCESSES),  # steps, by actor
        ("checked", "i8", MOST_PROCESSES),  # items, by learner
        ("corrupt", "i8", MOST_PROCESSES),
        ("seen_at", "f8", 3),  # when the witness last got items of the shard
        ("down_at", "f8", 3),  # when it last found the shard down
    ]
)


def observations(ids):
    return (np.asarray(ids)[..., None] * 2654435761 + np.arange(12)) % 1_000_003


def corrupt(data):
    ids = data["action"]
    steps = np.minimum(EPISODE - ids % EPISODE, 3)
    is_right = (data["obs"] == observations(ids)).all(1)
    is_right &= (data["next_obs"] == observations(ids + steps)).all(1)
    is_right &= data["reward"] == 2 - 0.5 ** (steps - 1)
    is_right &= data["terminated"] == (ids % EPISODE + steps == EPISODE)
    return int((~is_right).sum())


def act(address, ledger, number):
    with ar.Actor(address, gamma=0.5, timeout=None) as actor:
        for done in range(0, STEPS_AN_ACTOR, EPISODE):
            first = number * STEPS_AN_ACTOR + done
            obs = observations(first + np.arange(EPISODE + 1))
            for t in range(EPISODE):
                actor.add(obs[t], first + t, 1.0, obs[t + 1], t == EPISODE - 1)
            if done // EPISODE % 3 == 0:
                actor.flush()
                ledger["acknowledged"][number] = done + EPISODE
            time.sleep(0.02)


def learn(address, ledger, number, is_witness=False):
    with ar.Learner(
        address, batch_size=64, prefetch=0 if is_witness else 2, timeout=None
    ) as learner:
        while True:
            batch = learner.sample()
            ledger["corrupt"][number] += corrupt(batch.data)
            ledger["checked"][number] += len(batch)
            learner.update(batch, 1 + batch.action % 5)
            if is_witness:
                ledger["seen_at"][batch.key % 256 - 1] = time.monotonic()
            time.sleep(0.02)


def witness(address, ledger, number):
    """A learner that suffers no fault itself, and times how it meets those of the shards."""

    class Noting(logging.Handler):
        def emit(self, record):
            if "is down" in record.msg:
                ledger["down_at"][record.args[0]] = time.monotonic()

    logging.getLogger("apex_replay").addHandler(Noting())
    learn(address, ledger, number, is_witness=True)


if __name__ == "__main__":
    role, address, path, number = sys.argv[1:]
    globals()[role](address, np.memmap(path, LEDGER, "r+", shape=())[()], int(number))
