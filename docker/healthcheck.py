"""The image's health check: exit 0 if every shard in the container answers SERVING.

It asks the kernel where the shards listen, and so follows a host and ports set in any way. It runs
every few seconds, so it imports neither NumPy nor protobuf.
"""

import contextlib
import sys
from collections.abc import Iterator

import grpc
import psutil

SHARD_MODULE = "apex_replay_server.rpc.main"
CHECK = "/grpc.health.v1.Health/Check"
SERVING = b"\x08\x01"  # HealthCheckResponse(status=SERVING)
TIMEOUT_S = 5
# gRPC listens on "::" for 0.0.0.0 too, and IPv4 loopback exists even where IPv6 is off.
ANY_HOST = ("0.0.0.0", "::")


def shards() -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if any(SHARD_MODULE in argument for argument in process.info["cmdline"] or ())
    ]


def addresses_of(shard: psutil.Process) -> Iterator[str]:
    with contextlib.suppress(psutil.NoSuchProcess):
        for connection in shard.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN:
                host, port = connection.laddr
                host = "127.0.0.1" if host in ANY_HOST else host
                yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def problem_with(shard: psutil.Process) -> str | None:
    """A shard with TLS also listens on a plain port, so one good answer is enough."""
    problem: str | None = f"the shard in process {shard.pid} is not listening"
    for address in addresses_of(shard):
        problem = problem and problem_at(address)
    return problem


def problem_at(address: str) -> str | None:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = channel.unary_unary(CHECK)(b"", timeout=TIMEOUT_S)
        except grpc.RpcError as error:
            return f"the shard on {address} does not answer: {error.code().name}"
    return None if answer == SERVING else f"the shard on {address} is not serving"


def main() -> None:
    found = shards()
    if not found:
        sys.exit("no shard is running")
    for shard in found:
        if problem := problem_with(shard):
            sys.exit(problem)
    print(f"shards serving: {len(found)}")


if __name__ == "__main__":
    main()
