"""A training learner's wait and staleness, small batches, and draws on demand; on tiny items."""

import time

import numpy as np

import apex_replay as ar
from apex_replay_server import Server
from common import fill_tiny, loop, spread_ms

MARK = 1e6  # priorities above this tell the step that set them


def train(address, step_s, steps, **options):
    """The waits, and by how many steps each batch's priorities lag the latest update."""
    waits_s, lags, weights = [], [], np.ones(20_000)
    with ar.Learner(address, **options) as learner:
        for step in range(steps):
            asked_at = time.perf_counter()
            batch = learner.sample()
            waits_s.append(time.perf_counter() - asked_at)
            lags.append(step - 1 - round(batch.priority.max() - MARK))
            while time.perf_counter() < asked_at + waits_s[-1] + step_s:
                np.sin(weights)  # keeps one core busy and releases the GIL, as a framework does
            learner.update(batch, np.full(len(batch), MARK + step))
    return waits_s[50:], np.array(lags[50:])


if __name__ == "__main__":
    with Server(port=0) as server, ar.Client(server.address) as client:
        fill_tiny(client, 2_000_000)
        print(f"batches of 32: {loop(server.address, 3, batch_size=32)[0]:,.0f} items/s")
        for size in (32, 512):
            waits_s, _ = train(server.address, 0, 2000, batch_size=size, prefetch=0)
            print(f"prefetch=0, batches of {size}: {spread_ms(waits_s)}")
        print(f"5 ms a step: {spread_ms(train(server.address, 0.005, 1000)[0])}")
        client.clear()
        fill_tiny(client, 2000)  # so few that every batch has items of the last
        _, lags = train(server.address, 0.005, 1000)
        print(f"updates that a batch has not seen: median {np.median(lags):.0f}, most {lags.max()}")
