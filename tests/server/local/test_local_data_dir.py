"""A Local's data directory is that of a service of one shard."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.storage import locking
from apex_replay_server.storage.folder import Folder
from support import add_counting, assert_same, contents, running

OPTIONS = {"capacity": 150, "alpha": 1, "epsilon": 0}


@pytest.mark.slow
def test_a_local_and_a_service_each_open_what_the_other_wrote(serve, tmp_path):
    before = None
    for turn in range(4):
        opened = (serve if turn % 2 else Local)(data_dir=tmp_path, **OPTIONS)
        address = getattr(opened, "address", opened)
        with (
            ar.Actor(address) as actor,
            ar.Learner(address) as learner,
            ar.Client(address) as client,
        ):
            if before:
                assert_same(tuple(contents(address)), tuple(before))
                assert client.fetch_params().data == [turn - 1]
                learner.update(before.keys[-3:], np.full(3, 77.0))  # keys from before the restart
                learner.flush()
                assert contents(address).priorities[-3:].tolist() == [77] * 3
            add_counting(actor, 60, start=60 * turn, episode=60)
            actor.flush()
            batch = client.sample(50)
            assert_same(client.get(batch), batch.data)
            learner.update(batch, batch.obs + 1.0)
            learner.publish([turn])
        before = contents(address)
        opened.close()


def test_after_a_kill_it_has_its_items_and_the_priorities_of_its_last_save(tmp_path):
    script = f"""if True:
        import os, time, numpy, apex_replay as ar
        from apex_replay_server import Local
        from apex_replay_server.local import save_schedule
        save_schedule.saves.EVERY_S, save_schedule._TIME_FRACTION = 0, 1e9
        client = ar.Client(Local(data_dir={str(tmp_path)!r}, **{OPTIONS}, trim_every=1))
        keys = client.insert({{"id": numpy.arange(160)}})
        client.update(keys, numpy.arange(160.0))
        client.sample(1)
        os._exit(9)
    """
    with running([sys.executable, "-c", script]) as process:
        assert process.wait(60) == 9, process.stderr.read()
    stored = contents(Local(data_dir=tmp_path, **OPTIONS))
    assert stored.data["id"].tolist() == stored.priorities.tolist() == list(range(10, 160))


def test_a_directory_in_use_is_refused_until_any_thread_closes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_LOCK_WAIT_S", 0.01)
    first = Local(data_dir=tmp_path)
    with pytest.raises(ar.Unavailable, match="an open Local"):
        Local(data_dir=tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first.close).result()
    Local(data_dir=tmp_path).close()


def test_a_disk_at_fault_is_named_and_acknowledges_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    replay = Local(data_dir=tmp_path)
    client = ar.Client(replay, timeout=0.2)
    keys = client.insert({"id": [1]})
    monkeypatch.setattr(Folder, "write", fail)
    with pytest.raises(ar.Unavailable, match="No space left"):
        client.insert({"id": [2]})
    client.update(keys, [5])
    assert set(client.sample(8).id) == {1}
    with pytest.raises(ar.Unavailable, match="last save failed"):
        replay.close()
    monkeypatch.undo()
    assert contents(Local(data_dir=tmp_path)).data["id"].tolist() == [1]
