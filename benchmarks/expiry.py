"""How long a learner's calls take while items expire from a table of 2M."""

import tempfile
import threading
import time

import numpy as np

import apex_replay as ar
from apex_replay_server import Server
from common import spread_ms

ITEMS, AT_ONCE = 2_000_000, 100_000


def fill(client, are_steps):
    """Versions from 0 to 9 are scattered over the table, which is the hard case."""
    rng = np.random.default_rng(0)
    for start in range(0, ITEMS, AT_ONCE):
        data = {name: rng.random((AT_ONCE, 4), np.float32) for name in ("obs", "next_obs")}
        episodes = (start + np.arange(AT_ONCE)) // 200 if are_steps else None
        client.insert(
            data | {"version": rng.integers(10, size=AT_ONCE)}, rng.random(AT_ONCE), episodes
        )


def waits_during(learner, work):
    """Each call draws 512, and applies the last batch's updates."""
    rng, waits_s, thread = np.random.default_rng(0), [], threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        asked_at = time.perf_counter()
        batch = learner.sample()
        waits_s.append(time.perf_counter() - asked_at)
        learner.update(batch, rng.random(512))
    return f"{sum(waits_s):.1f} s, {len(waits_s)} calls: {spread_ms(waits_s)}"


def run(name, window=None, **options):
    with Server(port=0, **options) as server, ar.Client(server.address) as client:
        fill(client, are_steps=bool(window))
        with ar.Learner(server.address, prefetch=0, window=window) as learner:
            learner.sample()
            print(f"{name}\n  none expire: {waits_during(learner, lambda: time.sleep(1))}")
            print(f"  a tenth: {waits_during(learner, lambda: client.expire('version', 1))}")
            assert 0.89 < client.info().size / ITEMS < 0.91
            text = waits_during(learner, lambda: client.expire("version", 4))
            print(f"  three more, and a compaction: {text}")


if __name__ == "__main__":
    run("proportional")
    run("rank", sampler="rank")
    run("steps, with whole windows of 8", ar.Sequence(8, whole=True))
    with tempfile.TemporaryDirectory() as folder:
        run("with a data directory", data_dir=folder)
