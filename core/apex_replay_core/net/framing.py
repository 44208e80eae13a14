"""Messages that carry blocks or other bulk, written and read without protobuf copying their bulk.

protobuf copies a bytes field when it is set, serialized, parsed and read. So the bulk fields are
framed here, as ordinary protobuf fields at the front of their message, and protobuf does the rest.
"""

import functools
from collections.abc import Iterable
from typing import TypeVar

from apex_replay_core.arrays import Buffer
from apex_replay_core.codec.blocks import Block, Splits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Record

Response = TypeVar("Response", pb.SampleResponse, pb.GetResponse, Record)
Carrier = TypeVar("Carrier", pb.SampleResponse, pb.GetResponse, Record, pb.InsertRequest)
Bulky = TypeVar("Bulky", pb.WriteRequest, pb.PublishParamsRequest, pb.FetchParamsResponse)

# The tags of length-delimited fields 1, 2 and 5.
_BLOCKS = _POOL = _BULK = 0x0A
_RECORDS = 0x12
INSERTED_BLOCKS = 0x2A
_MAX_LEADING = 4096


def write(blocks: Iterable[Block], rest: bytes = b"", tag: int = _BLOCKS) -> bytes:
    """A serialized message: `blocks`, then the serialized `rest` of it."""
    pieces: list[Buffer] = []
    for items, records, pool, splits, positions, runs in blocks:
        before_pool = _header(_POOL, len(pool))
        before_records = _header(_RECORDS, len(records))
        others = pb.Block(count=items, positions=bytes(positions), runs=runs).SerializeToString()
        others += _serialized_splits(splits)
        size = len(before_pool) + len(pool) + len(before_records) + len(records) + len(others)
        pieces += [_header(tag, size), before_pool, pool, before_records, records, others]
    return b"".join([*pieces, rest])


def read(message: bytes, kind: type[Response]) -> tuple[list[Block], Response]:
    """The blocks of a serialized response, as views of it, and the rest of it."""
    blocks, response = read_leading(message, kind)
    # protobuf allows any order of fields, so some blocks may have come later.
    return blocks + [Block.from_proto(block) for block in response.blocks], response


def read_leading(
    message: bytes, kind: type[Carrier], tag: int = _BLOCKS
) -> tuple[list[Block], Carrier]:
    """The blocks at the front of a message, as views of it, and all that follows them."""
    blocks, rest = list[Block](), memoryview(message)
    while len(blocks) < _MAX_LEADING:
        body, rest = _leading_field(rest, tag)
        if body is None:
            break
        pool, body = _leading_field(body, _POOL)
        records, body = _leading_field(body, _RECORDS)
        block = Block.from_proto(pb.Block.FromString(bytes(body)))
        blocks.append(
            block._replace(pool=block.pool or pool or b"", records=block.records or records or b"")
        )
    return blocks, kind.FromString(bytes(rest))


def write_bulk(bulk: Buffer, rest: Bulky) -> bytes:
    """A serialized message: its `values` or its `chunk`, and then the rest of it."""
    return b"".join([_header(_BULK, len(bulk)), bulk, rest.SerializeToString()])


def read_bulk(message: bytes, kind: type[Bulky]) -> tuple[Buffer, Bulky]:
    """A message's `values` or `chunk`, as a view if that comes first, and the rest of it."""
    leading, serialized = _leading_field(memoryview(message), _BULK)
    rest = kind.FromString(bytes(serialized))
    later = rest.values if isinstance(rest, pb.WriteRequest) else rest.chunk
    return later or leading or b"", rest


@functools.lru_cache(maxsize=256)
def _serialized_splits(splits: Splits) -> bytes:
    return Block(0, b"", splits=splits).to_proto().SerializeToString()


@functools.lru_cache(maxsize=1024)
def _header(tag: int, length: int) -> bytes:
    header = bytearray([tag])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def _leading_field(data: memoryview, tag: int) -> tuple[memoryview | None, memoryview]:
    """Takes a whole field with this tag off the front. Anything else is left to protobuf."""
    if len(data) and data[0] == tag:
        length = 0
        for index, byte in enumerate(data[1:6]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                start = index + 2
                if start + length <= len(data):
                    return data[start : start + length], data[start + length :]
                break
    return None, data
