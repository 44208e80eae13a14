"""The service that the demo and the load test start for themselves."""

import os
from typing import Any

from apex_replay_server import Server


def own_service(**options: Any) -> Server:
    # A Server reads these, but they describe the user's service, which must be left alone.
    for name in list(os.environ):
        if name.upper().startswith("APEX_REPLAY_") and name != "APEX_REPLAY_KERNELS":
            del os.environ[name]
    return Server(port=0, **options)
