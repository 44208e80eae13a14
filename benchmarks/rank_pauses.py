"""How long a call takes while the ranks of 2M items are refreshed, beside a table with no ranks."""

import time

import numpy as np

import apex_replay as ar
from apex_replay_server import Server

ITEMS = 2_000_000
BATCHES = 3000  # three whole refreshes


def waits_ms(sampler: str) -> np.ndarray:
    rng, waits_s = np.random.default_rng(0), []
    with Server(port=0, sampler=sampler, alpha=0.7) as server, ar.Client(server.address) as client:
        # A third have equal priorities, as new items do: the hard case for a sample sort.
        client.insert({"id": np.arange(ITEMS)}, np.minimum(rng.exponential(size=ITEMS), 1.1))
        with ar.Learner(server.address, batch_size=512, prefetch=0) as learner:
            learner.sample()
            for _ in range(BATCHES):
                asked_at = time.perf_counter()
                batch = learner.sample()
                waits_s.append(time.perf_counter() - asked_at)
                learner.update(batch, rng.exponential(size=512))
    return np.array(waits_s) * 1e3


if __name__ == "__main__":
    for name in ("proportional", "rank"):
        p50, p99, longest = np.percentile(waits_ms(name), [50, 99, 100])
        print(f"{name:13} p50 {p50:.1f} ms, p99 {p99:.1f} ms, longest {longest:.1f} ms")
