"""The operations on a table's params: PublishParams, FetchParams, and their part of Clear."""

from apex_replay_core import limits
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Lane, Operation, Wait
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard
from apex_replay_server.storage.params import StoredParams, size_of


def check_above_version(above_version: int) -> None:
    if above_version >= 2**62:
        raise InvalidInput(f"above_version is {above_version}, which is no version")


def checked_nest(first: pb.PublishParamsRequest) -> tuple[pb.Node, int]:
    """The nest of the params that this request starts, and the bytes of their arrays."""
    check_above_version(first.above_version)
    size_bytes = size_of(first.nest)
    return params_nest(first.nest).to_proto(), size_bytes


def publish_params(
    shard: Shard,
    table: str,
    nest: pb.Node,
    data: memoryview,
    above_version: int = 0,
    step: int | None = None,
    shared: pb.ShareResponse | None = None,
) -> Operation[int]:
    """Keeps a checked nest and its bytes, which nothing may change. Returns their version."""
    served = shard.table(table)
    params = served.contents.params
    with served.contents.receiving_params(len(data)):
        version = params.next_version(above_version)
        params.replace(StoredParams(version, nest, data, step, shared=shared))
    served.params_changed.announce()
    yield from shard.commit_removals()
    return version


def clear_params(served: ServedTable, above_version: int) -> Operation[None]:
    """It waits for the disk, so that no kill can bring the params back."""
    params = served.contents.params
    params.replace(StoredParams.cleared(params.next_version(above_version)))
    if journal := served.disk.journal:
        yield from served.disk.write(journal.save_params(), lane=Lane.PARAMS)


def fetch_params(
    shard: Shard, table: str, newer_than: int, wait_s: float = 0.0
) -> Operation[StoredParams | None]:
    """The latest params, or None if none are newer by the end of the wait."""
    served = shard.table(table)
    if not 0 <= wait_s <= limits.PARAMS_WAIT_S:
        raise InvalidInput(f"wait_s is {wait_s}, not 0 to {limits.PARAMS_WAIT_S:g}")
    params = served.contents.params
    if (yield Wait(served.params_changed, lambda: params.version > newer_than, wait_s)):
        return params.latest
    return None
