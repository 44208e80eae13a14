"""Waits on a service that hold however busy the machine is."""

import re

import pytest

import apex_replay as ar
from support import eventually

_TIMEOUTS_S = (0.25, 0.5, 1, 2, 4, 8, 16)


def wait_for_all_shards(client):
    eventually(lambda: all(shard.up for shard in client.info().shards))


def assert_gives_up(call, kind, reason, address, **options):
    """`call(client)` never succeeds, and given time to hear the reason, fails with that."""
    for timeout_s in _TIMEOUTS_S:
        with ar.Client(address, timeout=timeout_s, **options) as client:
            with pytest.raises((ar.ReplayTimeout, ar.Unavailable)) as caught:
                call(client)
        if isinstance(caught.value, kind) and re.search(reason, str(caught.value)):
            return
    pytest.fail(f"no {kind.__name__} said {reason!r}; the last error was {caught.value!r}")
