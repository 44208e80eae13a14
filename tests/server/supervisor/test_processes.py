"""How services and scripts start and end."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Server
from apex_replay_server.supervisor.ports import find_free
from support import COMMAND, eventually, free_port, run_command, running


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_serve_prints_one_line_and_no_shard_outlives_it(stop, tmp_path):
    (tmp_path / "replay.toml").write_text('min_size = "1k"')
    command = [*COMMAND, "serve", "--port=0", "--Shards", "2", "--config", tmp_path / "replay.toml"]
    with running(command, env=os.environ | {"APEX_REPLAY_CAPACITY": "5k"}) as process:
        address = re.fullmatch(r"listening on (127.0.0.1:\d+)\n", process.stdout.readline())[1]
        shards = psutil.Process(process.pid).children()
        with ar.Client(address, timeout=60) as client:
            client.insert({"x": [1, 2]})  # which leaves streams open
            info = client.info()
            process.send_signal(stop)
            output, log = process.communicate(timeout=10)
    assert (len(shards), info.capacity, info.min_size) == (2, 5000, 1000)
    assert (process.returncode, output) == (-stop if stop == signal.SIGKILL else 0, "")
    assert "kernels" in log
    assert "Traceback" not in log
    eventually(lambda: all(map(is_gone, shards)))


@pytest.mark.slow
def test_no_shard_outlives_a_parent_whose_fork_lives_on():
    script = """if True:
        import os, sys, time
        from apex_replay_server import Server
        server = Server(port=0)
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        print(server._shards[0].pid, flush=True)
        time.sleep(60)
    """
    with running([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        shard = psutil.Process(int(process.stdout.readline()))
        process.kill()
        eventually(lambda: is_gone(shard))


@pytest.mark.slow
def test_a_port_in_use_is_named(serve):
    port = int(serve().address.split(":")[1])
    result = run_command("serve", "--port", port)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in result.stderr

    port, children = find_free("127.0.0.1", 2) + 1, psutil.Process().children()
    with socket.create_server(("127.0.0.1", port)):
        with pytest.raises(ar.Unavailable, match=f"127.0.0.1:{port}"):
            Server(port=port - 1, shards=2)
    assert psutil.Process().children() == children


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--capcity", "5"], "--capacity"),
        (["--alpha", "high"], "alpha is 'high'"),
        (["--host", "127.0.0..1"], "host is '127.0.0..1'"),
    ],
)
def test_a_mistyped_flag_is_named(arguments, message):
    result = run_command("serve", "--port", "0", *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_script_that_forgets_close_exits_and_its_steps_arrive(client, address):
    script = f"""if True:
        import apex_replay as ar
        from apex_replay_server import Server
        server = Server(port=0)
        actor, learner = ar.Actor({address!r}), ar.Learner({address!r}, batch_size=2)
        stranded = ar.Actor("127.0.0.1:{free_port()}", timeout=0.2)
        for time in range(9):
            actor.add(time, 0, 1, time + 1, False)
            stranded.add(time, 0, 1, time + 1, False)
        actor.poll_params()
        learner.update(learner.sample(), [1, 2])
        learner.publish([1.0])
    """
    with running([sys.executable, "-c", script]) as process:
        log = process.communicate(timeout=30)[1]
    assert process.returncode == 1  # for the stranded actor's steps
    assert "Traceback" not in log
    assert "9 items not acknowledged" in log
    assert client.info().size == 9


WAITS = {
    "a service": "ar.Client(nowhere, timeout=None).info()",
    "min_size": "ar.Client(address, timeout=None).sample(1)",
    "a batch": "with ar.Learner(address, timeout=None) as learner: next(learner)",
    "a flush": "with ar.Actor(nowhere, timeout=None) as a: a.add(0, 0, 0, 1, True); a.flush()",
    "a publish": "with ar.Learner(nowhere, timeout=None) as learner: learner.publish([1])",
    "room": "with ar.Actor(nowhere, timeout=None) as actor:\n while True: actor.add(0, 0, 0, 0, 0)",
}


@pytest.mark.slow
@pytest.mark.parametrize("wait", WAITS)
def test_an_endless_wait_says_why_and_ctrl_c_ends_it(address, wait):
    script = (
        "import apex_replay as ar\n"
        "ar._deadlines._FIRST_NOTICE_S = ar._exits.LEAVING_S = 0.2\n"
        f"address, nowhere = {address!r}, '127.0.0.1:{free_port()}'\n{WAITS[wait]}"
    )
    with running([sys.executable, "-c", script]) as process:
        assert "waiting for" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=10)[1]


def test_ctrl_c_just_as_a_wait_lets_go_of_its_lock_is_still_ctrl_c(monkeypatch):
    monkeypatch.setattr(ar._exits, "LEAVING_S", 0.2)

    def interrupt(_, event, function):
        if event == "c_return" and function.__name__ == "_release_save":
            raise KeyboardInterrupt

    actor = ar.Actor(f"127.0.0.1:{free_port()}", timeout=60)
    actor.add(0, 0, 0, 1, True)
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), actor:
            actor.flush()
    finally:
        sys.setprofile(None)


def test_use_after_a_fork_is_a_clear_error(address):
    script = f"""if True:
        import os, apex_replay as ar
        client = ar.Client({address!r})
        client.info()
        if not os.fork():
            try:
                client.info()
            except ar.InvalidInput as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    with running([sys.executable, "-c", script]) as process:
        assert "before the process forked" in process.communicate(timeout=30)[0]


def test_importing_the_client_loads_no_server_or_command():
    script = "import sys, apex_replay; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {
        "apex_replay_server",
        "apex_replay_cli",
        "pydantic",
        "click",
        "rich",
        "psutil",
    }


def test_a_server_has_only_its_promised_attributes(shared_server):
    public = [name for name in dir(shared_server) if not name.startswith("_")]
    assert public == ["address", "close", "configure", "http_url"]
