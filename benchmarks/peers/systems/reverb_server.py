"""Reverb's server, in a process of its own. It prints its port, and serves until its input ends."""

import sys

import reverb

from ..case import ALPHA
from ..loopback import require_only_loopback

TABLE = "replay"

if __name__ == "__main__":
    require_only_loopback()
    case = sys.argv[2] if sys.argv[2:] else None
    selectors = reverb.selectors
    table = reverb.Table(
        TABLE,
        sampler=selectors.MaxHeap() if case == "heap" else selectors.Prioritized(ALPHA),
        remover=selectors.MinHeap() if case == "evict" else selectors.Fifo(),
        max_size=int(sys.argv[1]),
        max_times_sampled={"heap": 1, "uses": 2}.get(case, 0),
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()
    server.stop()
