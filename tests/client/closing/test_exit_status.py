"""A program that ends with actors open stores their steps, or does not end with status 0."""

import subprocess
import sys
import textwrap

import pytest

import apex_replay as ar
from apex_replay_server import Server
from support import add_counting, contents, free_port, no_timed_sealing, running

pytestmark = pytest.mark.slow

PRELUDE = """
import atexit, multiprocessing, sys
import apex_replay as ar
from apex_replay_server import Local, Server

def fill(actor, steps=10):
    for t in range(steps):
        actor.add(t, 0, 0, t + 1, False)
    return actor
"""


def command(script):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


def run(script):
    return subprocess.run(command(script), capture_output=True, text=True, timeout=60)


def test_a_server_stores_the_steps_and_updates_of_open_clients_before_it_stops(tmp_path):
    options = {"port": free_port(), "shards": 2, "data_dir": tmp_path, "alpha": 1, "epsilon": 0}
    with no_timed_sealing(), Server(**options) as server:
        actor, learner = ar.Actor(server.address, n_step=3), ar.Learner(server.address)
        add_counting(actor, 3, episode=3)
        actor.flush()
        learner.update(contents(server.address).keys, [7, 7, 7])
        learner.publish([1.5])
        add_counting(actor, 997, start=3)
    with Server(**options) as server, actor, learner:
        found = contents(server.address)
        assert sorted(found.data["obs"]) == list(range(1000))
        assert found.priorities[found.data["obs"] < 3].tolist() == [7, 7, 7]
        assert ar.Client(server.address).fetch_params().data.tolist() == [1.5]
        add_counting(actor, 1, start=1000)  # they are still open
        actor.close()
        assert len(contents(server.address).keys) == 1001


def test_a_server_that_cannot_store_them_stops_and_raises(tmp_path):
    server = Server(port=0, data_dir=tmp_path, sampler="fifo", capacity=8)
    actor = ar.Actor(server.address, n_step=8, timeout=0.5)
    add_counting(actor, 9)
    with pytest.raises((ar.ReplayTimeout, ar.Unavailable), match="items not acknowledged"):
        server.close()
    assert not server._shards
    with pytest.raises(ar.Unavailable):
        actor.close()


def test_an_open_actor_waits_for_a_service_that_comes_late(serve):
    port = free_port()
    with running(command(f"actor = fill(ar.Actor('127.0.0.1:{port}'))")) as process:
        assert "3 s so far" in process.stderr.readline()
        address = serve(port=port).address
        assert process.wait(30) == 0
    assert len(contents(address).keys) == 10


@pytest.mark.parametrize(
    "ending",
    ["kept = fill(actor)", "fill(actor); del actor", "with actor: fill(actor); sys.exit(0)"],
)
def test_lost_steps_give_status_1_after_the_program_s_own_clean_up(tmp_path, ending):
    done = run(f"""
        file = open({str(tmp_path / "log")!r}, "w")
        atexit.register(file.write, "at exit")
        print("printed")
        actor = ar.Actor("127.0.0.1:{free_port()}", timeout=0.1)
        {ending}
    """)
    assert (done.returncode, done.stdout) == (1, "printed\n")
    assert "will end with status 1" in done.stderr
    assert "10 items not acknowledged" in done.stderr
    assert (tmp_path / "log").read_text() == "at exit"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_lost_steps_give_a_forked_child_status_1_and_not_its_parent():
    done = run(f"""
        def act():
            global kept
            kept = fill(ar.Actor("127.0.0.1:{free_port()}", timeout=0.1))
            queue.put("sent")
        fork = multiprocessing.get_context("fork")
        queue, child = fork.Queue(), fork.Process(target=act)
        child.start()
        child.join()
        print(queue.get(timeout=10), child.exitcode)
    """)
    assert (done.returncode, done.stdout) == (0, "sent 1\n")


def test_steps_for_a_table_that_ends_with_the_program_are_no_loss():
    done = run("""
        ar._exits.LEAVING_S = 0.1
        replay = Local(sampler="fifo", capacity=8)
        held = fill(ar.Actor(replay, n_step=8), 9)
        with Server(port=0) as server:
            actor = fill(ar.Actor(server.address))
        with Server(port=0, sampler="fifo", capacity=8) as server:
            fill(ar.Actor(server.address, n_step=8), 9)  # dropped, and closing while this stops
        unused = ar.Actor("127.0.0.1:1")
    """)
    assert done.returncode == 0, done.stderr


def test_steps_that_a_local_s_data_directory_lacks_are_a_loss(tmp_path):
    done = run(f"""
        replay = Local(sampler="fifo", capacity=8, data_dir={str(tmp_path)!r})
        held = fill(ar.Actor(replay, n_step=8), 9)
    """)
    assert (done.returncode, "the queue is full" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("fill(actor); sys.exit(99)", 1),
        ("with actor: fill(actor); sys.exit(99)", 99),
        ("fill(actor); ar._exits.LEAVING_S = 0.1; raise KeyboardInterrupt", 130),
    ],
)
def test_lost_steps_leave_the_program_s_own_status_of_failure_where_it_can_be_seen(ending, status):
    done = run(f"""
        actor = ar.Actor("127.0.0.1:{free_port()}", timeout=0.1)
        {ending}
    """)
    assert (done.returncode, "10 items not acknowledged" in done.stderr) == (status, True)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="no finalizer sees the error there")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_does_not_wait_out_its_timeout_after_ctrl_c(tmp_path, method):
    script = tmp_path / "job.py"
    body = f"""
        import signal

        def act():
            global kept
            ar._exits.LEAVING_S = 0.1
            signal.signal(signal.SIGINT, signal.default_int_handler)
            kept = fill(ar.Actor("127.0.0.1:{free_port()}", timeout=40))
            signal.raise_signal(signal.SIGINT)

        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=act).start()
    """
    script.write_text(PRELUDE + textwrap.dedent(body))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert "gave up after 0.1 s" in done.stderr


@pytest.mark.parametrize("is_daemon", [True, False])
def test_only_a_daemon_thread_may_add_after_its_program_has_stopped_the_service(
    tmp_path, is_daemon
):
    done = run(f"""
        import threading
        ar._exits.LEAVING_S = 0.1
        turns = threading.Barrier(2)
        def act():
            for _ in range(2):
                fill(actor)
                turns.wait()
                turns.wait()
        with Server(port=0, data_dir={str(tmp_path)!r}) as server:
            actor = ar.Actor(server.address)
            threading.Thread(target=act, daemon={is_daemon}).start()
            turns.wait()
        for _ in range(3):
            turns.wait()
    """)
    assert done.returncode == (0 if is_daemon else 1), done.stderr
