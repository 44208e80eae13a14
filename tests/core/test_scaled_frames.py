"""Float images that are really bytes: which are found, and that every float comes back the same."""

import hashlib

import numpy as np
import pytest

import images
from apex_replay._values.nests import flatten_rows
from apex_replay_core.codec import blocks, scaled_frames
from apex_replay_core.codec.blocks import Block, Split
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.pool import Pool
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

PIXELS = images.noise(np.random.default_rng(0), 24, (32, 16, 3))
SINGLE = PIXELS.astype(np.float32)
HALF = PIXELS.astype(np.float16)
FLOATS = {
    "whole": SINGLE,
    "over 255": SINGLE / 255,
    "times the reciprocal": SINGLE * (1 / 255),
    "cast from float64": (PIXELS / 255).astype(np.float32),
    "over 127.5, less 1": SINGLE / 127.5 - 1,
    "that by the reciprocal": SINGLE * (1 / 127.5) - 1,
    "that cast from float64": (PIXELS / 127.5 - 1).astype(np.float32),
    "that fused": (PIXELS * float(np.float32(1 / 127.5)) - 1).astype(np.float32),
    "doubled, less 1": SINGLE / 255 * 2 - 1,
    "normalised by halves": (SINGLE / 255 - 0.5) / 0.5,
    "less a half": SINGLE / 255 - 0.5,
    "less a half, cast from float64": (PIXELS / 255 - 0.5).astype(np.float32),
    "centred on 128": (SINGLE - 128) / 128,
    "float64": PIXELS / 255,
    "float64, less 1": PIXELS / 127.5 - 1,
    "float64 from float32": (SINGLE / 255).astype(np.float64),
    "float16": HALF / 255,
    "float16 by the reciprocal": HALF * (1 / 255),
    "float16, less 1": HALF / 127.5 - 1,
    "float16 from float32": (SINGLE / 255 - 0.5).astype(np.float16),
}


def encoded(obs):
    """The one block of these observations' transitions, which must decode to the same bits."""
    nest, arrays = flatten_rows({"obs": obs[:-1], "next_obs": obs[1:]}, (), None)
    schema = Schema(nest)
    count = len(obs) - 1
    (block,) = Encoder(schema).blocks(arrays, count, count)
    block = Block.from_proto(block.to_proto())
    blocks.check(schema, block)
    for rows in np.arange(count), np.arange(count)[::-1].copy():
        columns = blocks.byte_columns(schema, count)
        blocks.decode(schema, block, columns, rows)
        assert [column[rows].tobytes() for column in columns] == [a.tobytes() for a in arrays]
    return block


@pytest.mark.core
@pytest.mark.parametrize("way", FLOATS)
def test_floats_of_bytes_take_the_room_of_the_bytes(way):
    assert encoded(FLOATS[way]).size_bytes < 1.01 * encoded(PIXELS).size_bytes


@pytest.mark.parametrize(
    "join",
    [
        np.stack,
        lambda frames: np.stack(frames, axis=-1),
        lambda frames: np.concatenate(frames, axis=-1),
        lambda frames: np.concatenate([frame.transpose(2, 0, 1) for frame in frames]),
    ],
)
def test_stacks_share_their_frames_also_where_zeros_pad_them(join):
    padding = np.zeros_like(SINGLE[:2])  # which no byte gives at this scale
    stacks = images.stacks(np.concatenate([padding, SINGLE / 127.5 - 1]), 3, join)
    assert encoded(stacks).size_bytes < 1.1 * PIXELS.nbytes


def test_each_frame_has_a_scale_of_its_own():
    ways = [floats for floats in FLOATS.values() if floats.dtype == np.float32]
    mixed = np.stack([ways[time % len(ways)][time] for time in range(len(PIXELS))])
    mixed[0] = 0.0
    assert encoded(mixed).size_bytes < 1.02 * PIXELS.nbytes


def test_a_scale_that_differs_in_a_single_value_is_told_apart():
    plain, other = (scaled_frames._levels(number, np.dtype(np.float32)) for number in (1, 9))
    obs = np.zeros((3, 40, 40), np.float32)
    obs[1:, 7, 3] = other[other != plain][:2]
    assert all(split.scaled for split in encoded(obs).splits)


@pytest.mark.core
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("odd", [np.nan, -0.0, np.inf, 256 / 255, -1 / 255, 0.3, 1e-7])
@pytest.mark.parametrize("time", [0, 13])
def test_one_value_that_is_no_byte_comes_back_too(dtype, odd, time):
    obs = (PIXELS / 255).astype(dtype)
    obs[time, 5, 3, 1] = odd
    assert not any(split.scaled for split in encoded(obs).splits)


def test_the_scales_are_those_that_stored_frames_name():
    """Data directories depend on them, so a new scale must come after these."""
    frames = np.empty((56, 257), np.uint8)
    frames[:, :-1] = np.arange(256)
    frames[:, -1] = np.arange(56)
    digest = hashlib.sha256()
    for dtype in scaled_frames.FLOATS:
        scaled_frames.to_floats(frames, floats := np.empty((56, 256), dtype))
        digest.update(floats.tobytes())
    assert digest.hexdigest()[:16] == "5c339bc6ef796ac8"
    assert floats[1, 51] == np.float32(0.2)
    assert floats[8 * 2 + 3, 51] == 0.2 - 0.5


@pytest.mark.parametrize(
    ("dtype", "split", "scale", "problem"),
    [
        (np.float32, Split(0, scaled=True), 56, "the scale 56"),
        (np.int32, Split(0, scaled=True), 1, "not float16, float32 or float64"),
        (np.float32, Split(0, parts=24, scaled=True), 1, "does not divide"),
    ],
)
def test_a_wrong_scaled_block_is_refused(dtype, split, scale, problem):
    schema = Schema(flatten_rows({"obs": np.zeros((1, 2, 3), dtype)}, (), None)[0])
    pool = Pool()
    pool.add(np.array([1, 2, 3, 4, 5, 6, scale], np.uint8), np.zeros(1, np.int64), 7, 0)
    with pytest.raises(InvalidInput, match=problem):
        blocks.check(schema, Block(1, bytes(4), pool.tobytes(), (split,)))
