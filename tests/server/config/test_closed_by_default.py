"""A service is open to other machines only if its user says so, and its errors hold no secret."""

import os
import stat
import traceback
import urllib.error
import urllib.request

import pytest

import apex_replay as ar
from apex_replay_cli.own_service import own_service
from apex_replay_server import Local, Server
from apex_replay_server.config import access
from apex_replay_server.config.options import load
from support import run_command

SECRET = "hunter2hunter2"
TLS = {"tls_cert": "c", "tls_key": "k"}


@pytest.mark.parametrize(
    "options",
    [
        {"host": "0.0.0.0"},
        {"host": "::"},
        {"host": "replay.example"},
        {"host": "0.0.0.0", "no_auth": "false"},
        {"host": "0.0.0.0", **TLS},  # which tells who the service is, but not who the client is
    ],
)
def test_listening_beyond_loopback_unguarded_is_refused(options):
    with pytest.raises(ar.InvalidInput, match=r"APEX_REPLAY_TOKEN.*--token-file.*--no-auth"):
        access.check_closed(load(options, {"APEX_REPLAY_TOKEN": " "}))


@pytest.mark.parametrize(
    ("options", "environment"),
    [
        ({"host": "0.0.0.0", "token_file": "t"}, {}),
        ({"host": "0.0.0.0"}, {"APEX_REPLAY_TOKEN": SECRET}),
        ({"host": "::", "tls_client_ca": "a", **TLS}, {}),
        ({"host": "0.0.0.0", "no_auth": True}, {}),
        ({"host": "0.0.0.0"}, {"APEX_REPLAY_NO_AUTH": "1"}),
        ({"host": "localhost"}, {}),
        ({"host": "[::1]"}, {}),
    ],
)
def test_a_token_certificates_or_consent_allow_it(options, environment):
    access.check_closed(loaded := load(options, environment))
    assert SECRET not in repr(loaded)


def test_a_refused_service_has_made_nothing(tmp_path):
    with pytest.raises(ar.InvalidInput, match="anyone who can reach it"):
        Server(host="0.0.0.0", port=0, http_port=0, data_dir=tmp_path / "data")
    assert os.listdir(tmp_path) == []


def test_the_clients_variable_closes_the_shards_and_the_http_port(serve, monkeypatch):
    monkeypatch.setenv("APEX_REPLAY_TOKEN", f"{SECRET}\r\n")
    server = serve(http_port=0, no_auth=True)  # which allows an open service, and opens none
    with ar.Client(server.address) as client:
        assert client.info().size == 0
    monkeypatch.delenv("APEX_REPLAY_TOKEN")
    with ar.Client(server.address) as client, pytest.raises(ar.AccessDenied):
        client.info()
    metrics = urllib.request.Request(f"{server.http_url}/metrics")
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        urllib.request.urlopen(metrics)
    refusal.value.close()
    metrics.add_header("Authorization", f"Bearer {SECRET}")
    with urllib.request.urlopen(metrics) as response:
        assert response.status == 200


def test_a_token_file_outranks_the_variable(tmp_path):
    (file := tmp_path / "token").write_text("from the file")
    options = load({"token_file": file}, {"APEX_REPLAY_TOKEN": SECRET})
    assert access.secrets_of(options).token == "from the file"


@pytest.mark.slow
def test_a_commands_own_service_ignores_the_users_variables(monkeypatch):
    for name in ("TOKEN", "TOKENFILE", "HOST", "IMAGE_HOST"):
        monkeypatch.setenv(f"APEX_REPLAY_{name}", "0.0.0.0")
    with own_service() as server, ar.Client(server.address) as client:
        assert client.info().size == 0


@pytest.mark.parametrize(
    "value", [SECRET, f"/{SECRET}/+=", SECRET * 500, f"{SECRET}\r", f"{SECRET}\n", [SECRET]]
)
def test_a_secret_in_the_place_of_its_file_is_in_no_error(value, pems, monkeypatch):
    cert = pems["server"]["cert"]
    attempts = [
        lambda: Server(port=0, token_file=value),
        lambda: Server(port=0, tls_cert=cert, tls_key=value),
        lambda: ar.Client("localhost", tls=ar.TLS(cert=cert, key=value)),
    ]
    if isinstance(value, str):
        attempts += [
            lambda: access.secrets_of(load({}, {"APEX_REPLAY_TOKEN_FILE": value})),
            lambda: access.secrets_of(load({}, {"APEX_REPLAY_TOKEN": f"{value}\nsecond line"})),
        ]
    for attempt in attempts:
        with pytest.raises(ar.InvalidInput, match=r"(?i)token|key") as caught:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
@pytest.mark.parametrize("command", [["serve", "--port", 0], ["status", "localhost"]])
def test_nor_does_a_command_print_it(command):
    result = run_command(*command, "--token-file", SECRET)
    assert (result.returncode, "cannot read the token file" in result.stderr) == (2, True)
    assert SECRET not in result.stdout + result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_new_data_directory_is_private_and_the_users_own_keeps_its_mode(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o775)
    for name, mode in {"new": 0o700, "shared": 0o775}.items():
        Local(data_dir=tmp_path / name).close()
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == mode
