"""The clients of the fault run: roles.py ROLE ADDRESS LEDGER NUMBER.

Each step of each actor has an id, from which every byte of its item follows.
"""

import logging
import sys
import time

import numpy as np

import apex_replay as ar

EPISODE, STEPS_AN_ACTOR, MOST_PROCESSES, MOST_DELETIONS = 40, 10**8, 1000, 10**6
# An Actor's table, one of steps with deletions, and one of steps that is larger than memory.
TABLES = ("replay", "steps", "cold")
WIDTHS = {"replay": 12, "steps": 12, "cold": 100}
WINDOW = ar.Sequence(6, burn_in=2)
LEDGER = np.dtype(
    [
        ("acknowledged", "i8", (MOST_PROCESSES, len(TABLES))),  # steps, by actor
        ("checked", "i8", MOST_PROCESSES),  # items and windows, by reader
        ("corrupt", "i8", MOST_PROCESSES),
        ("across_episodes", "i8", MOST_PROCESSES),
        ("back_from_deletion", "i8", MOST_PROCESSES),
        ("doomed", "i8", MOST_DELETIONS),  # the ids whose deletion was asked for
        ("is_deleted", "?", MOST_DELETIONS),  # and acknowledged
        ("doomed_count", "i8"),
        ("seen_at", "f8", 3),  # when the witness last got items of the shard
        ("down_at", "f8", 3),  # when it last found the shard down
    ]
)


def observations(table, ids):
    """Noise, so that it takes room on a disk."""
    mixed = (np.asarray(ids)[..., None] * 1000 + np.arange(WIDTHS[table])).astype(np.uint64)
    return mixed * np.uint64(0x9E3779B97F4A7C15)


def corrupt(table, data):
    """Of items as they are stored."""
    ids = data["action"]
    steps = np.minimum(EPISODE - ids % EPISODE, 3 if table == "replay" else 1)
    is_right = (data["obs"] == observations(table, ids)).all(1)
    is_right &= (data["next_obs"] == observations(table, ids + steps)).all(1)
    is_right &= data["reward"] == 2 - 0.5 ** (steps - 1)
    is_right &= data["terminated"] == (ids % EPISODE + steps == EPISODE)
    return int((~is_right).sum())


def wrong_windows(table, data):
    """How many are corrupt, and how many have a step that does not belong with their drawn one."""
    mask, drawn = data["mask"], data["action"][:, WINDOW.burn_in, None]
    ids = drawn + np.arange(-WINDOW.burn_in, WINDOW.length)
    is_foreign = mask & ((data["action"] != ids) | (ids // EPISODE != drawn // EPISODE))
    is_wrong = mask & (data["obs"][:, :-1] != observations(table, data["action"])).any(2)
    is_wrong |= mask & (data["obs"][:, 1:] != observations(table, data["action"] + 1)).any(2)
    return int(is_wrong.any(1).sum()), int(is_foreign.any(1).sum())


def act(address, ledger, number):
    with (
        ar.Actor(address, gamma=0.5, timeout=None) as first_actor,
        ar.StepActor(address, table="steps", timeout=None) as second,
        ar.StepActor(address, table="cold", timeout=None) as third,
    ):
        actors = dict(zip(TABLES, (first_actor, second, third), strict=True))
        for done in range(0, STEPS_AN_ACTOR, EPISODE):
            first = number * STEPS_AN_ACTOR + done
            for column, (table, actor) in enumerate(actors.items()):
                obs = observations(table, first + np.arange(EPISODE + 1))
                for t in range(EPISODE):
                    actor.add(obs[t], first + t, 1.0, obs[t + 1], t == EPISODE - 1)
                if done // EPISODE % 3 == column:
                    actor.flush()
                    ledger["acknowledged"][number, column] = done + EPISODE
            time.sleep(0.1)


def learn(address, ledger, number):
    options = {"batch_size": 64, "prefetch": 2, "timeout": None}
    with (
        ar.Learner(address, **options) as first,
        ar.Learner(address, table="steps", window=WINDOW, **options) as second,
        ar.Learner(address, table="cold", window=WINDOW, **options) as third,
    ):
        while True:
            for table, learner in zip(TABLES, (first, second, third), strict=True):
                batch = learner.sample()
                if table == "replay":
                    ledger["corrupt"][number] += corrupt(table, batch.data)
                else:
                    wrong, foreign = wrong_windows(table, batch.data)
                    ledger["corrupt"][number] += wrong
                    ledger["across_episodes"][number] += foreign
                ledger["checked"][number] += len(batch)
                learner.update(batch, 1 + batch.key // 256 % 5)
            time.sleep(0.2)


def delete(address, ledger, number):
    """Deletes steps at random, and checks that none of them is ever drawn again."""
    with ar.Client(address, table="steps", timeout=None) as client:
        while True:
            batch, start = client.sample(256), int(ledger["doomed_count"])
            deleted = ledger["doomed"][:start][ledger["is_deleted"][:start]]
            ledger["back_from_deletion"][number] += np.isin(batch.action, deleted).sum()
            ledger["doomed"][start : start + 64], ledger["doomed_count"] = (
                batch.action[:64],
                start + 64,
            )
            client.delete(batch.key[:64])
            ledger["is_deleted"][start : start + 64] = True
            time.sleep(0.15)


def witness(address, ledger, number):
    """A learner that suffers no fault itself, and times how it meets those of the shards."""

    class Noting(logging.Handler):
        def emit(self, record):
            if "is down" in record.msg:
                ledger["down_at"][record.args[0]] = time.monotonic()

    logging.getLogger("apex_replay").addHandler(Noting())
    with ar.Learner(address, batch_size=64, prefetch=0, timeout=None) as learner:
        while True:
            batch = learner.sample()
            ledger["corrupt"][number] += corrupt("replay", batch.data)
            ledger["checked"][number] += len(batch)
            ledger["seen_at"][batch.key % 256 - 1] = time.monotonic()
            time.sleep(0.05)


if __name__ == "__main__":
    role, address, path, number = sys.argv[1:]
    globals()[role](address, np.memmap(path, LEDGER, "r+", shape=())[()], int(number))
