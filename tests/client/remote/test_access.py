"""Tokens, TLS, and clients that move between processes."""

import multiprocessing
import pickle

import grpc
import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Server
from support import COMMAND, METHODS, contents, eventually, run_command, running, shard_pids
from waiting import assert_gives_up, wait_for_all_shards

TOKEN = "correct horse battery"
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n", "utf-8-sig")
    return tmp_path / "token"


def main_job(address, **access):
    with ar.Actor(address, **access) as actor, ar.Learner(address, **access) as learner:
        for time in range(2):
            actor.add(time, 0, 0, time, True)
            actor.flush()
        # The first batches may come before the learner has reached every shard.
        eventually(lambda: set(learner.sample().obs) == {0, 1})
        batch = learner.sample()
        learner.update(batch, batch.reward)
        learner.publish([1.5])
        assert eventually(actor.poll_params).data.tolist() == [1.5]


def assert_unavailable(address, reason, **access):
    assert_gives_up(ar.Client.info, ar.Unavailable, reason, address, **access)


def check_health(address):
    with grpc.insecure_channel(address, NO_PROXY) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\x08\x01"


def test_a_token_guards_every_call_but_the_health_check(serve, token_file):
    address = serve(token_file=token_file).address
    wrong = [(), [("authorization", f"Bearer {TOKEN}x")], [("authorization", TOKEN)]]
    with grpc.insecure_channel(address, NO_PROXY) as channel:
        for method in METHODS:
            stream = channel.stream_stream(f"/apex_replay.v1.Replay/{method.name}")
            for metadata in wrong:
                with pytest.raises(grpc.RpcError) as caught:
                    list(stream(iter([b""]), metadata=metadata, timeout=60))
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert check_health(address)


@pytest.mark.slow
def test_clients_take_the_token_as_an_argument_or_from_the_environment(
    serve, token_file, monkeypatch
):
    address = serve(shards=2, token_file=token_file).address
    for kind, call in [
        (ar.Client, ar.Client.info),
        (ar.Learner, next),
        (ar.Actor, lambda a: a.add(0, 0, 0, 0, 0)),
    ]:
        with kind(address, token="guess") as client, pytest.raises(ar.AccessDenied, match="token"):
            call(client)
    main_job(address, token=f"{TOKEN}\n")
    assert "missing or wrong" in run_command("status", address).stderr
    assert run_command("status", address, "--token-file", token_file).returncode == 0
    monkeypatch.setenv("APEX_REPLAY_TOKEN", TOKEN)
    assert len(contents(address).keys) == 2


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_client_takes_every_token_file_that_the_service_takes(serve, tmp_path, encoding):
    (path := tmp_path / "token").write_text(f" {TOKEN}\r\n", encoding)
    main_job(serve(token_file=path).address, token=path)


def test_a_byte_order_mark_that_was_read_with_the_token_is_dropped(serve, token_file, monkeypatch):
    address, text = serve(token_file=token_file).address, token_file.read_text("utf-8")
    main_job(address, token=text)
    monkeypatch.setenv("APEX_REPLAY_TOKEN", text)
    assert len(contents(address).keys) == 2


@pytest.mark.slow
def test_the_token_is_in_no_log_and_on_no_command_line(token_file):
    with running([*COMMAND, "serve", "--port", "0", "--token-file", token_file]) as process:
        address = process.stdout.readline().split()[-1]
        main_job(address, token=TOKEN)
        refused = run_command("status", address, env={"APEX_REPLAY_TOKEN": f"{TOKEN}\x01"})
        (shard,) = psutil.Process(process.pid).children()
        seen = [*shard.cmdline(), *shard.environ().values(), refused.stderr]
        process.terminate()
        seen += process.communicate(timeout=60)
    assert "APEX_REPLAY_TOKEN must be one line" in refused.stderr
    assert not any("horse" in text for text in seen)


@pytest.mark.slow
def test_tls(serve, pems):
    ours = pems["server"]
    server = serve(shards=2, tls_cert=ours["cert"], tls_key=ours["key"])
    main_job(server.address, tls=ours["cert"])
    with ar.Client(
        server.address, tls=ar.TLS(ca=ours["cert"], server_name="server.test")
    ) as client:
        wait_for_all_shards(client)
        assert client.info().size == 2
    for tls in (
        None,
        True,
        pems["stranger"]["cert"],
        ar.TLS(ca=ours["cert"], server_name="x.test"),
    ):
        assert_unavailable(server.address, r"(?i)tls|ssl|verif", tls=tls)

    # For probes that cannot speak TLS, each shard answers the health check, alone, on loopback.
    sockets = psutil.Process(shard_pids(server)[0]).net_connections()
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    (plain,) = ports - {int(server.address.split(":")[1])}
    assert check_health(f"127.0.0.1:{plain}")
    assert_unavailable(f"127.0.0.1:{plain}", "has no apex-replay call")


@pytest.mark.slow
def test_mutual_tls_with_a_token(serve, pems, token_file):
    ours, theirs = pems["server"], pems["client"]
    options = {"tls_cert": ours["cert"], "tls_key": ours["key"], "tls_client_ca": theirs["cert"]}
    address = serve(token_file=token_file, **options).address
    flags = ["--tls-ca", ours["cert"], "--tls-cert", theirs["cert"], "--tls-key", theirs["key"]]
    size = ["--items", "1k", "--seconds", "0.5", "--token-file", token_file]
    assert "0 wrong, 0 lost" in run_command("loadtest", address, *flags, *size).stdout
    main_job(address, token=TOKEN, tls=ar.TLS(ca=ours["cert"], **theirs))
    for identity in ({}, pems["stranger"]):
        tls = ar.TLS(ca=ours["cert"], **identity)
        with ar.Client(address, token=TOKEN, tls=tls, timeout=0.5) as client:
            with pytest.raises(ar.Unavailable):
                client.info()


def test_wrong_files_are_named(pems, token_file, tmp_path):
    (tmp_path / "empty").touch()
    cert, key = pems["server"].values()
    for options, message in [
        ({"token_file": tmp_path / "empty"}, "the token in .*empty must be one line"),
        ({"token_file": tmp_path / "none"}, "cannot read the token file"),
        ({"tls_cert": cert}, "tls_cert and tls_key go together"),
        ({"tls_client_ca": cert}, "tls_client_ca needs tls_cert"),
        ({"tls_cert": key, "tls_key": cert}, "server.key holds no certificate"),
        ({"tls_cert": cert, "tls_key": pems["client"]["key"]}, "must hold the key of"),
        ({"tls_cert": cert, "tls_key": key.read_text()}, "by its path, not by its contents$"),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            Server(port=0, **options)
    for options, message in [
        ({"tls": token_file}, "no certificate"),
        ({"tls": 1}, "tls is 1"),
        ({"token": ""}, "one line"),
        ({"token": tmp_path / "none"}, "cannot read the token file"),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            ar.Client("localhost", **options)


def act(actor, first):
    with actor:
        actor.add(first, 0, 1, first + 1, False)
        actor.add(first + 1, 0, 1, first + 2, True)


@pytest.mark.slow
def test_a_client_can_be_sent_to_a_spawned_worker(client, address):
    actor = ar.Actor(address, gamma=0.5)
    actor.add(0, 0, 4, 1, False)  # this step stays with the original
    worker = multiprocessing.get_context("spawn").Process(target=act, args=(actor, 10))
    worker.start()
    worker.join()
    actor.close()
    assert contents(address).data["reward"].tolist() == [1.5, 1, 4]
    with ar.Learner(address, batch_size=7, beta=ar.Linear(0, 1, 5)) as learner:
        with (
            pickle.loads(pickle.dumps(learner)) as copy,
            pickle.loads(pickle.dumps(client)) as other,
        ):
            assert (len(copy.sample()), other.info().size) == (7, 3)
