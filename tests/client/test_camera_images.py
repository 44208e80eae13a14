"""Camera images on every path: as floats that are stored as bytes, and in large batches."""

import grpc
import numpy as np
import pytest

import apex_replay as ar
import images
from apex_replay._recording.recorder import Recorder
from apex_replay._values.nests import flatten_rows
from apex_replay_core import copying
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1 import replay_pb2_grpc
from apex_replay_server import Local
from apex_replay_server.dashboard import item_cards
from apex_replay_server.table.store.merging import Merger
from support import contents
from watching import state_when

STEPS = 150
PIXELS = images.noise(np.random.default_rng(0), STEPS + 1, (3, 32, 16))
# No byte stands for 0.0 here, which is what pads a window.
FLOATS = PIXELS.astype(np.float32) / 127.5 - 1
WITH_ODD = FLOATS.copy()
WITH_ODD[40, 1, 2, 3] = np.nan
WITH_ODD[41, 0, 0, 0] = -0.0


def assert_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_transitions(data, frames, n_step=1):
    times = data["action"]
    assert_bits(data["obs"], frames[times])
    assert_bits(data["next_obs"], frames[np.minimum(times + n_step, STEPS)])


def play(actor, frames, flush_every=STEPS):
    with actor:
        for time in range(STEPS):
            actor.add(frames[time], time, 0.0, frames[time + 1], time == STEPS - 1)
            if (time + 1) % flush_every == 0:
                actor.flush()


def assert_windows(client, frames):
    assert_transitions(client.sample(40, window=ar.NStep(3, 0.9)).data, frames, 3)
    batch = client.sample(12, window=ar.Sequence(60))
    times = batch.action[:, :1] + np.arange(61)
    padded = np.concatenate([frames, np.zeros_like(frames)])
    assert_bits(batch.obs, padded[times])
    episode = client.sample(1, window=ar.Episode(), fields="obs")
    assert_bits(episode.obs[0], frames)


def stored_bytes(fill, frames):
    with Local(min_size=1) as replay, ar.Client(replay) as client:
        fill(replay, client, frames)
        assert_transitions(contents(replay).data, frames)
        return client.info().size_bytes


def insert_rows(replay, client, frames):
    for time in range(STEPS):
        rows = np.array([time])
        client.insert({"obs": frames[rows], "action": rows, "next_obs": frames[rows + 1]})
        client.info()  # which stores the row, as a block of its own


FILLS = {
    "an actor": lambda replay, client, frames: play(ar.Actor(replay, n_step=1), frames),
    "merged steps": lambda replay, client, frames: play(ar.StepActor(replay), frames, 3),
    "single rows": pytest.param(insert_rows, marks=pytest.mark.slow),
}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_a_table_of_floats_is_as_small_as_one_of_their_bytes(fill):
    assert stored_bytes(fill, FLOATS) < 1.02 * stored_bytes(fill, PIXELS)


@pytest.mark.slow
def test_frames_with_no_scale_do_not_make_floats_of_those_that_they_are_merged_with():
    fill = FILLS["merged steps"]
    assert stored_bytes(fill, WITH_ODD) < 1.25 * stored_bytes(fill, PIXELS)


@pytest.mark.slow
def test_merges_find_stacks_of_floats_that_came_one_at_a_time():
    stacks = np.stack([FLOATS, np.roll(FLOATS, -1, axis=0)], axis=-1)
    assert stored_bytes(insert_rows, stacks) < 1.5 * PIXELS.nbytes


@pytest.mark.both
@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("frames", [FLOATS, WITH_ODD], ids=["scaled", "odd"])
def test_windows_have_the_same_bits_and_are_padded_with_zeros(address, client, frames):
    play(ar.StepActor(address), frames, 10)
    assert_windows(client, frames)


@pytest.mark.slow
def test_an_actors_sequences_of_floats_are_padded_with_zeros():
    with Local(min_size=1) as replay, ar.Client(replay) as client:
        play(ar.SequenceActor(replay, length=40, period=20), FLOATS)
        data = contents(replay).data
        times = data["action"][:, :1] + np.arange(41)
        assert_bits(data["obs"], np.concatenate([FLOATS, np.zeros_like(FLOATS)])[times])
        assert client.info().size_bytes < 1.5 * PIXELS.nbytes


@pytest.mark.slow
def test_floats_come_back_from_the_disk_a_snapshot_and_an_export(serve, tmp_path):
    options = {"max_bytes": 150_000, "max_disk_bytes": 10**9, "min_size": 1}
    server = serve(data_dir=tmp_path / "data", **options)
    play(ar.StepActor(server.address), WITH_ODD, 10)
    with ar.Client(server.address) as client:
        assert client.info().cold_bytes > 100_000
        assert_windows(client, WITH_ODD)
        client.snapshot(tmp_path / "snapshot")
        client.export_to(tmp_path / "items.npz")
    server.close()
    in_memory = {"restore": tmp_path / "snapshot", "max_bytes": None, "max_disk_bytes": None}
    for source in {"data_dir": tmp_path / "data", **options}, in_memory:
        with Local(**source) as replay, ar.Client(replay) as client:
            assert_transitions(contents(replay).data, WITH_ODD)
            assert_windows(client, WITH_ODD)
    with Local(min_size=1) as replay, ar.Client(replay) as client:
        assert client.import_from(tmp_path / "items.npz")
        assert_windows(client, WITH_ODD)


@pytest.mark.slow
def test_a_plain_answer_and_the_page_have_the_floats(serve):
    server = serve(http_port=0, min_size=1)
    floats = PIXELS[:9].astype(np.float32) / 255
    with ar.Client(server.address) as client:
        keys = client.insert({"obs": floats}, [0] * 8 + [1])
        assert client.info().size_bytes < floats.nbytes / 3
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        (answer,) = replay_pb2_grpc.ReplayStub(channel).Get(
            pb.GetRequest(keys=keys.tobytes(), plain=True)
        )
    assert answer.blocks[0].records == floats.tobytes()
    card = state_when(server, lambda state: state["top_items"], "replay")["top_items"][0]
    schema = Schema(flatten_rows({"obs": floats}, (), None)[0])
    expected = item_cards._fields(schema, {("obs",): floats[8]})
    assert card["pictures"] == expected["pictures"] != []


@pytest.mark.slow
def test_several_shards_give_the_floats_of_writers_with_different_scales(sharded_address):
    frames = np.concatenate([FLOATS[:75], PIXELS[75:].astype(np.float32) * (1 / 255)])
    with ar.Client(sharded_address) as client:
        for times in np.random.default_rng(0).permutation(STEPS).reshape(-1, 5):
            client.insert({"obs": frames[times], "action": times, "next_obs": frames[times + 1]})
        assert_transitions(client.sample(200).data, frames)


@pytest.mark.parametrize("desired", [FLOATS[0], WITH_ODD[40]], ids=["scaled", "odd"])
def test_hindsight_puts_scaled_goals_in_place_of_any_others(desired):
    with Local(min_size=1, seed=0) as replay, ar.Client(replay) as client:
        with ar.StepActor(replay) as actor:
            obs = [{"achieved_goal": frame, "desired_goal": desired} for frame in FLOATS[:21]]
            for time in range(20):
                actor.add(obs[time], time, 0.0, obs[time + 1], False, time == 19)
        window = ar.Hindsight(lambda achieved, *_: np.zeros(len(achieved)), strategy="final")
        batch = client.sample(30, window=window)
    goals = np.where(batch.relabelled[:, None, None, None], FLOATS[20], desired)
    assert 0 < batch.relabelled.sum() < 30
    assert_bits(batch.obs["desired_goal"], goals)


@pytest.mark.both
@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("frames", [PIXELS, WITH_ODD], ids=["bytes", "floats"])
def test_a_batch_that_several_threads_decode_is_the_same(address, client, frames, monkeypatch):
    monkeypatch.setattr(copying, "_THREAD_BYTES", 1)
    monkeypatch.setattr(copying, "_MIN_PART_BYTES", 1)
    monkeypatch.setattr(copying, "_cores", lambda: 3)
    with ar.Actor(address, n_step=3) as actor:
        for time in range(STEPS):
            obs, next_obs = ({"a": frames[t], "b": PIXELS[t, 0]} for t in (time, time + 1))
            actor.add(obs, time, 0.0, next_obs, time == STEPS - 1, extras={"note": f"at {time}"})
            if time == 60:
                actor.flush()
    batch = client.sample(100)
    for name, own in {"a": frames, "b": PIXELS[:, 0]}.items():
        data = {"action": batch.action, "obs": batch.obs[name], "next_obs": batch.next_obs[name]}
        assert_transitions(data, own, 3)
    assert batch.extras["note"].tolist() == [f"at {time}" for time in batch.action]


@pytest.mark.slow
@pytest.mark.parametrize("width", [224, 448])
def test_a_single_camera_is_sealed_in_short_blocks_that_are_not_merged_again(monkeypatch, width):
    frames = images.noise(np.random.default_rng(0), 61, (224, width, 3))
    fresh = []
    seal = Recorder.seal
    monkeypatch.setattr(Merger, "merge", lambda *_: pytest.fail("a block was merged"))
    monkeypatch.setattr(Recorder, "seal", lambda r, *a: fresh.append(r.log.fresh) or seal(r, *a))
    with Local() as replay, ar.StepActor(replay) as actor:
        for time in range(60):
            actor.add(frames[time], time, 0.0, frames[time + 1], False)
        monkeypatch.undo()
    assert len(fresh) == 3
    assert max(fresh) <= 18
