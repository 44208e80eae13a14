"""Blocks and frames, with no gRPC."""

import functools

import lz4.block
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fuzzing
import images
from apex_replay._sampling.columns import Columns, Recycler
from apex_replay._values.nests import flatten_rows
from apex_replay_core.codec import blocks, kernels
from apex_replay_core.codec.blocks import Block, Split
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.kernels import twin
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from support import assert_same, map_nest, native


def round_trip(obs, n_step=3):
    """The blocks of these observations' transitions, which must decode to them."""
    data = {
        "obs": map_nest(lambda array: array[:-n_step], obs),
        "next_obs": map_nest(lambda array: array[n_step:], obs),
    }
    nest, arrays = flatten_rows(data, (), None)
    schema, items = Schema(nest), len(arrays[0])
    encoded = list(Encoder(schema).blocks(arrays, items, 4096))
    for block in encoded:
        blocks.check(schema, block)
    columns = Columns(schema, items, Recycler())
    columns.fill(framing.read(framing.write(encoded), pb.SampleResponse)[0], items, None)
    assert_same(columns.data(), data)
    return encoded


def bytes_an_item(encoded):
    return sum(block.size_bytes for block in encoded) / sum(block.items for block in encoded)


JOINS = {
    "axis first": np.stack,
    "axis last": functools.partial(np.stack, axis=-1),
    "before the channels": functools.partial(np.stack, axis=2),
    "channels joined": functools.partial(np.concatenate, axis=-1),
    "channels first": lambda frames: np.concatenate([f.transpose(2, 0, 1) for f in frames]),
    "newest first": lambda frames: np.stack(frames[::-1]),
    "flattened": lambda frames: np.ravel(frames),
}


@pytest.mark.core
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("depth", [2, 4])
def test_each_frame_of_a_stack_is_stored_once(join, depth):
    frames = images.noise(np.random.default_rng(0), 110, (12, 20, 3))
    obs = images.stacks(frames, depth, JOINS[join])
    assert bytes_an_item(round_trip(obs)) < 1.08 * 720 + 8 * depth


@pytest.mark.core
def test_stacks_of_vectors_are_found_too():
    frames = np.random.default_rng(0).random((110, 180), np.float32)
    obs = images.stacks(frames, 5, JOINS["axis last"])
    assert bytes_an_item(round_trip(obs)) < 1.1 * 720 + 8 * 5


@pytest.mark.core
def test_stacks_are_found_inside_a_nest():
    rng = np.random.default_rng(0)
    left, right = (images.stacks(images.noise(rng, 110), 4, np.stack) for _ in range(2))
    obs = {"eyes": (left, right), "speed": rng.random((107, 2))}
    assert bytes_an_item(round_trip(obs)) < 2 * 1.1 * 40 * 52


@pytest.mark.core
def test_a_stack_is_found_after_a_still_start():
    frames = images.noise(np.random.default_rng(0), 80)
    frames[:40] = frames[0]
    nest, (obs,) = flatten_rows({"obs": images.stacks(frames, 4, np.stack)}, (), None)
    encoded = list(Encoder(Schema(nest)).blocks([obs], len(obs), 10))
    assert encoded[0].splits == (Split(0),)
    assert encoded[-1].splits == (Split(0, parts=4),)


@pytest.mark.core
@pytest.mark.parametrize(
    ("frames", "most"),
    [
        pytest.param(images.game, 0.06, id="game"),
        pytest.param(functools.partial(images.game, shape=(39, 51, 3)), 0.06, id="odd colour game"),
        pytest.param(images.camera, 0.66, id="noisy camera"),
        pytest.param(images.noise, 1.04, id="noise"),
        pytest.param(lambda rng, n: rng.standard_normal((n, 376), np.float32), 1.04, id="vector"),
    ],
)
def test_frames_take_a_share_of_their_size(frames, most):
    obs = frames(np.random.default_rng(0), 128)
    assert bytes_an_item(round_trip(obs)) < most * obs[0].nbytes


@pytest.mark.core
def test_equal_values_with_other_bytes_stay_apart():
    obs = np.zeros((8, 64), np.float32)
    obs[1::2] = -0.0
    obs[4:, 0].view(np.uint32)[:] = 0x7FC00000 + np.arange(4)  # four different NaNs
    assert bytes_an_item(round_trip(obs, n_step=1)) < 256


@given(st.integers(0, 2**32), st.integers(5, 64), st.integers(7, 64), st.integers(1, 5))
def test_c_and_numpy_write_the_same_blocks(seed, height, width, depth):
    rng = np.random.default_rng(seed)
    shape = (height, width, *rng.choice([1, 3, 4], rng.integers(2)))
    makers = rng.choice([images.game, images.camera, images.noise], 2)
    frames = np.concatenate([make(rng, int(rng.integers(5, 24)), shape) for make in makers])
    frames[rng.random(len(frames)) < 0.1] = 0
    obs = images.stacks(frames, depth, functools.partial(np.stack, axis=rng.choice([0, -1])))
    with fuzzing.using(native(kernels)):
        from_c = round_trip(obs)
    with fuzzing.using(twin):
        assert round_trip(obs) == from_c


@pytest.mark.slow
@pytest.mark.core
@given(
    st.lists(st.tuples(st.binary(min_size=1, max_size=90), st.integers(1, 90)), min_size=1),
    st.integers(16, 300),
    st.sampled_from([0, 0, 270, 8_180, 65_500, 70_000]),
)
def test_what_the_lz4_library_writes_passes_our_check(runs, stride, gap):
    """The gap of noise puts repeats beyond the reach of LZ4."""
    part = b"".join(piece * repeats for piece, repeats in runs).ljust(stride, b"\0")
    data = part + np.random.default_rng(gap).bytes(gap) + part
    for size in range(max(len(data) - 13, stride), len(data) + 1):
        body = lz4.block.compress(data[:size], "high_compression", store_size=False)
        blocks.check(*single(frame(twin.LZ4, body, size), size))


def frame(kind, body, size, back=0):
    return twin.HEADER.pack(kind << twin.KIND_SHIFT | len(body), size, back) + body


def single(pool, size, reference=0):
    schema = Schema(flatten_rows({"obs": np.zeros((1, size), np.uint8)}, (), None)[0])
    return schema, Block(1, reference.to_bytes(4, "little"), pool, (Split(0),))


@pytest.mark.core
@given(st.lists(st.tuples(st.binary(min_size=1, max_size=40), st.integers(1, 90)), min_size=1))
@example([(bytes([repeats, 255 - repeats, 200]), repeats) for repeats in range(1, 90)])
def test_lz4_frames_decode_as_the_library_wrote_them(runs):
    data = b"".join(piece * repeats for piece, repeats in runs)
    for mode in ("default", "high_compression"):
        body = lz4.block.compress(data, mode=mode, store_size=False)
        schema, block = single(frame(twin.LZ4, body, len(data)), len(data))
        blocks.check(schema, block)
        assert blocks.to_plain(schema, [block], 1).records == data


@given(st.integers(0, 2**32), st.integers(16, 300), st.integers(0, 3000), st.booleans())
def test_packed_frames_of_every_width_decode(seed, stride, more, is_large):
    """They are decoded straight into their column, where no other row may change."""
    rng, size = np.random.default_rng(seed), stride + more
    scales = (2 ** rng.integers(9, size=size // 16 + 1)).repeat(16)[:size]
    residuals = np.resize(rng.integers(scales) - scales // 2, (size // stride + 1, stride))
    wanted = residuals.cumsum(axis=0).astype(np.uint8).reshape(-1)[:size]
    pool, shapes = frame(twin.PACKED, twin.pack(wanted, stride), size), np.array([[1, 1, 1, size]])
    column = np.zeros(((4 << 20) // size + 1 if is_large else 9, size), np.uint8)
    native(kernels).decode_frames(pool, bytes(4), 4, shapes, [column], np.array([seed % 7 + 1]))
    assert_same(column[seed % 7 + 1], wanted)
    assert np.count_nonzero(column[:9]) == np.count_nonzero(wanted)


@pytest.mark.core
def test_a_delta_worked_on_paper():
    key = frame(twin.RAW, b"aaaabbbbccccdd", 14)
    delta = frame(twin.DELTA, bytes([1, 1]) + b"XXXXYY\0\0", 14, back=len(key))
    schema, block = single(key + delta, 14, reference=len(key))
    assert blocks.to_plain(schema, [block], 1).records == b"aaaaXXXXccccYY"


KEY = frame(twin.RAW, bytes(32), 32)
LONG_CHAIN = KEY + b"".join(frame(twin.DELTA, b"", 32, len(KEY) + 12 * i) for i in range(64))


@pytest.mark.core
@pytest.mark.parametrize(
    ("pool", "reference", "problem"),
    [
        (KEY[:-1], 0, "past the end"),
        (KEY, 4, "leads to no frame"),
        (KEY, 2**32 - 1, "leads to no frame"),
        (b"", 0, "leads to no frame"),
        (frame(7, bytes(32), 32), 0, "unknown kind"),
        (frame(twin.RAW, bytes(31), 32), 0, "wrong length"),
        (frame(twin.LZ4, b"\0", 2**31), 0, "size of no field"),
        (frame(twin.LZ4, b"\x1fa\x00\x00\x07\x50aaaaa", 32), 0, "LZ4"),
        (frame(twin.LZ4, b"\x1fa\x02\x00\x07\x50aaaaa", 32), 0, "LZ4"),
        (frame(twin.PACKED, b"\x10\0\0\0\x09" + bytes(18), 32), 0, "packed"),
        (frame(twin.PACKED, b"\0\0\0\0\0", 32), 0, "packed"),
        (frame(twin.DELTA, b"", 32), 0, "wrong key frame"),
        (KEY + frame(twin.DELTA, b"", 32, 4), 0, "wrong key frame"),
        (KEY + frame(twin.DELTA, b"\x08abcd", 32, len(KEY)), 0, "delta"),
        (LONG_CHAIN, 0, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_block_that_would_not_decode_is_refused(pool, reference, problem):
    with pytest.raises(InvalidInput, match=problem):
        blocks.check(*single(pool, 32, reference))


def test_damaged_blocks_are_refused_or_decode_alike():
    sound = sum(fuzzing.try_one(seed, [native(kernels), twin]) for seed in range(800))
    assert 100 < sound < 700


def test_responses_are_ordinary_protobuf():
    sent = [Block(2, b"abcd", b"x" * 300, (Split(1, 2, 3, 4),), bytes(8)), Block(1, b"ef")]
    message = framing.write(sent, pb.SampleResponse(drawn=True).SerializeToString())
    assert pb.SampleResponse.FromString(message) == pb.SampleResponse(
        blocks=[block.to_proto() for block in sent], drawn=True
    )
    backwards = pb.SampleResponse(drawn=True).SerializeToString() + framing.write(sent)
    assert framing.read(backwards, pb.SampleResponse)[0] == sent
