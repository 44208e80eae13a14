"""The names on which clients and shards must agree."""

import re

SERVICE = "apex_replay.v1.Replay"
MONITOR_SERVICE = "apex_replay.v1.Monitor"
HEALTH_SERVICE = "grpc.health.v1.Health"
DEFAULT_TABLE = "replay"
ANY_TABLE = "*"  # to Describe, for a caller that knows no name
SHARE_NAME = "apex-replay"
QUEUE = "fifo"  # the sampler that makes a table a queue
# The values of the option `evict`. Stored settings may have "" for the first.
EVICT_OLDEST = "oldest"
EVICT_PRIORITY = "priority"
EVICT_RESERVOIR = "reservoir"

_TABLE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


def is_table_name(name: object) -> bool:
    """Such a name is also safe in a path."""
    return isinstance(name, str) and bool(_TABLE_NAME.fullmatch(name))
