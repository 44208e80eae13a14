"""The block kernels in NumPy: the specification of the C ones, their oracle, and their fallback.

Both raise ValueError for the same inputs, and give the same bytes for all others.

A pool is frames back to back. A frame is a header of three uint32 (kind << 29 | length of the
body, decoded size, distance back to its key frame) and a body. docs/protocol.md has the bodies.

`shapes` has one row (rows, outer, parts, inner) for each pooled field, as in `blocks.Split`. A
record ends with the references of those fields.
"""

import functools
import struct
from collections.abc import Sequence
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


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _bytes(data: Buffer | Array | mmap) -> Bytes:
    return data.reshape(-1) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def _frame(data: Bytes, offset: int, size: int) -> Bytes:
    _require(0 <= offset <= len(data) - size, "an offset is out of range")
    return data[offset : offset + size]


def _padded(frame: Bytes, multiple: int) -> Bytes:
    return np.concatenate([frame, np.zeros(-len(frame) % multiple, np.uint8)])


# ---------------------------------------------------------------------------------------- Encode


def first_equal(data: Bytes, offsets: Ints, size: int, out: Ints) -> None:
    """out[i] is the lowest j such that the `size` bytes at offsets[j] and offsets[i] are equal."""
    data, seen = _bytes(data), dict[bytes, int]()
    for index, offset in enumerate(offsets.tolist()):
        out[index] = seen.setdefault(_frame(data, offset, size).tobytes(), index)


def rank_distinct(values: Ints, distinct: Ints, ranks: Ints) -> int:
    """Lists and counts the distinct values, in order; values[i] is distinct[ranks[i]].

    The C kernel takes memory in proportion to the range of the values.
    """
    found, ranks[:] = np.unique(values, return_inverse=True)
    distinct[: len(found)] = found
    return len(found)


def rows_equal(rows: Bytes, table: Bytes, index: Ints, out: Array) -> None:
    """out[i] says whether rows[i] equals table[index[i]]."""
    _require(((index >= 0) & (index < len(table))).all(), "a row is out of range")
    out[:] = (rows == table[index]).all(axis=1)


def raw_frames(data: Bytes, offsets: Ints, size: int) -> bytes:
    """The `size` bytes at each offset as a RAW frame, back to back."""
    data = _bytes(data)
    _require(((offsets >= 0) & (offsets <= len(data) - size)).all(), "an offset is out of range")
    frames = np.empty((len(offsets), HEADER.size + size), np.uint8)
    frames[:, : HEADER.size] = memoryview(HEADER.pack(RAW << KIND_SHIFT | size, size, 0))
    frames[:, HEADER.size :] = np.lib.stride_tricks.sliding_window_view(data, size)[offsets]
    return frames.tobytes()


def unweave(data: Bytes, offsets: Ints, outer: int, parts: int, inner: int, out: Bytes) -> None:
    """Copies the bytes [outer][parts][inner] at each offset to `out` as [parts][outer][inner]."""
    data, planes = _bytes(data), out.reshape(len(offsets), parts, outer, inner)
    for plane, offset in zip(planes, offsets.tolist(), strict=True):
        woven = _frame(data, offset, plane.size).reshape(outer, parts, inner)
        plane[...] = woven.swapaxes(0, 1)


def encode_deltas(
    data: Bytes, offsets: Ints, size: int, key_bytes: int, most_bytes: int, ends: Ints
) -> tuple[bytes, int]:
    """Encodes the frames at offsets[1:], each against the one before, while that pays.

    It pays while a delta is smaller than `key_bytes`, which the frame at offsets[0] takes as a key
    frame, header included. Returns the frames and their number; ends[i] is where frame i ends,
    counted from the start of the key frame, and is at most `most_bytes`.
    """
    data, frames, end = _bytes(data), list[bytes](), key_bytes
    before = _padded(_frame(data, offsets[0], size), _WORD).view(np.uint32)
    for offset in offsets[1:].tolist():
        words = _padded(_frame(data, offset, size), _WORD).view(np.uint32)
        changed, at = [], 0
        for word in np.flatnonzero(words != before).tolist():
            # A gap too long for a byte is bridged by writing unchanged words.
            changed += [*range(at + _MAX_GAP, word, _MAX_GAP + 1), word]
            at = word + 1
        gaps = np.diff(changed, prepend=-1) - 1
        body = gaps.astype(np.uint8).tobytes() + words[changed].tobytes()
        if HEADER.size + len(body) > min(key_bytes - 1, most_bytes - end):
            break
        frames.append(HEADER.pack(DELTA << KIND_SHIFT | len(body), size, end) + body)
        ends[len(frames) - 1] = end = end + len(frames[-1])
        before = words
    return b"".join(frames), len(frames)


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


def _header(pool: Bytes, offset: int) -> tuple[int, int, int, Bytes]:
    """A frame's kind, decoded size, distance to its key frame, and body."""
    _require(offset + HEADER.size <= len(pool), "a frame runs past the end of the pool")
    word, size, back = HEADER.unpack_from(pool.data, offset)
    kind, length, start = word >> KIND_SHIFT, word % (1 << KIND_SHIFT), offset + HEADER.size
    _require(start + length <= len(pool), "a frame runs past the end of the pool")
    _require(kind <= VALUE, "a frame is of an unknown kind")
    _require(back <= offset and (back > 0) == (kind == DELTA), "a frame has a wrong key frame")
    return kind, size, back, pool[start : start + length]


def _unpack(body: Bytes, size: int) -> Bytes:
    pairs = -(-size // (2 * _GROUP))
    _require(len(body) >= 4 + pairs, "a packed frame is malformed")
    stride, nibbles = int(body[:4].view(np.uint32)[0]), body[4 : 4 + pairs]
    widths = np.stack([nibbles & 15, nibbles >> 4], axis=1).reshape(-1)
    fits = len(body) == 4 + pairs + 2 * widths.sum(dtype=np.int64) and widths.max() <= 8
    _require(fits and _GROUP <= stride <= size, "a packed frame is malformed")
    bits = np.zeros((len(widths), _GROUP, 8), np.uint8)
    kept = np.broadcast_to(np.arange(8) < widths[:, None, None], bits.shape)
    bits[kept] = np.unpackbits(body[4 + pairs :], bitorder="little")
    zigzag = np.packbits(bits, axis=2, bitorder="little").reshape(-1)[:size]
    residual = _padded((zigzag >> 1) ^ ((zigzag & 1) * np.uint8(255)), stride)
    return residual.reshape(-1, stride).cumsum(axis=0, dtype=np.uint8).reshape(-1)[:size]


def _check_lz4(body: bytes, size: int) -> None:
    """Holds a body to the letter of the LZ4 block format, which the library does not."""
    at = made = 0

    def length(nibble: int) -> int:
        nonlocal at
        total, more = nibble, nibble == 15
        while more:
            _require(at < len(body), "an LZ4 frame is malformed")
            total, more, at = total + body[at], body[at] == 255, at + 1
        return total

    while True:
        _require(at < len(body), "an LZ4 frame is malformed")
        token, at = body[at], at + 1
        literals = length(token >> 4)
        at, made = at + literals, made + literals
        if at == len(body) and made == size:
            return
        _require(at + 2 <= len(body) and made + 12 <= size, "an LZ4 frame is malformed")
        distance, at = body[at] | body[at + 1] << 8, at + 2
        _require(0 < distance <= made, "an LZ4 frame is malformed")
        made += length(token & 15) + 4
        _require(made + 5 <= size, "an LZ4 frame is malformed")


def _apply(kind: int, body: Bytes, size: int, before: Bytes) -> Bytes:
    """Decodes one frame. `before` is the frame that precedes it in the pool."""
    _require(kind != VALUE, "a reference leads to no frame of its field's size")
    if kind == RAW:
        _require(len(body) == size, "a raw frame has a wrong length")
        return body
    if kind == PACKED:
        return _unpack(body, size)
    if kind == LZ4:
        try:
            frame = _bytes(lz4.block.decompress(body, uncompressed_size=size))
        except lz4.block.LZ4BlockError:
            raise ValueError("an LZ4 frame is malformed") from None
        _require(len(frame) == size, "an LZ4 frame is malformed")
        return frame
    count, extra = divmod(len(body), 1 + _WORD)
    words = _padded(before, _WORD).view(np.uint32)
    changed = np.cumsum(body[:count].astype(np.int64) + 1) - 1
    _require(not extra and (not count or changed[-1] < len(words)), "a delta frame is malformed")
    words[changed] = body[count:].view(np.uint32)
    return words.view(np.uint8)[:size]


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
    data, (references, wanted) = _bytes(pool), _references(records, record_bytes, shapes)
    sizes, allowed = dict[int, int](), set(wanted.tolist())
    offset = key = chain = 0
    frame, value_offsets = data[:0], set[int]()
    while offset < len(data):
        kind, size, back, body = _header(data, offset)
        if values and kind == VALUE:
            value_offsets.add(offset)
            frame, offset = data[:0], offset + HEADER.size + len(_value(data, offset))
            continue
        _require(size in allowed, "a frame has the size of no field")
        budget -= 0 if kind == DELTA else size
        _require(budget >= 0, "its key frames decode to more than the limit")
        key, chain = (key, chain + 1) if kind == DELTA else (offset, 1)
        follows = back == offset - key and (kind != DELTA or size == len(frame))
        _require(follows, "a frame has a wrong key frame")
        _require(chain <= MAX_CHAIN, "a chain of frames is too long")
        if kind == LZ4:
            _check_lz4(body.tobytes(), size)
        frame, sizes[offset] = _apply(kind, body, size, frame), size
        offset += HEADER.size + len(body)
    stop = record_bytes - 4 * len(wanted)
    to_values = _bytes(records).reshape(-1, record_bytes)[:, stop - 4 * values : stop]
    are_found = value_offsets.issuperset(np.frombuffer(to_values.tobytes(), np.uint32).tolist())
    _require(are_found, "a reference leads to no value")
    for column, size in zip(references.T.tolist(), wanted.tolist(), strict=True):
        fine = all(sizes.get(reference) == size for reference in column)
        _require(fine, "a reference leads to no frame of its field's size")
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
    data, (references, sizes) = _bytes(pool), _references(records, record_bytes, shapes)
    _require(len(rows) == len(references), "there must be one row for each record")
    for row, offsets in zip(rows.tolist(), references.tolist(), strict=True):
        known: dict[int, Bytes] = {}
        # Not a generator: Ctrl-C would be lost if it came while Python closed that.
        frames = map(functools.partial(_decode_chain, data, known=known), offsets, sizes.tolist())
        for (count, outer, parts, inner), column in zip(shapes.tolist(), columns, strict=True):
            _require(0 <= row < len(column), "a row is out of range")
            woven = column[row].reshape(count, outer, parts, inner)
            for index in range(count * parts):
                woven[index // parts, :, index % parts] = next(frames).reshape(outer, inner)


def _decode_chain(pool: Bytes, target: int, size: int, known: dict[int, Bytes]) -> Bytes:
    offset = key = target - _header(pool, target)[2]
    frame = pool[:0]
    for _ in range(MAX_CHAIN):
        kind, found, back, body = _header(pool, offset)
        _require(back == offset - key, "a frame has a wrong key frame")
        _require(found == size, "a reference leads to no frame of its field's size")
        if offset not in known:
            known[offset] = _apply(kind, body, size, frame)
        frame = known[offset]
        if offset == target:
            return frame
        offset += HEADER.size + len(body)
    raise ValueError("a chain of frames is too long")


def spread(
    records: Buffer, record_bytes: int, columns: Sequence[tuple[int, Bytes]], rows: Ints
) -> None:
    """For each (offset, column), copies the field at that offset of record i to column[rows[i]]."""
    table = _bytes(records).reshape(-1, record_bytes)
    _require(len(rows) == len(table), "there must be one row for each record")
    for offset, column in columns:
        _require(((rows >= 0) & (rows < len(column))).all(), "a row is out of range")
        _require(0 <= offset <= record_bytes - column.shape[1], "a field is outside the record")
        column[rows] = table[:, offset : offset + column.shape[1]]


def _value(pool: Bytes, offset: int) -> Bytes:
    kind, size, _, body = _header(pool, offset)
    _require(kind == VALUE and size == len(body), "a reference leads to no value")
    return body


def _values_at(segments: Sequence[mmap | Buffer], places: Ints) -> list[Bytes]:
    found = [divmod(place, 1 << SEGMENT_SHIFT) for place in places.reshape(-1).tolist()]
    _require(all(0 <= number < len(segments) for number, _ in found), "no such segment")
    return [_value(_bytes(segments[number]), offset) for number, offset in found]


def value_sizes(segments: Sequence[mmap | Buffer], places: Ints, sizes: Ints) -> None:
    """A place is a value's segment << SEGMENT_SHIFT | its offset."""
    sizes.reshape(-1)[:] = [len(value) for value in _values_at(segments, places)]


def join_values(segments: Sequence[mmap | Buffer], places: Ints, out: Bytes) -> None:
    """Copies the values at these places to `out`, which they must fill."""
    np.concatenate([out[:0], *_values_at(segments, places)], out=out)


# ---------------------------------------------------------------------------------------- Gather


def gather(
    segments: Sequence[mmap | Buffer],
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
    _require(((places[:, 0] >= 0) & (places[:, 0] < len(segments))).all(), "no such segment")
    table = records[: len(places) * record_bytes].reshape(-1, record_bytes)
    for number in np.unique(places[:, 0]).tolist():
        data, chosen = _bytes(segments[number]), places[:, 0] == number
        starts = places[chosen, 1]
        fits = starts.min() >= 0 and starts.max() <= len(data) - record_bytes
        _require(fits, "an offset is out of range")
        table[chosen] = np.lib.stride_tricks.sliding_window_view(data, record_bytes)[starts]
    used = 0
    for index, (number, _, start, size) in enumerate(places.tolist() if references else ()):
        source = _frame(_bytes(segments[number]), start, size)
        offsets = table[index, record_bytes - 4 * references :].view(np.uint32)
        chains: dict[int, int] = {}
        key_of = {}
        for offset in sorted(offsets.tolist()):
            _, _, back, body = _header(source, offset)
            key_of[offset], chains[offset - back] = offset - back, offset + HEADER.size + len(body)
        if used + sum(end - key for key, end in chains.items()) > len(pool):
            return index, used
        moved = {}
        for key, end in chains.items():
            pool[used : used + end - key] = source[key:end]
            moved[key], used = used - key, used + end - key
        offsets[:] = [offset + moved[key_of[offset]] for offset in offsets.tolist()]
    return len(places), used


def gather_frames(
    segments: Sequence[mmap | Buffer], frames: Ints, record_bytes: int, records: Bytes, pool: Bytes
) -> tuple[int, int]:
    """As `gather`, for given records whose frames lie anywhere. It fills in their references.

    `frames` has a row for each record. An entry is a frame's segment << SEGMENT_SHIFT | its offset.
    """
    table, used = records.reshape(len(frames), record_bytes), 0
    for index, own in enumerate(frames.tolist()):
        chains: dict[int, int] = {}
        key_of = {}
        for frame in sorted(own):
            number, offset = divmod(frame, 1 << SEGMENT_SHIFT)
            _require(0 <= number < len(segments), "no such segment")
            _, _, back, body = _header(_bytes(segments[number]), offset)
            key_of[frame], chains[frame - back] = frame - back, back + HEADER.size + len(body)
        if used + sum(chains.values()) > len(pool):
            return index, used
        moved = {}
        for key, size in chains.items():
            number, offset = divmod(key, 1 << SEGMENT_SHIFT)
            pool[used : used + size] = _bytes(segments[number])[offset : offset + size]
            moved[key], used = used - key, used + size
        references = table[index, record_bytes - 4 * len(own) :].view(np.uint32)
        references[:] = [frame + moved[key_of[frame]] for frame in own]
    return len(frames), used


def decode_places(
    segments: Sequence[mmap | Buffer],
    frames: Ints,
    shapes: Ints,
    columns: Sequence[Array],
    rows: Ints,
) -> None:
    """Decodes frames where they lie, as `gather_frames` and then `decode_frames` would."""
    _require(len(rows) == len(frames), "the arguments' lengths do not agree")
    record, pool = np.empty(4 * frames.shape[1], np.uint8), np.empty(1 << 16, np.uint8)
    for index in range(len(frames)):
        while not gather_frames(segments, frames[index : index + 1], len(record), record, pool)[0]:
            pool = np.empty(4 * len(pool), np.uint8)
        targets, row = [byte_rows(column) for column in columns], rows[index : index + 1]
        decode_frames(pool.data, record.data, len(record), shapes, targets, row)


def store_bytes(segment: mmap, at: int, data: Buffer) -> None:
    """Copies data that will not be read soon. If it is large, the C kernel bypasses the cache."""
    _require(0 <= at <= len(segment) - len(data), "an offset is out of range")
    segment[at : at + len(data)] = data


def decode_stored(
    segments: Sequence[mmap | Buffer],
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
    records = np.empty((len(places), record_bytes), np.uint8)
    gathered = gather(segments, places, record_bytes, 0, records.reshape(-1), records[:0, 0])
    _require(gathered[0] == len(rows), "there must be one row for each record")
    pairs = [(at, byte_rows(c)) for at, c in zip(fields[:, 0].tolist(), columns, strict=True)]
    spread(records.reshape(-1).data, record_bytes, [p for p in pairs if p[0] >= 0], rows)
    if pooled := [column for at, column in pairs if at < 0]:
        for index, (number, _, start, size) in enumerate(places.tolist()):
            pool, own = _frame(_bytes(segments[number]), start, size), rows[index : index + 1]
            decode_frames(pool.data, records[index].data, record_bytes, shapes, pooled, own)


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
