"""status and loadtest."""

import json
import os
import re
import signal
import sys
import tempfile

import click
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_cli.loadtest import scratch, workloads
from support import COMMAND, eventually, free_port, run_command, running


@pytest.mark.slow
def test_status_shows_each_shard_and_the_total(sharded_client, sharded_address):
    sharded_client.insert({"x": np.arange(1200)}, 2)
    sharded_client.sample(600)
    report = json.loads(run_command("status", sharded_address, "--json").stdout)
    assert (report["size"], report["replay_ratio"]) == (1200, 0.5)
    assert [(shard["size"], shard["up"]) for shard in report["shards"]] == [(400, True)] * 3
    lines = run_command("status", sharded_address).stdout.splitlines()
    assert "table replay: 1,200 items of a capacity of 300,000, ready" in lines
    assert ["items", "1,200", "400", "400", "400"] in [line.split() for line in lines]


@pytest.mark.slow
def test_status_watches_rates_until_ctrl_c(client, address):
    client.insert({"x": [1]})
    with running([*COMMAND, "status", address, "--json", "--watch"]) as process:
        assert json.loads(process.stdout.readline())["sample_age_s"] is None
        client.sample(100)
        reports = map(json.loads, process.stdout)
        report = next(report for report in reports if report["sample_age_s"] is not None)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=10)[1] == ""
    assert 0 < report["sampled_per_s"] <= 100
    assert 1 < report["sample_age_s"] < 60


@pytest.mark.slow
def test_status_of_no_service_is_an_error():
    result = run_command("status", f"127.0.0.1:{free_port()}", "--timeout", "0.3")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: gave up after 0.3 s waiting for the service")


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["tiny", "vector", "atari"])
def test_the_load_test_checks_what_it_receives(workload):
    options = ["--items", "3k", "--seconds", "0.1", "--shards", "2", "--batch-size", "64"]
    result = run_command("loadtest", "--workload", workload, "--json", *options)
    assert result.returncode == 0, result.stderr
    assert "running" in result.stderr
    report = json.loads(result.stdout)
    assert (report["wrong_items"], report["lost_items"], report["shards"]) == (0, 0, 2)
    assert report["checked_items"] > 0
    assert report["inserted_per_s"] > 0
    assert 0 < report["sample_wait_s"]["p50"] <= report["sample_wait_s"]["p99"]


@pytest.mark.slow
def test_the_load_test_uses_only_an_empty_table_and_leaves_it_empty(client, address):
    client.insert({"mine": [1]})
    result = run_command("loadtest", address)
    assert (result.returncode, client.info().size) == (2, 1)
    assert "holds 1 items" in result.stderr
    client.clear()
    with running([*COMMAND, "loadtest", address, "--items", "1k", "--seconds", "1e6"]) as process:
        eventually(lambda: client.info().sampled, 60)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=20)[1]
    assert client.info().size == 0
    client.insert({"mine": [1]})


@pytest.mark.slow
def test_the_load_test_refuses_a_table_that_would_hold_its_actors(serve):
    tables = {"paced": {"samples_per_insert": 1}, "queue": {"sampler": "fifo", "capacity": 100}}
    address = serve(tables=tables).address
    for table in tables:
        result = run_command("loadtest", address, "--table", table, timeout_s=30)
        assert (result.returncode, "would stall" in result.stderr) == (2, True)


@pytest.mark.slow
def test_the_load_test_fails_on_a_wrong_item():
    script = """if True:
        from apex_replay_cli.loadtest.run import LoadTest
        measure = LoadTest._measure
        def plant_and_measure(self, load):
            data = self._client.sample(50).data
            self._client.insert(data | {"reward": data["reward"] + 99}, 1e9)
            return measure(self, load)
        LoadTest._measure = plant_and_measure
        import apex_replay_cli.__main__
    """
    flags = ["--items", "1k", "--seconds", "0.1", "--actors", "0"]
    with running([sys.executable, "-c", script, "loadtest", *flags]) as process:
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert re.search(r"written: [1-9][\d,]* wrong, 0 lost", output), errors


@pytest.mark.slow
def test_the_load_test_names_a_folder_that_cannot_hold_its_files(tmp_path):
    limited = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *COMMAND]  # files of a few kB at most
    # Python would cut its bytecode files short at that limit too, and break every later import.
    variables = {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    with running([*limited, "loadtest"], env=os.environ | variables) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert re.search(rf"Error: cannot write in {tmp_path}: .*Set TMPDIR", errors)
    assert "Traceback" not in errors
    assert not list(tmp_path.iterdir())


def test_with_no_temporary_directory_the_load_test_tries_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(scratch, "_SHARED_MEMORY", str(tmp_path))
    with scratch.folder() as folder:
        assert list(tmp_path.iterdir()) == [folder]
    tmp_path.rmdir()
    with pytest.raises(click.ClickException, match=r"no temporary directory .* --tmpfs /tmp"):
        with scratch.folder():
            pass


def test_the_checker_sees_a_change_in_any_field(client, address):
    tape = workloads.record("tiny")
    with ar.Actor(address, n_step=workloads.N_STEP, gamma=workloads.GAMMA) as actor:
        for step in tape.episodes()[0]:
            actor.add(*step)
    checker, batch = workloads.Checker(tape), client.sample(20)
    assert checker.wrong_items(batch) == 0
    for row, array in enumerate(batch.data.values()):
        array[row : row + 1].view(np.uint8).flat[-1] ^= 1 if array.dtype == bool else 0x40
        assert checker.wrong_items(batch) == row + 1
    batch.reward.view(np.uint32)[-1] = 0x7FA00000  # a signalling NaN
    assert checker.wrong_items(batch) == len(batch.data) + 1
