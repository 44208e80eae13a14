"""The gRPC options of both ends. They stand together because they must agree."""

from apex_replay_core import limits

JOB_HEADER = "apex-replay-job"  # the metadata of JOBS in replay.proto
SHARD_COUNT_MARK = "shards="  # in that metadata, before the count that the call was planned for
# A client starts with this, and waits longer on a link that proves slow.
PING_TIMEOUT_S = 3.0

_BOTH = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


def ping_options(timeout_s: float) -> dict[str, int]:
    names = ("grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
    return dict.fromkeys(names, round(1000 * timeout_s))


CLIENT_OPTIONS = [
    *_BOTH,
    # A frozen or cut-off shard is noticed within the sum of the interval and the ping timeout.
    # Any longer, and TCP's own retries would be more than 2 s apart when the shard came back.
    ("grpc.keepalive_time_ms", 1500),
    *ping_options(PING_TIMEOUT_S).items(),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Otherwise channels share one connection and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # http_proxy would apply even to loopback. The variable grpc_proxy opts in.
    ("grpc.enable_http_proxy", 0),
    # A retry after the shard has read a request would apply it twice; the clients decide.
    ("grpc.enable_retries", 0),
    # Responses are read by the calling thread, not handed over by a thread made for the call.
    ("SingleThreadedUnaryStream", 1),
]

SERVER_OPTIONS = [
    *_BOTH,
    ("grpc.max_concurrent_streams", limits.CALLS_PER_CONNECTION),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # Otherwise a second server shares a port in use, and gets half of the connections.
    ("grpc.so_reuseport", 0),
]
