"""The block kernels in NumPy: the specification of the C ones, their oracle, and their fallback.

Both raise ValueError for the same inputs, and give the same bytes for all others. Loops over frames
use memoryviews rather than arrays, since a NumPy call costs more than a small frame does.

A pool is frames back to back. A frame is a header of three uint32 (kind << 29 | length of the
body, decoded size, distance back to its key frame) and a body. docs/protocol.md has the bodies.

`shapes` has one row (rows, outer, parts, inner) for each pooled field, as in `blocks.Split`. A
record ends with the references of those fields. A frame's place is the number of its pool or
segment << SEGMENT_SHIFT | its offset there.
"""

import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from mmap import mmap

import lz4.block
import numpy as np

from apex_replay_core.arrays import Array, Buffer, Bytes, Floats, Ints, byte_rows

NAME = "numpy"

RAW, LZ4, PACKED, DELTA, VALUE = range(5)
HEADER = struct.Struct("<III")
KIND_SHIFT = 29
MAX_CHAIN = 64
SEGMENT_SHIFT = 32
_WORD = 4
_MAX_GAP = 255
_GROUP = 16
_WRONG_SIZE = "a reference leads to no frame of its field's size"

Segments = Sequence[mmap | bytearray | Buffer]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _bytes(data: Buffer | Array | mmap | bytearray) -> Bytes:
    return data.reshape(-1) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def _part(data: memoryview, offset: int, size: int) -> memoryview:
    _require(size >= 0 and 0 <= offset <= len(data) - size, "an offset is out of range")
    return data[offset : offset + size]


def _rows_at(data: Bytes, offsets: Ints, size: int) -> Bytes:
    """A copy of the `size` bytes at each offset."""
    _require(((offsets >= 0) & (offsets <= len(data) - size)).all(), "an offset is out of range")
    every_start: Bytes = np.ndarray((max(len(data) - size + 1, 0), size), np.uint8, data, 0, (1, 1))
    return every_start[offsets]


def _views(segments: Segments, numbers: Ints) -> dict[int, memoryview]:
    """The segments that these numbers name."""
    used = set(numbers.reshape(-1).tolist())
    _require(not used or (min(used) >= 0 and max(used) < len(segments)), "no such segment")
    return {number: _bytes(segments[number]).data for number in used}


def _padded(frame: Bytes, multiple: int) -> Bytes:
    return np.concatenate([frame, np.zeros(-len(frame) % multiple, np.uint8)])


# ---------------------------------------------------------------------------------------- Encode


def first_equal(data: Bytes, offsets: Ints, size: int, out: Ints) -> None:
    """out[i] is the lowest j such that the `size` bytes at offsets[j] and offsets[i] are equal."""
    view = _bytes(data).data
    seen: dict[bytes, int] = {}
    out[:] = [
        seen.setdefault(bytes(_part(view, offset, size)), index)
        for index, offset in enumerate(offsets.tolist())
    ]


def rank_distinct(values: Ints, distinct: Ints, ranks: Ints) -> int:
    """Lists and counts the distinct values, in order; values[i] is distinct[ranks[i]].

    The C kernel takes memory in proportion to the range of the values.
    """
    found, ranks[:] = np.unique(values, return_inverse=True)
    distinct[: len(found)] = found
    return len(found)


def raw_frames(data: Bytes, offsets: Ints, size: int) -> bytes:
    """The `size` bytes at each offset as a RAW frame, back to back."""
    frames = np.empty((len(offsets), HEADER.size + size), np.uint8)
    frames[:, : HEADER.size] = memoryview(HEADER.pack(RAW << KIND_SHIFT | size, size, 0))
    frames[:, HEADER.size :] = _rows_at(_bytes(data), offsets, size)
    return frames.tobytes()


def unweave(data: Bytes, offsets: Ints, outer: int, parts: int, inner: int, out: Bytes) -> None:
    """Copies the bytes [outer][parts][inner] at each offset to `out` as [parts][outer][inner]."""
    woven = _rows_at(_bytes(data), offsets, outer * parts * inner).reshape(-1, outer, parts, inner)
    out.reshape(-1, parts, outer, inner)[...] = woven.swapaxes(1, 2)


def encode_deltas(
    data: Bytes, offsets: Ints, size: int, key_bytes: int, most_bytes: int, ends: Ints
) -> tuple[bytes, int]:
    """Encodes the frames at offsets[1:], each against the one before, while that pays.

    It pays while a delta is smaller than `key_bytes`, which the frame at offsets[0] takes as a key
    frame, header included. Returns the frames and their number; ends[i] is where frame i ends,
    counted from the start of the key frame, and is at most `most_bytes`.
    """
    padded = np.zeros((len(offsets), size + -size % _WORD), np.uint8)
    padded[:, :size] = _rows_at(_bytes(data), offsets, size)
    frames: list[bytes] = []
    end = key_bytes
    for before, words in pairwise(padded.view(np.uint32)):
        changed = (words != before).nonzero()[0]
        gaps = _gaps_before(changed)
        if gaps.max(initial=0) > _MAX_GAP:
            # A gap too long for a byte is bridged by writing unchanged words.
            bridges = [
                np.arange(word - gap + _MAX_GAP, word, _MAX_GAP + 1)
                for word, gap in zip(changed[gaps > _MAX_GAP], gaps[gaps > _MAX_GAP], strict=True)
            ]
            changed = np.sort(np.concatenate([changed, *bridges]))
            gaps = _gaps_before(changed)
        body = gaps.astype(np.uint8).tobytes() + words[changed].tobytes()
        if HEADER.size + len(body) > min(key_bytes - 1, most_bytes - end):
            break
        frames.append(HEADER.pack(DELTA << KIND_SHIFT | len(body), size, end) + body)
        end += len(frames[-1])
        ends[len(frames) - 1] = end
    return b"".join(frames), len(frames)


def _gaps_before(changed: Ints) -> Ints:
    gaps = changed.copy()
    gaps[1:] -= changed[:-1] + 1
    return gaps


def pack(frame: Bytes, stride: int) -> bytes:
    """The body of a PACKED frame: differences from `stride` bytes earlier, in few bits."""
    _require(_GROUP <= stride <= len(frame), "the stride is out of range")
    residual = frame.copy()
    residual[stride:] -= frame[:-stride]
    signed = _padded(residual, 2 * _GROUP).view(np.int8)
    groups = ((signed << 1) ^ (signed >> 7)).view(np.uint8).reshape(-1, _GROUP)
    widths = np.frexp(groups.max(axis=1))[1].astype(np.uint8)
    bits = np.unpackbits(groups[..., None], axis=2, bitorder="little")
    kept = np.broadcast_to(np.arange(8) < widths[:, None, None], bits.shape)
    packed = np.packbits(bits[kept], bitorder="little")
    nibbles = widths[::2] | widths[1::2] << 4
    return b"".join([struct.pack("<I", stride), nibbles.tobytes(), packed.tobytes()])


# ---------------------------------------------------------------------------------------- Decode


def _header(pool: memoryview, offset: int) -> tuple[int, int, int, memoryview]:
    """A frame's kind, decoded size, distance to its key frame, and body."""
    start = offset + HEADER.size
    if start > len(pool):
        raise ValueError("a frame runs past the end of the pool")
    word, size, back = HEADER.unpack_from(pool, offset)
    kind, length = divmod(word, 1 << KIND_SHIFT)
    if start + length > len(pool):
        raise ValueError("a frame runs past the end of the pool")
    if kind > VALUE:
        raise ValueError("a frame is of an unknown kind")
    if back > offset or (back > 0) != (kind == DELTA):
        raise ValueError("a frame has a wrong key frame")
    return kind, size, back, pool[start : start + length]


def _unpack(body: Bytes, size: int) -> Bytes:
    pairs = -(-size // (2 * _GROUP))
    _require(len(body) >= 4 + pairs, "a packed frame is malformed")
    stride, nibbles = int(body[:4].view(np.uint32)[0]), body[4 : 4 + pairs]
    widths = np.stack([nibbles & 15, nibbles >> 4], axis=1).reshape(-1)
    fits = len(body) == 4 + pairs + 2 * widths.sum(dtype=np.int64) and widths.max() <= 8
    _require(fits and _GROUP <= stride <= size, "a packed frame is malformed")
    # A value has at most 8 bits, so it lies within two bytes.
    packed = np.append(body[4 + pairs :], np.zeros(2, np.uint8))
    two_bytes = packed[:-1] | packed[1:].astype(np.uint16) << 8
    width = widths.astype(np.int64)[:, None]
    first_bit = _GROUP * (width.cumsum(axis=0) - width) + width * np.arange(_GROUP)
    values = two_bytes.take(first_bit >> 3) >> (first_bit & 7) & (1 << width) - 1
    zigzag = values.astype(np.uint8).reshape(-1)[:size]
    residual = _padded((zigzag >> 1) ^ ((zigzag & 1) * np.uint8(255)), stride)
    return residual.reshape(-1, stride).cumsum(axis=0, dtype=np.uint8).reshape(-1)[:size]


def _check_lz4(body: bytes, size: int) -> None:
    """Holds a body to the letter of the LZ4 block format, which the library does not."""
    at = made = 0
    try:
        while True:
            token = body[at]
            literals = token >> 4
            at += 1
            if literals == 15:
                literals, at = _long_length(body, at)
            at += literals
            made += literals
            if at == len(body) and made == size:
                return
            if made + 12 > size or not 0 < (body[at] | body[at + 1] << 8) <= made:
                break
            match = token & 15
            at += 2
            if match == 15:
                match, at = _long_length(body, at)
            made += match + 4
            if made + 5 > size:
                break
    except IndexError:
        pass
    raise ValueError("an LZ4 frame is malformed")


def _long_length(body: bytes, at: int) -> tuple[int, int]:
    """An LZ4 length of 15 or more, and the position after it."""
    length = 15
    while body[at] == 255:
        length += 255
        at += 1
    return length + body[at], at + 1


def _decode_frame(kind: int, body: memoryview, size: int, before: Buffer) -> Buffer:
    """`before` is the decoded frame that precedes this one in the pool."""
    if kind == RAW:
        _require(len(body) == size, "a raw frame has a wrong length")
        return body
    if kind == PACKED:
        return _unpack(_bytes(body), size).data
    if kind == LZ4:
        try:
            frame: bytes = lz4.block.decompress(body, uncompressed_size=size)
        except lz4.block.LZ4BlockError:
            raise ValueError("an LZ4 frame is malformed") from None
        _require(len(frame) == size, "an LZ4 frame is malformed")
        return frame
    _require(kind == DELTA, _WRONG_SIZE)
    count, extra = divmod(len(body), 1 + _WORD)
    words = np.frombuffer(bytearray().join([before, bytes(-size % _WORD)]), np.uint32)
    changed = (np.frombuffer(body[:count], np.uint8).astype(np.int64) + 1).cumsum() - 1
    _require(not extra and (not count or changed[-1] < len(words)), "a delta frame is malformed")
    words[changed] = np.frombuffer(body[count:], np.uint32)
    return words.data.cast("B")[:size]


def _references(records: Buffer, record_bytes: int, shapes: Ints) -> tuple[Ints, Ints]:
    """Each record's references, and the size of the frame that each column of them needs."""
    sizes = np.repeat(shapes[:, 1] * shapes[:, 3], shapes[:, 0] * shapes[:, 2])
    tail = _bytes(records).reshape(-1, record_bytes)[:, record_bytes - 4 * len(sizes) :]
    return tail.copy().view(np.uint32).astype(np.int64), sizes


def check_frames(
    pool: Buffer, records: Buffer, record_bytes: int, values: int, shapes: Ints, budget: int
) -> int:
    """Raises unless every frame decodes and every reference leads to a frame of its size.

    Before those references, a record has so many that must lead to `values`. The key frames may
    decode to `budget` bytes. Returns what is left of that.
    """
    data = _bytes(pool).data
    references, wanted = _references(records, record_bytes, shapes)
    allowed = set(wanted.tolist())
    sizes: dict[int, int] = {}  # by offset
    value_offsets: set[int] = set()
    offset = key = chain = 0
    frame: Buffer = b""
    while offset < len(data):
        kind, size, back, body = _header(data, offset)
        if values and kind == VALUE:
            value_offsets.add(offset)
            frame = b""
            offset += HEADER.size + len(_value(data, offset))
            continue
        _require(size in allowed, "a frame has the size of no field")
        budget -= 0 if kind == DELTA else size
        _require(budget >= 0, "its key frames decode to more than the limit")
        if kind != DELTA:
            key = offset
            chain = 0
        chain += 1
        follows = back == offset - key and (kind != DELTA or size == len(frame))
        _require(follows, "a frame has a wrong key frame")
        _require(chain <= MAX_CHAIN, "a chain of frames is too long")
        if kind == LZ4:
            _check_lz4(body.tobytes(), size)
        frame = _decode_frame(kind, body, size, frame)
        sizes[offset] = size
        offset += HEADER.size + len(body)
    stop = record_bytes - 4 * len(wanted)
    to_values = _bytes(records).reshape(-1, record_bytes)[:, stop - 4 * values : stop]
    are_found = value_offsets.issuperset(np.frombuffer(to_values.tobytes(), np.uint32).tolist())
    _require(are_found, "a reference leads to no value")
    for column, size in zip(references.T.tolist(), wanted.tolist(), strict=True):
        _require(set(map(sizes.get, column)) <= {size}, _WRONG_SIZE)
    return budget


def decode_frames(
    pool: Buffer,
    records: Buffer,
    record_bytes: int,
    shapes: Ints,
    columns: Sequence[Bytes],
    rows: Ints,
) -> None:
    """Writes the pooled fields of record i to row rows[i] of their columns."""
    references, _ = _references(records, record_bytes, shapes)
    _decode_columns({0: _bytes(pool).data}, references, shapes, columns, rows)


def _decode_columns(
    pools: Mapping[int, memoryview],
    places: Ints,
    shapes: Ints,
    columns: Sequence[Array],
    rows: Ints,
) -> None:
    """`places` has a row for each item, with the frames of one field after those of another."""
    _require(len(rows) == len(places), "there must be one row for each record")
    for (count, outer, parts, inner), column in zip(shapes.tolist(), columns, strict=True):
        _require(((rows >= 0) & (rows < len(column))).all(), "a row is out of range")
        own = places[:, : count * parts].reshape(-1).tolist()
        places = places[:, count * parts :]
        decoded = _decode_rising(pools, sorted(set(own)), outer * inner)
        frames = _bytes(b"".join(map(decoded.__getitem__, own)))
        woven = frames.reshape(-1, parts, outer, inner).swapaxes(1, 2)
        if len(rows):
            byte_rows(column)[rows] = woven.reshape(len(rows), -1)


def _decode_rising(
    pools: Mapping[int, memoryview], places: list[int], size: int
) -> dict[int, Buffer]:
    """The frames at these rising places. Each chain is decoded once, however many it has."""
    decoded: dict[int, Buffer] = {}
    frame: Buffer = b""
    chain_place = -1
    offset = length = 0  # of the chain: where its next frame starts, and how many came before
    for place in places:
        number, target = divmod(place, 1 << SEGMENT_SHIFT)
        pool = pools[number]
        kind, found_size, back, body = _header(pool, target)
        if kind == RAW and found_size == size == len(body):
            decoded[place] = body
            continue
        key = target - back
        if place - back != chain_place:
            chain_place = place - back
            offset = key
            length = 0
        while place not in decoded:
            _require(length < MAX_CHAIN, "a chain of frames is too long")
            kind, found_size, back, body = _header(pool, offset)
            _require(back == offset - key, "a frame has a wrong key frame")
            _require(found_size == size, _WRONG_SIZE)
            frame = _decode_frame(kind, body, size, frame)
            if offset == target:
                decoded[place] = frame
            offset += HEADER.size + len(body)
            length += 1
    return decoded


def spread(
    records: Buffer, record_bytes: int, columns: Sequence[tuple[int, Bytes]], rows: Ints
) -> None:
    """For each (offset, column), copies the field at that offset of record i to column[rows[i]]."""
    table = _bytes(records).reshape(-1, record_bytes)
    _require(len(rows) == len(table), "there must be one row for each record")
    _require(rows.min(initial=0) >= 0, "a row is out of range")
    highest = rows.max(initial=-1)
    for offset, column in columns:
        _require(highest < len(column), "a row is out of range")
        _require(0 <= offset <= record_bytes - column.shape[1], "a field is outside the record")
        column[rows] = table[:, offset : offset + column.shape[1]]


def _value(pool: memoryview, offset: int) -> memoryview:
    kind, size, _, body = _header(pool, offset)
    _require(kind == VALUE and size == len(body), "a reference leads to no value")
    return body


def _values_at(segments: Segments, places: Ints) -> list[memoryview]:
    views = _views(segments, places >> SEGMENT_SHIFT)
    found = [divmod(place, 1 << SEGMENT_SHIFT) for place in places.reshape(-1).tolist()]
    return [_value(views[number], offset) for number, offset in found]


def value_sizes(segments: Segments, places: Ints, sizes: Ints) -> None:
    """The size in bytes of the value at each place."""
    sizes.reshape(-1)[:] = [len(value) for value in _values_at(segments, places)]


def join_values(segments: Segments, places: Ints, out: Bytes) -> None:
    """Copies the values at these places to `out`, which they must fill."""
    joined = b"".join(_values_at(segments, places))
    _require(len(joined) == len(out), "the arguments' lengths do not agree")
    out[:] = _bytes(joined)


# ---------------------------------------------------------------------------------------- Gather


def gather(
    segments: Segments,
    places: Ints,
    record_bytes: int,
    references: int,
    records: Bytes,
    pool: Bytes,
) -> tuple[int, int]:
    """Makes a block of stored items, for as long as they fit into `records` and `pool`.

    `places` has a row for each item: its segment, the offsets there of its record and of its
    block's pool, and that pool's size. Each item brings the frames it refers to and those that
    they depend on. Returns the number of items and the bytes of `pool` used.
    """
    places = places[: len(records) // record_bytes]
    table = records[: len(places) * record_bytes].reshape(-1, record_bytes)
    table[:] = _records_at(segments, places, record_bytes)
    if not references:
        return len(places), 0
    offsets = table[:, record_bytes - 4 * references :].copy().view(np.uint32)
    pools, frames = _frames_in_pools(segments, places, offsets)
    return _copy_chains(pools, frames, table, pool)


def _records_at(segments: Segments, places: Ints, record_bytes: int) -> Bytes:
    views = _views(segments, places[:, 0])
    if len(views) == 1:
        (view,) = views.values()
        return _rows_at(_bytes(view), places[:, 1], record_bytes)
    records = np.empty((len(places), record_bytes), np.uint8)
    for number, view in views.items():
        is_here = places[:, 0] == number
        records[is_here] = _rows_at(_bytes(view), places[is_here, 1], record_bytes)
    return records


def _frames_in_pools(
    segments: Segments, places: Ints, references: Array
) -> tuple[dict[int, memoryview], Ints]:
    """Numbers these stored items' pools. Returns the pools, and the places of the frames."""
    views = _views(segments, places[:, 0])
    numbers: dict[tuple[int, int, int], int] = {}
    of_items = [
        numbers.setdefault((segment, start, size), len(numbers))
        for segment, _, start, size in places.tolist()
    ]
    pools = {n: _part(views[segment], start, size) for (segment, start, size), n in numbers.items()}
    return pools, (np.array(of_items, np.int64) << SEGMENT_SHIFT)[:, None] + references


def _copy_chains(
    sources: Mapping[int, memoryview], frames: Ints, records: Bytes, pool: Bytes
) -> tuple[int, int]:
    """Copies each record's chains to `pool` while they fit, and writes the record's references."""
    out = pool.data
    used = 0
    references = []
    for own in frames.tolist():
        chain_of = {}  # by a frame's place, that of its key frame
        chains = {}  # by a key frame's place, the bytes up to the last frame that is needed
        for place in sorted(set(own)):
            number, offset = divmod(place, 1 << SEGMENT_SHIFT)
            _, _, back, body = _header(sources[number], offset)
            chain_of[place] = place - back
            chains[place - back] = sources[number][offset - back : offset + HEADER.size + len(body)]
        if used + sum(map(len, chains.values())) > len(out):
            break
        moved_by = {}
        for place, chain in chains.items():
            out[used : used + len(chain)] = chain
            moved_by[place] = used - place
            used += len(chain)
        references.append([place + moved_by[chain_of[place]] for place in own])
    if references:
        tail = np.array(references, np.uint32).view(np.uint8)
        records[: len(tail), records.shape[1] - tail.shape[1] :] = tail
    return len(references), used


def gather_frames(
    segments: Segments, frames: Ints, record_bytes: int, records: Bytes, pool: Bytes
) -> tuple[int, int]:
    """As `gather`, for given records whose frames lie anywhere. It fills in their references.

    `frames` has a row of places for each record.
    """
    views = _views(segments, frames >> SEGMENT_SHIFT)
    return _copy_chains(views, frames, records.reshape(len(frames), record_bytes), pool)


def decode_places(
    segments: Segments,
    frames: Ints,
    shapes: Ints,
    columns: Sequence[Array],
    rows: Ints,
) -> None:
    """Decodes frames where they lie, as `gather_frames` and then `decode_frames` would."""
    _decode_columns(_views(segments, frames >> SEGMENT_SHIFT), frames, shapes, columns, rows)


def store_bytes(segment: mmap, at: int, data: Buffer) -> None:
    """Copies data that will not be read soon. If it is large, the C kernel bypasses the cache."""
    _require(0 <= at <= len(segment) - len(data), "an offset is out of range")
    segment[at : at + len(data)] = data


def decode_stored(
    segments: Segments,
    places: Ints,
    record_bytes: int,
    fields: Ints,
    shapes: Ints,
    columns: Sequence[Array],
    positions: Array,
) -> None:
    """Decodes stored items as `gather` and then `spread` and `decode_frames` would.

    `fields` has a row for each column: its offset in a record, or -1 if it is pooled, and its size.
    Item i goes to row positions[i], or to row i if there are no positions.
    """
    rows = positions.astype(np.int64) if len(positions) else np.arange(len(places))
    records = _records_at(segments, places, record_bytes).reshape(-1).data
    pairs = list(zip(fields[:, 0].tolist(), columns, strict=True))
    spread(records, record_bytes, [(at, byte_rows(own)) for at, own in pairs if at >= 0], rows)
    if pooled := [column for at, column in pairs if at < 0]:
        references, _ = _references(records, record_bytes, shapes)
        pools, frames = _frames_in_pools(segments, places, references)
        _decode_columns(pools, frames, shapes, pooled, rows)


# ----------------------------------------------------------------------------------------- Check


def first_outside(values: Floats, limit: float) -> int:
    """The index of the first value that is NaN or larger than `limit` in size, or else -1."""
    fine = np.abs(values) <= limit
    return -1 if fine.all() else int(fine.argmin())


def first_foreign(keys: Ints, lowest: int, first_byte: int, count: int) -> int:
    """The index of the first key below `lowest`, or whose lowest byte is not one of `count`."""
    # The subtraction wraps, so that one comparison checks both ends of the range.
    bad = (keys.astype(np.uint8) - np.uint8(first_byte) >= count) | (keys < lowest)
    return int(bad.argmax()) if bad.any() else -1
