"""Reverb's server, in a process of its own. It prints its port, and serves until its input ends."""

import sys

import reverb

from ..case import ALPHA
from ..loopback import require_only_loopback

TABLE = "replay"

if __name__ == "__main__":
    require_only_loopback()
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Prioritized(ALPHA),
        remover=reverb.selectors.Fifo(),
        max_size=int(sys.argv[1]),
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()
    server.stop()
