"""A service that announces itself in a folder, and the clients that find it there."""

import contextlib
import dataclasses
import json
import logging
import os
import pickle
import signal
import socket
import stat
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_core.net.rendezvous import Announcement, Rendezvous
from apex_replay_server import Local
from apex_replay_server.config.options import load
from apex_replay_server.supervisor import announcing, ports
from apex_replay_server.supervisor.announcing import Announcer
from support import COMMAND, add_counting, contents, eventually, run_command, running, shard_of
from waiting import assert_times_out

LOOPBACK = "127.0.0.1"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a run, é" / "service"


@pytest.fixture
def start(serve, folder):
    return lambda **options: serve(**{"rendezvous": folder, "host": LOOPBACK} | options)


@pytest.fixture
def claim(folder, monkeypatch):
    """A server's part in the folder, with no shards."""
    monkeypatch.setattr(announcing, "_LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr(announcing, "_WAKE_S", 0.01)
    with contextlib.ExitStack() as stack:

        def make(**options):
            service = load({"rendezvous": folder, **options}, {}).service
            return stack.enter_context(contextlib.closing(Announcer(folder, service, LOOPBACK)))

        yield make


def announced(folder):
    return sorted(Rendezvous(folder).announcements(), key=lambda each: each.first_shard)


def leave_behind(folder, announcement):
    """As a `serve` that is killed does."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / announcement.file_name).write_bytes(announcement.encode())


# The folder


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"peer_count": 2, "shard_index": 0}, "peer_count needs a rendezvous"),
        ({"rendezvous": "d", "peer_count": 2}, "peer_count and shard_index go together"),
        ({"rendezvous": "d", "shard_index": 0}, "peer_count and shard_index go together"),
        ({"rendezvous": "d", "peer_count": 2, "shard_index": 2}, "numbered 0 to 1"),
        ({"rendezvous": "d", "peer_count": 2, "shard_index": 0, "shards": 2}, "shards must be 1"),
        ({"rendezvous": "d", "peers": "a,b", "shard_index": 0}, "give peer_count, not peers"),
        ({"rendezvous": " "}, "rendezvous is ' ': must be the path of a folder"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, reason):
    with pytest.raises(ar.InvalidInput, match=reason):
        load(options, {})


def test_a_local_has_no_rendezvous(folder):
    with pytest.raises(ar.InvalidInput, match="rendezvous is no option of a Local"):
        Local(rendezvous=folder)


@pytest.mark.parametrize(
    ("second", "job", "reason"),
    [
        ({"peer_count": 2, "shard_index": 0}, "7", "another shard 0"),
        ({"peer_count": 3, "shard_index": 1}, "7", "a shard count of 2, not 3"),
        ({"shards": 2}, "7", "another service"),
        ({"peer_count": 2, "shard_index": 1}, "8", r"another job \(SLURM_JOB_ID=7"),
    ],
)
def test_a_live_service_keeps_its_folder_and_a_dead_one_does_not(
    claim, folder, monkeypatch, second, job, reason
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = claim(peer_count=2, shard_index=0)
    monkeypatch.setenv("SLURM_JOB_ID", job)
    with pytest.raises(ar.InvalidInput, match=f"in use by .*{reason}"):
        claim(**second)
    assert announced(folder) == [first.announcement]
    first.close()
    # The dead one's port now belongs to a server of another folder, which tells another id.
    elsewhere = load({"rendezvous": folder.parent}, {}).service
    with contextlib.closing(Announcer(folder.parent, elsewhere, LOOPBACK)) as stranger:
        port = stranger.announcement.presence_port
        leave_behind(folder, dataclasses.replace(first.announcement, presence_port=port))
        new = claim(**second)
    assert announced(folder) == [new.announcement]


def test_of_servers_that_start_together_one_gets_the_folder(claim, folder, monkeypatch):
    monkeypatch.setattr(announcing, "_LONGEST_PAUSE_S", 0.05)
    monkeypatch.setattr(announcing, "_CLAIM_TRIES", 12)
    with ThreadPoolExecutor(3) as pool:
        claims = [pool.submit(claim) for _ in range(3)]
    (winner,) = [each.result() for each in claims if not each.exception()]
    assert announced(folder) == [winner.announcement]


def test_a_file_that_is_removed_comes_back_unless_the_folder_was_taken(
    claim, folder, monkeypatch, caplog
):
    monkeypatch.setattr(announcing, "_CHECK_EVERY_S", 0.01)
    first = claim()
    first.announce(1234, "secret")
    path = folder / first.announcement.file_name
    path.unlink()
    eventually(path.exists)
    # The second takes the first for dead, as it would if that were suspended.
    first._stopping.set()
    for thread in first._threads:
        thread.join()
    monkeypatch.setattr(announcing, "_ANSWER_S", 0.01)
    second = claim()
    monkeypatch.setattr(announcing, "_ANSWER_S", 20)
    first._stopping.clear()
    first._keep_announced()
    assert "no longer find this service" in caplog.text
    assert announced(folder) == [second.announcement]


def test_damaged_and_foreign_files_are_passed_over(folder):
    sound = Announcement("0" * 16, "", 1, 0, 1, LOOPBACK, 1, 2, "secret")
    values = dataclasses.asdict(sound)
    wrong = [{"port": "2"}, {"port": 70_000}, {"shard_count": 10**9}, {"first_shard": 1}]
    texts = ["", "{", "[]", "null", "\xff", *(json.dumps(values | each) for each in wrong)]
    folder.mkdir(parents=True)
    (folder / "notes.json").write_text(json.dumps(values))
    for text in texts:
        (folder / sound.file_name).write_text(text, "latin-1")
        assert announced(folder) == []
    (folder / sound.file_name).write_text(json.dumps(values | {"from_a_later_release": 1}))
    assert announced(folder) == [sound]
    assert "secret" not in repr([sound, Rendezvous(folder).places()])


def test_a_client_says_what_it_waits_for(claim, folder):
    with ar.Client(f"file:{folder}") as client:
        assert_times_out(client, client.info, "no service has announced itself", ar.Unavailable)
    assert not folder.exists()
    claim(peer_count=2, shard_index=1).announce(1234, None)
    with ar.Client([f"file://{folder}"]) as client:
        assert_times_out(client, client.info, "shard 0 of 2 has not announced", ar.Unavailable)


def test_a_path_that_is_no_folder_is_refused_at_once(claim, folder):
    folder.parent.mkdir()
    folder.write_text("")
    for call in (claim, ar.Client(f"file:{folder}").info):
        with pytest.raises(ar.InvalidInput, match="must be a folder"):
            call()
    with pytest.raises(ar.InvalidInput, match="must name the folder"):
        ar.Client("file:")
    with pytest.raises(ar.InvalidInput, match="'file:DIR'"):
        ar.Client(folder)


def test_the_machine_s_address_is_that_of_its_default_route(tmp_path, monkeypatch):
    def address(text):
        family = socket.AF_INET6 if ":" in text else socket.AF_INET
        return SimpleNamespace(family=family, address=text)

    interfaces = {
        "lo": ["127.0.0.1", "::1"],
        "down0": ["10.0.0.1"],
        "usb0": ["169.254.0.2", "fe80::1%usb0"],
        "ib0": ["fd00::3", "10.0.0.3"],
        "eth0": ["10.0.0.4"],
    }
    stats = {name: SimpleNamespace(isup=name != "down0") for name in interfaces}
    monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {n: list(map(address, a)) for n, a in interfaces.items()}
    )
    routes = tmp_path / "route"
    assert ports.machine_address(routes) == "10.0.0.3"
    routes.write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask\n"
        "ib0 0000000A 00000000 0001 0 0 0 00FFFFFF\n"
        "eth0 00000000 0100000A 0003 0 0 0 00000000\n"
    )
    assert ports.machine_address(routes) == "10.0.0.4"
    del interfaces["ib0"], interfaces["eth0"]
    assert ports.machine_address(routes) == LOOPBACK


# With shards


@pytest.mark.slow
def test_a_client_waits_for_the_service_and_only_it_gets_the_token(
    start, folder, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    relative = folder.relative_to(tmp_path)
    with ar.Actor(f"file:{relative}", n_step=1, token="of another service") as actor:
        add_counting(actor, 5, episode=5)
        server = start(rendezvous=f"~/{relative}", shards=2)
        monkeypatch.chdir("/")
        actor.flush()
        pickled = pickle.dumps(actor)
    (own,) = announced(folder)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert (modes, server.address) == ([0o700, 0o600], f"file:{folder}")
    with pickle.loads(pickled) as copy:
        add_counting(copy, 5, start=5, episode=5)
    assert sorted(contents(f"file:~/{relative}").data["obs"]) == list(range(10))
    with ar.Client(f"{LOOPBACK}:{own.port}") as stranger, pytest.raises(ar.AccessDenied):
        stranger.info()
    status = run_command("status", server.address, "--json")
    assert json.loads(status.stdout)["size"] == 10
    assert own.token not in caplog.text + status.stdout + status.stderr + repr(pickled)
    server.close()
    assert not any(folder.iterdir())


@pytest.mark.slow
def test_clients_follow_peers_that_start_again_and_never_use_half_of_a_new_start(
    start, folder, tmp_path
):
    def peer(index, **options):
        return start(peer_count=2, shard_index=index, data_dir=tmp_path / "data", **options)

    second = peer(1, http_port=0)
    first = peer(0)
    with (
        ar.Client(first.address, timeout=20) as client,
        ar.Learner(first.address, batch_size=4, prefetch=0, timeout=20) as learner,
    ):
        client.insert({"x": np.arange(4)})
        assert set(shard_of(learner.sample().key)) == {0, 1}
        first.close()
        assert set(shard_of(learner.sample().key)) == {1}
        first = peer(0)
        eventually(lambda: set(shard_of(learner.sample().key)) == {0, 1})

        old = announced(folder)
        page = urllib.request.Request(f"{second.http_url}/page/state")
        page.add_header("Authorization", f"Bearer {old[1].token}")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(page).close()
        second._site.refresh()
        polls = second._site._poller._histories["replay"].polls
        assert [poll.seen.stats.size for poll in polls] == [2, 2]
        with ar.Client(f"{LOOPBACK}:{old[0].port}", token=old[0].token) as direct:
            with pytest.raises(ar.InvalidInput, match="file:DIR"):
                direct.info()

        first.close(), second.close()
        for announcement in old:
            leave_behind(folder, announcement)
        peer(0)
        with ar.Client(f"file:{folder}") as new:
            for each in (new, client):
                assert_times_out(each, lambda: each.sample(4), "waiting", ar.Unavailable)  # noqa: B023
            assert new.tables() == ["replay"]  # so that `status` can show which shard is down
            assert [shard.up for shard in new.info().shards] == [True, False]
        peer(1)
        assert sorted(learner.sample().x) == sorted(client.sample(4).x) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("other", ["the same token", "a token of its own"])
def test_no_call_reaches_another_job_that_has_the_old_port(
    serve, start, folder, tmp_path, monkeypatch, other
):
    if other == "the same token":
        monkeypatch.setenv("APEX_REPLAY_TOKEN", "one for all of this user's jobs")
    ours = start()
    (old,) = announced(folder)
    with ar.Client(ours.address) as known, ar.Client(ours.address) as new:
        known.insert({"x": [1]})
        known.snapshot(tmp_path / "snapshot")
        ours.close()
        leave_behind(folder, old)
        # It has the same items, and so the same origin.
        options = {"port": old.port, "restore": tmp_path / "snapshot"}
        if other == "the same token":
            theirs = serve(**options)
        else:
            theirs = start(rendezvous=tmp_path / "theirs", **options)
        for client in (known, new):
            assert_times_out(client, client.clear, "announced at .* has ended", ar.Unavailable)
        assert contents(theirs.address).data["x"].tolist() == [1]
        start()
        assert known.info().size == new.info().size == 0
        with pytest.raises(ar.ReplayError, match="without the items that it had"):
            known.snapshot(tmp_path / "snapshot", force=True)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs a shell's trap")
def test_serve_that_was_started_with_sigterm_ignored_stops_only_at_sigint(folder):
    serve = [*COMMAND, "serve", "--rendezvous", folder, "--host", LOOPBACK]
    with running(["sh", "-c", 'trap "" TERM INT; exec "$@"', "sh", *serve]) as process:
        process.stdout.readline()
        process.terminate()
        refused = run_command(*serve[len(COMMAND) :])
        assert (refused.returncode, "is in use by another service" in refused.stderr) == (2, True)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
    assert not any(folder.iterdir())


def test_the_option_takes_the_clients_address_too(folder):
    assert load({"rendezvous": f"file:{folder}"}, {}).service.rendezvous == folder
