"""Waits on a service that hold however busy the machine is."""

import re
from unittest import mock

import pytest

import apex_replay as ar
from support import eventually

_TIMEOUTS_S = (0.25, 0.5, 1, 2, 4, 8, 16)


def wait_for_all_shards(client):
    eventually(lambda: all(shard.up for shard in client.info().shards))


def assert_times_out(client, call, reason, kind=ar.ReplayTimeout):
    """`call()` never succeeds, and given time to hear the reason, fails with it. Returns the text.

    Only this call gets a short timeout, so the client's other calls may take their time.
    """
    for timeout_s in _TIMEOUTS_S:
        with mock.patch.object(client._guard, "timeout_s", timeout_s):
            with pytest.raises((ar.ReplayTimeout, ar.Unavailable)) as caught:
                call()
        if isinstance(caught.value, kind) and re.search(reason, str(caught.value)):
            return str(caught.value)
    pytest.fail(f"no {kind.__name__} said {reason!r}; the last error was {caught.value!r}")


def assert_gives_up(call, kind, reason, address, **options):
    """As `assert_times_out`, for `call(client)` with a client of its own."""
    with ar.Client(address, **options) as client:
        assert_times_out(client, lambda: call(client), reason, kind)
