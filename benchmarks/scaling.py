"""The learner loop as the table grows, and as its shards multiply.

Given another installation's Python, it instead compares a learner's CPU time on 16 shards with
that.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import apex_replay as ar
from apex_replay_server import Server
from common import fill_tiny, loop


def medians(address, **options):
    return map(
        statistics.median, zip(*(loop(address, 1.5, **options) for _ in range(3)), strict=True)
    )


def by_size(items):
    with Server(port=0, capacity=items) as server, ar.Client(server.address) as client:
        empty = client.info().shards[0].resident_bytes
        fill_tiny(client, items)
        each = (client.info().shards[0].resident_bytes - empty) / items
        rate, _ = medians(server.address)
        pauses_s = []
        for _ in range(3):  # the largest trim there is: from the hard capacity
            fill_tiny(client, items // 4)
            started = time.perf_counter()
            assert client.trim() > items // 5
            pauses_s.append(time.perf_counter() - started)
    print(f"{items:,} items: {rate:,.0f} items/s, {each:.0f} B an item", end=", ")
    print(f"longest trim {max(pauses_s) * 1e3:.1f} ms")


def by_shards(shards):
    with Server(port=0, shards=shards) as server, ar.Client(server.address) as client:
        fill_tiny(client, 2_000_000)
        (rate, flat_out_s), (_, each_s) = (
            medians(server.address, shared_memory=False, prefetch=n) for n in (None, 2)
        )
    print(f"{shards} shards: {rate:,.0f} items/s, learner CPU a batch", end=" ")
    print(f"{flat_out_s * 1e3:.2f} ms flat out, {each_s * 1e3:.2f} ms with a request for each")


def cpu_for_a_batch_s(shards=16):
    with Server(port=0, shards=shards) as server, ar.Client(server.address) as client:
        fill_tiny(client, 2_000_000)
        return loop(server.address, 2, shared_memory=False, prefetch=2)[1]


def compare(other_python):
    program = "import scaling; print(scaling.cpu_for_a_batch_s())"
    pythons, here = (sys.executable, Path(other_python).absolute()), Path(__file__).parent
    runs = [
        [float(subprocess.check_output([python, "-c", program], cwd=here)) for python in pythons]
        for _ in range(5)
    ]
    own_s, other_s = map(statistics.median, zip(*runs, strict=True))
    print(f"16 shards, a request for each batch: {own_s * 1e3:.2f} ms of CPU a batch", end=", ")
    print(f"against {other_s * 1e3:.2f} ms, a ratio of {own_s / other_s:.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(sys.argv[1])
    else:
        for items in (200_000, 2_000_000, 20_000_000):
            by_size(items)
        for shards in (1, 2, 4, 8, 16):
            by_shards(shards)
