"""Episode draws whole, finished episodes, by the priorities of their first steps."""

import itertools
import logging
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.writer import Writer
from apex_replay_core import end_marks
from apex_replay_core.codec.blocks import Block
from apex_replay_server import Local
from support import (
    COMMAND,
    add_counting,
    assert_distribution,
    assert_same,
    eventually,
    free_port,
    kill_shard,
    running,
    shard_of,
)

LENGTHS = np.array([9, 1, 10, 2, 3, 7, 4, 5, 6])
FIRSTS = LENGTHS.cumsum() - LENGTHS
NAMES = np.arange(len(LENGTHS)).repeat(LENGTHS)


def fill(client):
    return client.insert({"id": np.arange(len(NAMES)) + 1}, episode=NAMES, last=True)


def drawable(address, field="id", window=ar.Episode()):  # noqa: B008 - it is frozen
    """The field's values in each episode that can be drawn. All must have about equal masses."""
    with ar.Client(address, timeout=0.01 if isinstance(address, Local) else 1) as client:
        try:
            batch = client.sample(200, window=window)
        except ar.ReplayTimeout as error:
            if "finished episode" not in str(error):
                raise
            return []
    steps = batch[field][:, : batch.mask.shape[1]]
    found = {tuple(row[mask].tolist()) for row, mask in zip(steps, batch.mask, strict=True)}
    return sorted(map(list, found))


@pytest.mark.both
@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("shards", [1, 3])
def test_the_law_the_weights_and_the_padding_over_unequal_shards(serve, shards):
    address = serve(shards=shards, alpha=0.5, epsilon=0).address
    with ar.Client(address) as client:
        keys = fill(client)
        client.insert({"id": [-1, -2]}, 1e30, episode="unfinished")
        client.sample(1, window=ar.Episode())  # so that the update has to reach its view
        masses = (1 + np.arange(9) % 4) * np.array([20, 4, 1])[shard_of(keys[FIRSTS])]
        client.update(keys, np.full(len(keys), 1e30))
        client.update(keys[FIRSTS], masses**2)
    law = masses / masses.sum()
    options = {"batch_size": 3, "prefetch": 64, "normalize": "none", "beta": 0.7}
    with ar.Learner(address, window=ar.Episode(), **options) as learner:
        batches = list(itertools.islice(learner, 40))
    for batch in batches:
        names = NAMES[batch.id[:, 0] - 1]
        time = np.arange(LENGTHS[names].max())
        mask = time < LENGTHS[names, None]
        ids = (FIRSTS[names, None] + time + 1) * mask
        assert_same(batch.data, {"id": ids, "mask": mask})
        assert_same(batch.step_key, np.where(mask, keys[ids - 1], -1))
        assert_same(batch.key, keys[FIRSTS[names]])
        np.testing.assert_allclose(batch.probability, law[names])
        np.testing.assert_allclose(batch.weight, (9 * law[names]) ** -0.7, 1e-6)
    with ar.Client(address) as client:
        batch = client.sample(5000, window=ar.Episode(), stratified=False)
    assert_distribution(np.bincount(NAMES[batch.id[:, 0] - 1], minlength=9), law)


@pytest.mark.both
def test_it_is_laid_out_as_a_sequence(address, client):
    rng = np.random.default_rng(0)

    def observe():
        image = rng.integers(0, 255, (2, 24, 24, 3), np.uint8)
        words = ar.Ragged([rng.integers(9, size=size) for size in rng.integers(1, 4, 2)])
        return {"image": image, "words": words}

    with ar.StepActor(address, num_envs=2, autoreset="disabled") as actor:
        obs = observe()
        for t in range(12):
            next_obs = observe()
            ends = [t == 4, t in (2, 3)]
            actor.add(obs, [t, t], [t, -t], next_obs, ends, extras={"say": ["a" * t, "b"]})
            actor.end_episode(ends)
            obs = next_obs
    batch = client.sample(20, window=ar.Episode())
    assert sorted(set(batch.mask.sum(axis=1))) == [1, 3, 5, 7, 8]
    assert_same(batch.data, client.get(batch, window=ar.Sequence(8)))
    assert_same(batch.data, client.get(batch.step_key.max(axis=1), window=ar.Episode()))
    assert all(batch[name].flags.c_contiguous for name in ("action", "reward", "mask"))
    for fields in (["mask"], ["obs.words", "extras"]):
        some = client.sample(20, window=ar.Episode(), fields=fields)
        assert_same(some.data, client.get(some, window=ar.Sequence(8), fields=fields))


@pytest.mark.slow
def test_the_completions_of_one_prompt_come_together(sharded_address, sharded_client):
    for prompt in range(1, 7):
        tokens = ar.Ragged([[prompt] * size for size in range(1, prompt + 1)])
        group = {"prompt": [f"prompt {prompt}"] * prompt, "tokens": tokens}
        sharded_client.insert(group, episode=prompt, last=True)
    with ar.Learner(sharded_address, batch_size=3, window=ar.Episode(), prefetch=16) as learner:
        for batch in itertools.islice(learner, 40):
            prompts = batch.mask.sum(axis=1).tolist()
            steps = range(max(prompts))
            texts = [[f"prompt {p}" if t < p else "" for t in steps] for p in prompts]
            rows = [[p] * (t + 1) if t < p else [] for p in prompts for t in steps]
            assert batch.prompt.tolist() == texts
            assert [row.tolist() for row in batch.tokens] == rows


@pytest.mark.parametrize("has_view_first", [False, True])
@pytest.mark.parametrize("deleted", [0, 1, 2])
def test_one_that_has_lost_a_step_is_not_drawn_even_after_a_restart(
    tmp_path, has_view_first, deleted
):
    with Local(data_dir=tmp_path / "data", capacity=8) as replay, ar.Client(replay) as client:
        keys = client.insert({"id": np.arange(9)}, episode=np.arange(9) // 3, last=True)
        if has_view_first:
            assert drawable(replay) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
        client.trim()
        client.delete(keys[3 + deleted])
        assert drawable(replay) == [[6, 7, 8]]
        client.snapshot(tmp_path / "snapshot")
    for options in ({"data_dir": tmp_path / "data"}, {"restore": tmp_path / "snapshot"}):
        with Local(**options) as replay:
            assert drawable(replay) == [[6, 7, 8]]


@pytest.mark.slow
def test_random_changes_leave_just_the_whole_ones():
    rng = np.random.default_rng(0)
    with Local(capacity=150, sampler="uniform") as replay, ar.Client(replay) as client:
        running = {name: [] for name in range(4)}
        finished = []
        for turn in range(150):
            names = rng.integers(4, size=rng.integers(1, 6))
            last = rng.random(len(names)) < 0.2
            keys = client.insert({"x": np.zeros(len(names))}, episode=names, last=last)
            for name, key, ends in zip(names, keys.tolist(), last, strict=True):
                running[name].append(key)
                if ends:
                    finished.append(running[name])
                    running[name] = []
            if turn < 20 or turn % 5:
                continue
            live = np.concatenate([page.key for page in client.scan()])
            client.delete(rng.choice(live, 3), episodes=turn % 15 == 0)
            client.trim()
            live = {key for page in client.scan() for key in page.key.tolist()}
            whole = sorted(each for each in finished if live.issuperset(each))
            batch = client.sample(len(whole), window=ar.Episode(), replace=False)
            assert sorted(row[row > 0].tolist() for row in batch.step_key) == whole
            np.testing.assert_allclose(batch.probability, 1 / len(whole))


@pytest.mark.both
def test_one_past_max_length_is_left_out_with_a_warning(address, client, caplog):
    fill(client)
    with caplog.at_level(logging.WARNING):
        assert sorted(map(len, drawable(address, window=ar.Episode(10)))) == sorted(LENGTHS)
        assert not caplog.text
        assert sorted(map(len, drawable(address, window=ar.Episode(3)))) == [1, 2, 3]
    assert "an episode has 10 steps, but Episode has max_length=3" in caplog.text


def test_a_batch_is_limited_by_the_episodes_that_there_are():
    with Local() as replay, ar.Client(replay) as client:
        fill(client)
        assert len(client.sample(1000, window=ar.Episode())) == 1000
        client.insert({"id": np.arange(5000)}, episode=0, last=True)
        with pytest.raises(ar.InvalidInput, match=r"5,000 steps .* smaller batch or max_length"):
            client.sample(1000, window=ar.Episode())


@pytest.mark.parametrize(
    ("transport", "how"),
    [
        *[("local", how) for how in ("end_episode", "jump", "close")],
        pytest.param("grpc", "close", marks=pytest.mark.slow),
    ],
)
def test_an_actor_can_end_one_whose_steps_are_all_stored(serve, tmp_path, how):
    server = serve(data_dir=tmp_path / "data", shards=2)
    with ar.StepActor(server.address) as actor, ar.Client(server.address) as client:
        add_counting(actor, 2, episode=2)
        add_counting(actor, 3, start=10)
        actor.flush()
        assert drawable(server.address, "obs") == [[0, 1]]
        if how == "close":
            actor.close()
        elif how == "jump":
            add_counting(actor, 1, start=20)
        else:
            actor.end_episode()
        assert drawable(server.address, "obs") == [[0, 1], [10, 11, 12]]
        assert client.info().inserted == 5 + (how == "jump")
        client.snapshot(tmp_path / "snapshot")
    server.close()
    again = serve(data_dir=tmp_path / "data", shards=2).address
    assert drawable(again, "obs")[:2] == [[0, 1], [10, 11, 12]]
    with Local(restore=tmp_path / "snapshot") as replay:
        assert drawable(replay, "obs") == [[0, 1], [10, 11, 12]]


@pytest.mark.slow
def test_an_actor_with_only_ends_to_send_closes_quietly_once_its_service_is_gone():
    port = free_port()
    with running([*COMMAND, "serve", "--port", port]) as process:
        actor = ar.StepActor(f"127.0.0.1:{port}")
        add_counting(actor, 3)
        actor.flush()
        process.terminate()
        process.wait()
    actor.close()
    with pytest.raises(ar.ReplayError, match="closed"):
        actor.flush()


def test_a_snapshot_has_the_end_that_an_actor_still_holds(tmp_path):
    with Local() as replay, ar.StepActor(replay) as actor:
        add_counting(actor, 3)
        actor.flush()
        actor.end_episode()
        ar.Client(replay).snapshot(tmp_path / "snapshot")
        state = actor.state_dict()
    for loads_state in (False, True):
        with Local(restore=tmp_path / "snapshot") as replay, ar.StepActor(replay) as actor:
            if loads_state:
                actor.load_state_dict(state)
            assert drawable(replay, "obs") == [[0, 1, 2]]


@pytest.mark.both
@pytest.mark.slow_on_a_service
def test_a_close_right_after_a_state_leaves_it_to_the_next_actor(address):
    with ar.StepActor(address) as actor:
        add_counting(actor, 3)
        actor.flush()
        state = actor.state_dict()
    with ar.StepActor(address) as actor:
        actor.load_state_dict(state)
        add_counting(actor, 2, start=3, episode=5)
    assert drawable(address, "obs") == [[0, 1, 2, 3, 4]]


@pytest.mark.both
def test_the_rest_of_one_is_not_drawn_after_a_clear(address, client):
    with ar.StepActor(address) as actor:
        add_counting(actor, 2, episode=4)
        client.clear()
        add_counting(actor, 6, start=2, episode=4)
    assert drawable(address, "obs") == [[4, 5, 6, 7]]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_repeated_insert_makes_no_false_episode(is_stored):
    wait = Writer.wait

    def time_out(writer, is_done, *arguments):
        if is_stored and is_done == writer.backlog.has_room:
            return wait(writer, is_done, *arguments)
        raise ar.ReplayTimeout("no answer")

    with Local() as replay, ar.Client(replay) as client:
        client.insert({"id": [0, 1]}, episode="begun")
        rest = {"data": {"id": [2, 3, 10, 11]}, "episode": ["begun"] * 2 + ["new"] * 2}
        with mock.patch.object(Writer, "wait", time_out), pytest.raises(ar.ReplayTimeout):
            client.insert(**rest, last=True)
        client.insert(**rest, last=True)
        assert drawable(replay) == ([[0, 1, 2, 3], [10, 11]] if is_stored else [[10, 11]])


@pytest.mark.slow
def test_the_rest_of_one_is_not_drawn_after_its_shard_has_lost_it(serve):
    server = serve()
    with ar.StepActor(server.address) as actor:
        add_counting(actor, 2, episode=4)
        actor.flush()
        kill_shard(server)
        add_counting(actor, 6, start=2, episode=4)
    assert eventually(lambda: drawable(server.address, "obs")) == [[4, 5, 6, 7]]


@pytest.mark.slow
def test_neither_part_of_one_that_moved_to_another_shard_is_drawn(peers, tmp_path):
    addresses, start = peers
    servers = [start(index, data_dir=tmp_path / str(index)) for index in range(3)]
    address = ",".join(addresses)
    with ar.Client(address) as client:
        home = shard_of(client.insert({"id": [0, 1]}, episode="moved"))[0]
        servers[home].close()
        assert shard_of(client.insert({"id": [2, 3]}, episode="moved", last=True))[0] != home
        client.insert({"id": [10, 11]}, episode="whole", last=True)
    start(home, data_dir=tmp_path / str(home))
    assert sum(len(page) for page in ar.Client(address).scan()) == 6
    assert drawable(address) == [[10, 11]]


def test_a_batch_of_distinct_ones_over_shards_is_padded_to_its_own_longest(sharded_client):
    keys = fill(sharded_client)
    sharded_client.update(keys[FIRSTS], np.where(LENGTHS <= 3, 1e30, 1))
    batch = sharded_client.sample(3, window=ar.Episode(), replace=False)
    assert sorted(batch.id.tolist()) == [[10, 0, 0], [21, 22, 0], [23, 24, 25]]
    assert_same(batch.step_key, np.where(batch.mask, keys[batch.id - 1], -1))


@pytest.mark.parametrize("runs", [b"123", np.array([1, 2, 3, 1]).tobytes(), bytes(32)])
def test_a_block_of_no_items_can_only_end_episodes(runs):
    with pytest.raises(ar.InvalidInput, match="can only end episodes"):
        end_marks.checked_runs(Block(0, b"", runs=runs))


def test_it_goes_with_a_mix_a_filter_and_written_values():
    tables = {"a": {"writable": ["reward"]}, "b": {}}
    with Local(tables=tables) as replay:
        for table, size in ("a", 2), ("b", 3):
            with ar.Client(replay, table=table) as client:
                for version in range(3):
                    group = {"version": [version] * size, "reward": np.zeros(size)}
                    keys = client.insert(group, episode=version, last=True)
                if table == "a":
                    client.write(keys, {"reward": [5.0, 6.0]})
        options = {"table": {"a": 0.5, "b": 0.5}, "where": {"version": (2, None)}}
        with ar.Learner(replay, batch_size=6, window=ar.Episode(), **options) as learner:
            batch = learner.sample()
    assert_same(batch.reward, np.array([[5.0, 6, 0], [0, 0, 0]])[batch.table])
    assert_same(batch.version, np.array([[2, 2, 0], [2, 2, 2]])[batch.table])


def test_cold_episodes_are_those_from_memory(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (240, 32, 32, 3), np.uint8)
    options = {"data_dir": tmp_path, "max_bytes": "300k", "max_disk_bytes": "1G"}
    with Local(**options) as replay, ar.Client(replay) as client:
        for ids in np.arange(240).reshape(-1, 20):
            client.insert({"id": ids, "image": images[ids]}, episode=0, last=True)
        assert client.info().cold_bytes
        batch = client.sample(12, window=ar.Episode())
        assert_same(batch.image, images[batch.id])
        assert_same(batch.id, batch.id[:, :1] // 20 * 20 + np.arange(20))
        ends = client.get(batch, window=ar.Sequence(20, at={"image": [-1, 3]}))
        assert_same(ends["image"], batch.image[:, [-1, 3]])
