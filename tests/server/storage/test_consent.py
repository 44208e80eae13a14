"""A start or a reload loses nothing unasked, and keeps the options that it leaves out."""

import shutil

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, Server, reshard
from apex_replay_server.config import memory_limit
from apex_replay_server.storage import records
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.table_files import stored_head
from apex_replay_server.supervisor import reloading
from support import contents, eventually


def fill(client, ids, priorities=None, width=100):
    """In inserts of 100, of bytes that do not compress."""
    ids, keys = np.asarray(ids), []
    for own in np.array_split(ids, max(len(ids) // 100, 1)):
        noise = np.random.default_rng(own[0]).integers(0, 256, (len(own), width), np.uint8)
        given = None if priorities is None else priorities(own)
        keys.append(client.insert({"id": own, "age": -own, "noise": noise}, given))
    return np.concatenate(keys)


def ids_in(address, **options):
    return sorted(contents(address, **options).data["id"].tolist())


def killed(folder):
    """A Local writes only during its calls, so a copy between two is what a kill would leave."""
    return shutil.copytree(folder, folder.with_name(folder.name + "-killed"))


def on_a_machine_of(monkeypatch, budget_bytes):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 10 * budget_bytes)


@pytest.mark.parametrize("lower", [{"capacity": 500}, {"max_bytes": "40k"}], ids=str)
@pytest.mark.parametrize("removal", ["delete", "expire"])
@pytest.mark.parametrize("is_configured", [True, False])
def test_deleted_items_push_out_none_at_a_restart(tmp_path, lower, removal, is_configured):
    with Local(data_dir=tmp_path / "data") as replay, ar.Client(replay) as client:
        keys = fill(client, range(1000))
        if removal == "delete":
            client.delete(keys[100:])
        else:
            client.expire("age", below=-99)
        if is_configured:
            replay.configure(**lower)
        after_kill = killed(tmp_path / "data")
    for folder in (tmp_path / "data", after_kill):
        for _ in range(2):
            with Local(data_dir=folder, **lower) as replay:
                assert ids_in(replay) == list(range(100))


def test_what_an_insert_trimmed_stays_gone_after_a_kill(tmp_path):
    with Local(data_dir=tmp_path / "data", capacity=200) as replay:
        fill(ar.Client(replay), range(300))
        after_kill = killed(tmp_path / "data")
    with Local(data_dir=after_kill, capacity=1000) as replay:
        assert ids_in(replay) == list(range(100, 300))


def test_an_added_table_costs_a_full_one_nothing(tmp_path, monkeypatch):
    on_a_machine_of(monkeypatch, 3_000_000)
    with Local(data_dir=tmp_path) as replay:
        fill(ar.Client(replay), range(5000), width=1000)
        kept = ids_in(replay)
    assert 2000 < len(kept) < 3000
    with Local(data_dir=tmp_path, tables={"replay": {}, "demos": {}}) as replay:
        assert ids_in(replay) == kept


def test_a_program_that_raised_its_capacity_cannot_be_rerun_into_a_loss(tmp_path):
    with Local(data_dir=tmp_path, capacity=1000) as replay:
        replay.configure(capacity=9000)
        fill(ar.Client(replay), range(9000), width=1)
    reason = "drop the oldest 8,000 of its 9,000 stored items, which --capacity 9000 would keep"
    with pytest.raises(ar.InvalidInput, match=reason):
        Local(data_dir=tmp_path, capacity=1000, alpha=0.1, tables={"replay": {}, "new": {}})
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        info = client.info()
        assert (info.size, info.capacity, info.options["alpha"]) == (9000, 9000, 0.6)
        assert client.tables() == ["replay"]
    with Local(data_dir=tmp_path, capacity=1000, allow_drop=True) as replay:
        assert ids_in(replay) == list(range(8000, 9000))


def test_a_clip_lowers_stored_priorities_only_with_consent(tmp_path):
    def priorities(**options):
        with Local(data_dir=tmp_path, **options) as replay:
            return contents(replay).priorities.tolist()

    with Local(data_dir=tmp_path, epsilon=0) as replay:
        fill(ar.Client(replay), range(10), lambda ids: ids)
    with pytest.raises(
        ar.InvalidInput, match=r"priorities of 4 of its 10 .* --priority-clip default"
    ):
        priorities(priority_clip=5)
    assert priorities() == priorities(priority_clip=9) == list(range(10))
    clipped = [0, 1, 2, 3, 4, 5, 5, 5, 5, 5]
    assert priorities(priority_clip=5, allow_drop=True) == priorities(priority_clip=None) == clipped


def test_options_that_a_start_leaves_out_keep_their_values(tmp_path):
    chosen = {"sampler": "uniform", "trim_every": 0, "epsilon": 0, "max_bytes": 5_000_000}
    with Local(data_dir=tmp_path / "data", capacity=400, **chosen) as replay:
        replay.configure("demos", alpha=0)
        fill(client := ar.Client(replay), range(10))
        client.snapshot(tmp_path / "snapshot")
    reshard(tmp_path / "snapshot", tmp_path / "resharded", 1)
    for option, name in ("data_dir", "data"), ("restore", "snapshot"), ("data_dir", "resharded"):
        with Local(**{option: tmp_path / name}, capacity=800) as replay:
            options = ar.Client(replay).info().options
            assert {option: options[option] for option in chosen} == chosen
            assert options["hard_capacity"] == 1000  # it was never set, so it follows the capacity
            assert ar.Client(replay, table="demos").info().options["alpha"] == 0
    with Local(data_dir=tmp_path / "data", sampler=None) as replay:
        assert ar.Client(replay).info().options["sampler"] == "proportional"


@pytest.mark.parametrize("change", [{"sampler": "rank"}, {"max_bytes": "20k"}], ids=str)
def test_a_table_at_max_bytes_is_not_cut_and_the_advice_keeps_it_whole(tmp_path, change):
    with Local(data_dir=tmp_path, max_bytes="100k") as replay:
        fill(ar.Client(replay), range(5000), width=1)
        kept = ids_in(replay)
    with pytest.raises(ar.InvalidInput, match=f"of its {len(kept):,} stored items") as refusal:
        Local(data_dir=tmp_path, **change)
    advice = str(refusal.value).split("--max-bytes ")[1].split()[0]
    with Local(data_dir=tmp_path, **change | {"max_bytes": advice}) as replay:
        assert ids_in(replay) == kept


def test_turning_trims_on_needs_consent_while_the_table_is_above_its_capacity(tmp_path):
    with Local(data_dir=tmp_path, capacity=100, hard_capacity=1000, trim_every=0) as replay:
        fill(ar.Client(replay), range(500))
    with pytest.raises(ar.InvalidInput, match=r"drop the oldest 400 .* --trim-every 0"):
        Local(data_dir=tmp_path, trim_every=None)


def test_a_rank_table_that_an_older_release_filled_keeps_the_room_that_it_had(tmp_path):
    with Local(data_dir=tmp_path, sampler="rank") as replay:
        fill(client := ar.Client(replay), range(2000), width=1)
        max_bytes = client.info().size_bytes + 24 * 2000  # as 0.1 counted under every sampler
    folder = Folder(tmp_path / "shard-0-of-1/table-replay")
    head = stored_head(folder, 0)
    head.ClearField("chosen")
    head.max_bytes = max_bytes
    folder.write("head", 0, records.head_sector(head))
    for start in (2000, 2100):
        with Local(data_dir=tmp_path, max_bytes=max_bytes) as replay:
            before = ids_in(replay)
            fill(ar.Client(replay), range(start, start + 100), width=1)
            assert before[-1900:] == list(range(start - 1900, start))
            assert ids_in(replay)[-1900:] == list(range(start - 1800, start + 100))


@pytest.mark.parametrize("lost", ["state-*", "head"])
def test_a_salvage_is_no_consent(tmp_path, lost):
    with Local(data_dir=tmp_path) as replay:
        fill(ar.Client(replay), range(1000))
    next(tmp_path.glob(f"*/table-replay/{lost}")).unlink()
    for lower in ({"capacity": 10}, {"max_bytes": "20k"}):
        with pytest.raises(ar.InvalidInput, match="of its 1,000 stored items"):
            Local(data_dir=tmp_path, salvage=True, **lower)
    with Local(data_dir=tmp_path) as replay:
        assert ids_in(replay) == list(range(1000))


def test_a_smaller_machine_is_refused_with_the_count_of_all_tables(tmp_path, monkeypatch):
    tables = {"a": {}, "b": {}}
    with Local(data_dir=tmp_path, tables=tables) as replay:
        for table in tables:
            fill(ar.Client(replay, table=table), range(4000), width=1000)
    on_a_machine_of(monkeypatch, 4_000_000)
    with pytest.raises(ar.InvalidInput, match=r"table 'a': .* of its 4,000 .* table 'b': "):
        Local(data_dir=tmp_path, tables=tables)
    with Local(data_dir=tmp_path, tables=tables, allow_drop=True) as replay:
        for table in tables:
            kept = ids_in(replay, table=table)
            assert 1200 < len(kept) < 2000
            assert kept == list(range(4000 - len(kept), 4000))


@pytest.mark.slow
def test_one_shard_s_refusal_changes_no_other_and_counts_for_all(tmp_path):
    with Server(port=0, shards=2, data_dir=tmp_path) as server, ar.Client(server.address) as client:
        client.insert({"id": np.arange(900)}, episode=0)
        client.insert({"id": np.arange(900, 950)}, episode=1)
    with pytest.raises(ar.InvalidInput, match="drop the oldest 150 of its 950"):
        Server(port=0, shards=2, data_dir=tmp_path, capacity=800)
    for options, first in (({}, 0), ({"capacity": 950}, 0), ({"capacity": 800}, 150)):
        with Server(port=0, shards=2, data_dir=tmp_path, allow_drop=first > 0, **options) as server:
            assert ids_in(server.address) == list(range(first, 950))


@pytest.mark.slow
@pytest.mark.parametrize("allow_drop", [False, True])
def test_a_reload_drops_items_only_with_consent(serve, tmp_path, monkeypatch, caplog, allow_drop):
    monkeypatch.setattr(reloading, "_LOOK_EVERY_S", 0.02)
    (config := tmp_path / "replay.toml").write_text("capacity = 2000\n")
    server = serve(shards=2, config=config, reload=True, allow_drop=allow_drop)
    with ar.Client(server.address) as client:
        fill(client, range(1000))
        config.write_text("capacity = 20\n")  # on the way to 20000
        if allow_drop:
            eventually(lambda: client.info().size == 20)
        else:
            eventually(lambda: "would drop the oldest 980 of its 1,000" in caplog.text)
        config.write_text("capacity = 20000\n")
        eventually(lambda: client.info().capacity == 20_000)
        assert client.info().size == (20 if allow_drop else 1000)
