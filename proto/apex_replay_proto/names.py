"""The names on which clients and shards must agree."""

SERVICE = "apex_replay.v1.Replay"
MONITOR_SERVICE = "apex_replay.v1.Monitor"
HEALTH_SERVICE = "grpc.health.v1.Health"
DEFAULT_TABLE = "replay"
ANY_TABLE = "*"  # to Describe, for a caller that knows no name
SHARE_NAME = "apex-replay"
QUEUE = "fifo"  # the sampler that makes a table a queue
# What a table may hold beyond plain items. A caller or a release that lacks one is refused by name.
EPISODES = "episodes"
FEATURES = (EPISODES,)
