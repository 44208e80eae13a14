"""The clients of the fault run: roles.py ROLE ADDRESS LEDGER NUMBER.

Each step of each actor has an id, from which every byte of its item follows. In the table "steps",
learners rewrite two fields together, a small and a large one, which say whose they are.
"""

import itertools
import logging
import sys
import time
from pathlib import Path

import numpy as np

import apex_replay as ar

EPISODE, STEPS_AN_ACTOR, MOST_PROCESSES, MOST_DELETIONS = 40, 10**8, 1000, 10**6
MAX_USES, MOST_WRITES = 2, 1000
# An Actor's table, one of steps with deletions, one of steps that is larger than memory, and an
# Actor's with max_uses.
TABLES = ("replay", "steps", "cold", "limited")
OF_STEPS = ("steps", "cold")
WIDTHS = {"replay": 12, "steps": 12, "cold": 100, "limited": 12, "latent": 16}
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
        ("snapshots", "i8"),
        ("seen_at", "f8", 3),  # when the witness last got items of the shard
        ("down_at", "f8", 3),  # when it last found the shard down
    ]
)


def observations(table, ids):
    """Noise, so that it takes room on a disk."""
    mixed = (np.asarray(ids)[..., None] * 1000 + np.arange(WIDTHS[table])).astype(np.uint64)
    return mixed * np.uint64(0x9E3779B97F4A7C15)


def extras(ids, writes=0):
    stamps = np.asarray(ids) * MOST_WRITES + writes % MOST_WRITES
    return {"stamp": stamps, "latent": observations("latent", stamps)}


def has_own_extras(ids, stamps, latents):
    return (stamps // MOST_WRITES == ids) & (latents == observations("latent", stamps)).all(-1)


def corrupt(table, data):
    """Of items as they are stored."""
    ids = data["action"]
    steps = np.minimum(EPISODE - ids % EPISODE, 1 if table in OF_STEPS else 3)
    is_right = (data["obs"] == observations(table, ids)).all(1)
    is_right &= (data["next_obs"] == observations(table, ids + steps)).all(1)
    is_right &= data["reward"] == 2 - 0.5 ** (steps - 1)
    is_right &= data["terminated"] == (ids % EPISODE + steps == EPISODE)
    if table in OF_STEPS:
        is_right &= has_own_extras(ids, data["extras/stamp"], data["extras/latent"])
    return int((~is_right).sum())


def wrong_windows(table, data):
    """How many are corrupt, and how many have a step that does not belong with their drawn one."""
    mask, drawn = data["mask"], data["action"][:, WINDOW.burn_in, None]
    ids = drawn + np.arange(-WINDOW.burn_in, WINDOW.length)
    is_foreign = mask & ((data["action"] != ids) | (ids // EPISODE != drawn // EPISODE))
    is_wrong = mask & (data["obs"][:, :-1] != observations(table, data["action"])).any(2)
    is_wrong |= mask & (data["obs"][:, 1:] != observations(table, data["action"] + 1)).any(2)
    own = data["extras"]
    is_wrong |= mask & ~has_own_extras(data["action"], own["stamp"], own["latent"])
    return int(is_wrong.any(1).sum()), int(is_foreign.any(1).sum())


def act(address, ledger, number):
    with (
        ar.Actor(address, gamma=0.5, timeout=None) as first_actor,
        ar.StepActor(address, table="steps", timeout=None) as second,
        ar.StepActor(address, table="cold", timeout=None) as third,
        ar.Actor(address, table="limited", gamma=0.5, timeout=None) as fourth,
    ):
        actors = dict(zip(TABLES, (first_actor, second, third, fourth), strict=True))
        for done in range(0, STEPS_AN_ACTOR, EPISODE):
            first = number * STEPS_AN_ACTOR + done
            for column, (table, actor) in enumerate(actors.items()):
                obs = observations(table, first + np.arange(EPISODE + 1))
                for t in range(EPISODE):
                    own = extras(first + t) if table in OF_STEPS else None
                    actor.add(obs[t], first + t, 1.0, obs[t + 1], t == EPISODE - 1, extras=own)
                if done // EPISODE % len(TABLES) == column:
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
        for writes in itertools.count(1):
            for table, learner in zip(TABLES[:3], (first, second, third), strict=True):
                batch = learner.sample()
                if table == "replay":
                    ledger["corrupt"][number] += corrupt(table, batch.data)
                else:
                    wrong, foreign = wrong_windows(table, batch.data)
                    ledger["corrupt"][number] += wrong
                    ledger["across_episodes"][number] += foreign
                if table == "steps":
                    learner.write(batch.step_key, {"extras": extras(batch.action, writes)})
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


def use(address, ledger, number):
    """Two learners that draw ahead. Each id that they hand out goes into this process's file."""
    options = {"table": "limited", "batch_size": 32, "prefetch": 2, "timeout": None}
    with (
        ar.Learner(address, **options) as first,
        ar.Learner(address, **options, replace=False) as second,
        open(FOLDER / f"used{number}", "wb", buffering=0) as used,
    ):
        for learner in itertools.cycle([first, second]):
            batch = learner.sample()
            used.write(batch.action.tobytes())
            ledger["corrupt"][number] += corrupt("limited", batch.data)
            ledger["checked"][number] += len(batch)
            time.sleep(0.05)


def back_up(address, ledger, number):
    """Always into one folder, which must have a whole snapshot however this one ends."""
    with ar.Client(address, timeout=10) as client:
        while True:
            try:
                client.snapshot(FOLDER / "snapshot", force=True)
                ledger["snapshots"] += 1
            except (ar.Unavailable, ar.ReplayTimeout) as error:
                print(f"no snapshot: {error}", file=sys.stderr)
            time.sleep(2)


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
    FOLDER = Path(path).parent
    globals()[role](address, np.memmap(path, LEDGER, "r+", shape=())[()], int(number))
