"""What several benchmarks need."""

import itertools
import time

import numpy as np

import apex_replay as ar


def paced(per_s):
    started = time.monotonic()
    for count in itertools.count():
        if (early_s := started + count / per_s - time.monotonic()) > 0.005:
            time.sleep(early_s)
        yield


def play(address, tape, items):
    """Adds at least so many steps of a tape, with one priority."""
    episodes = itertools.cycle(tape.episodes())
    with ar.Actor(address) as actor:
        while items > 0:
            for step in (episode := next(episodes)):
                actor.add(*step, priority=1.0)
            items -= len(episode)


def fill_tiny(client, items):
    """With the fields that an Actor gives the tiny workload, but much sooner."""
    rng, count = np.random.default_rng(0), min(items, 100_000)
    data = {name: rng.random((count, 4), np.float32) for name in ("obs", "next_obs")}
    data |= {name: rng.random(count, np.float32) for name in ("reward", "discount")}
    data |= {name: np.zeros(count, bool) for name in ("terminated", "truncated")}
    for _ in range(items // count):
        client.insert({"action": np.arange(count), **data}, rng.standard_normal(count))


def loop(address, seconds, batch_size=512, **options):
    """Samples and updates flat out. Returns items a second, and this process's CPU s a batch."""
    errors = itertools.cycle(np.random.default_rng(0).standard_normal((61, batch_size), "f"))
    with ar.Learner(address, batch_size=batch_size, **options) as learner:
        for _ in range(100):
            learner.update(learner.sample(), next(errors))
        started, cpu_s, batches = time.perf_counter(), time.process_time(), 0
        while (took_s := time.perf_counter() - started) < seconds:
            learner.update(learner.sample(), next(errors))
            batches += 1
        return batches * batch_size / took_s, (time.process_time() - cpu_s) / batches


def spread_ms(seconds):
    p50, p99, longest = np.percentile(seconds, [50, 99, 100]) * 1e3
    return f"p50 {p50:.2f} ms, p99 {p99:.2f} ms, longest {longest:.1f} ms"
