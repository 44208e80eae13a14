"""Feeds damaged blocks to the parser and the kernels. Run as a script, it goes on for a time.

Whatever the damage: nothing but InvalidInput is raised, C and NumPy agree on whether the block is
sound, and a sound one decodes to the same items under both, before and after a gather.
"""

import contextlib
import functools
import sys
import time

import numpy as np
from google.protobuf.message import DecodeError

import apex_replay as ar
import images
from apex_replay._values import variable
from apex_replay._values.nests import flatten_rows
from apex_replay_core.codec import blocks, kernels
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.kernels import twin
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.store.located import Located, Scratch


@contextlib.contextmanager
def using(module):
    before, kernels.active = kernels.active, module
    try:
        yield
    finally:
        kernels.active = before


@functools.cache
def samples():
    """Schemas and serialized responses, which have every kind of frame between them."""
    rng, found = np.random.default_rng(0), []
    for make, shape in (
        (images.game, (15, 17)),
        (images.camera, (9, 21)),
        (images.camera, (7, 45)),
        (images.noise, (8, 8)),
    ):
        for axis in (0, -1):
            obs = images.stacks(make(rng, 9, shape), 3, functools.partial(np.stack, axis=axis))
            data = {"obs": obs[:-1], "next_obs": obs[1:], "id": np.arange(len(obs) - 1)}
            nest, columns = flatten_rows(data, (), None)
            schema = Schema(nest)
            found.append((schema, framing.write(Encoder(schema).blocks(columns, len(obs) - 1, 99))))
    for data in (variable_columns(6), variable_columns(7) | {"obs": obs}):
        nest, columns = flatten_rows(data, (), None)
        schema = Schema(nest)
        found.append((schema, framing.write(Encoder(schema).blocks(columns, len(columns[0]), 99))))
    return found


def variable_columns(count):
    """Of every kind, with empty values and repeated ones."""
    return {
        "id": np.arange(count),
        "text": ["é\0" * (row % 3) for row in range(count)],
        "bytes": [[b"\xff" * row, b""] for row in range(count)],
        "points": ar.Ragged([np.ones((row % 4, 2), np.int16) for row in range(count)]),
        "meta": ar.Objects([{"row": [row, None, "a"], 5: b"b"} for row in range(count)]),
    }


def damaged(rng, message):
    data = bytearray(message)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        data = data or bytearray(1)
        # The ends hold the headers, references and splits.
        near_an_end = rng.integers(-150, 60) % len(data)
        at = near_an_end if rng.random() < 0.4 else rng.integers(len(data))
        match rng.integers(10):
            case 0 | 1 | 2:
                data[at] ^= 1 << rng.integers(8)
            case 3 | 4:
                data[at] = (data[at] + rng.choice([-1, 1])) % 256
            case 5 | 6:
                data[at] = rng.choice([0, 15, 127, 240, 255])
            case 7 | 8:
                source = rng.integers(len(data))
                piece = data[source : source + min(rng.choice([4, 12]), len(data) - at)]
                data[at : at + len(piece)] = piece
            case 9:
                del data[at : at + rng.integers(1, 5)]
    return bytes(data)


_ODD_NUMBERS = [0, 1, 2, 3, 255, 257, 4097, 2**20 + 1, 2**31, 2**32 - 1, 2**60 + 1, 2**62]
_ODD_NUMBERS += [2**63 - 255, 2**63 - 1, 2**64 - 1, -1, -(2**63)]
_ODD_FLOATS = [0.0, -0.0, -1.0, 1e-320, 1e61, 1e308, float("inf"), float("nan")]


def with_odd_values(rng, message):
    """Sets one or two fields of a protobuf message, at any depth, to values from the edges."""
    for _ in range(rng.integers(1, 3)):
        with contextlib.suppress(ValueError):  # the value does not fit the field
            _set_one(rng, message)
    return message


def _set_one(rng, message):
    fields = [field for field, _ in message.ListFields()] if rng.random() < 0.7 else []
    fields = fields or list(message.DESCRIPTOR.fields)
    field = fields[rng.integers(len(fields))]
    value = getattr(message, field.name)
    is_list = hasattr(value, "append")
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and not is_list:
        _set_one(rng, value)
    elif field.message_type:
        _set_one(
            rng, value[rng.integers(len(value))] if value and rng.random() < 0.8 else value.add()
        )
    elif is_list:
        value.append(_odd(rng, value[0] if value else "" if field.type == field.TYPE_STRING else 0))
    else:
        setattr(message, field.name, _odd(rng, value))


def _odd(rng, like):
    def pick(values):
        return values[rng.integers(len(values))]

    if isinstance(like, bytes):
        word = pick([np.array(pick(_ODD_FLOATS)), np.array(pick(_ODD_NUMBERS) % 2**64, np.uint64)])
        return pick(
            [
                like[:-1],
                like[:-8],
                like * 2,
                word.tobytes() + like[8:],
                damaged(rng, like + b"a" * 9),
            ]
        )
    if isinstance(like, str):
        return pick(["", "*", "replay", "../x", "\0", "é" * 3000, "object", "float32"])
    if isinstance(like, bool):
        return not like
    return pick(_ODD_FLOATS if isinstance(like, float) else [*_ODD_NUMBERS, like + 1, like - 256])


def decoded(schema, block):
    """The block's items, or None if it is refused."""
    # Copies of the exact size, so that a sanitizer sees any read past their ends.
    block = block._replace(
        pool=np.frombuffer(block.pool, np.uint8).copy().data,
        records=np.frombuffer(block.records, np.uint8).copy().data,
        positions=b"",
    )
    try:
        blocks.check(schema, block)
    except InvalidInput:
        # A learner does not check first, and must come to no harm either.
        with contextlib.suppress(InvalidInput):
            blocks.to_plain(schema, [block], min(block.items, 99))
        return None
    items = blocks.to_plain(schema, [block], block.items)
    located = Located.in_blocks([(block, blocks.layout_of(schema, block.splits), 0)])
    assert blocks.to_plain(schema, located.blocks(SCRATCH), block.items) == items
    columns, wanted = (blocks.byte_columns(schema, block.items) for _ in range(2))
    located.groups()[0].decode(columns)
    blocks.decode(schema, items, wanted, np.arange(block.items))
    for field, got, own in zip(schema.fields, columns, wanted, strict=True):
        if field.variable:
            variable.read(got, slice(None))  # what is sound must be readable
        assert (got.cells() == own.cells()).all() if field.variable else (got == own).all()
    rows = np.arange(0, block.items, 2)
    blocks.check(schema, blocks.select(blocks.layout_of(schema, block.splits), block, rows))
    return items


SCRATCH = Scratch()


def try_one(seed, modules):
    """Whether the damaged block was still sound."""
    rng = np.random.default_rng(seed)
    schema, message = samples()[rng.integers(len(samples()))]
    message = damaged(rng, message)
    try:
        parsed = [blocks.Block.from_proto(b) for b in pb.SampleResponse.FromString(message).blocks]
    except DecodeError:
        parsed = None
    try:
        received = framing.read(message, pb.SampleResponse)[0]
    except DecodeError:
        received = None
    assert received == parsed, seed
    outcomes = []
    for module in modules:
        with using(module):
            outcomes.append([decoded(schema, block) for block in received or []])
    assert all(outcome == outcomes[0] for outcome in outcomes), seed
    return any(outcomes[0])


if __name__ == "__main__":
    assert kernels.active.NAME == "c"
    stop_at, tried, sound = time.monotonic() + float(sys.argv[1]), 0, 0
    while time.monotonic() < stop_at:
        sound += try_one(tried, [kernels.active, twin] if tried % 16 == 0 else [kernels.active])
        tried += 1
    print(f"{tried} blocks tried, {sound} of them sound, with {kernels.active.__file__}")
