"""The HTTP port: who may use it, and what its callers cannot do to it."""

import base64
import contextlib
import errno
import shutil
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.net.address import Address
from apex_replay_server import Server
from apex_replay_server.dashboard import listener
from apex_replay_server.supervisor import ports
from support import free_port, missing
from watching import TOKEN, get, state_when, titles, token_file

ROUTES = ("/", "/metrics", "/page/state", "/page/page.js")
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def server():
    with Server(port=0, http_port=0, http_hosts="Replay.example, other.example") as server:
        yield server


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Certificates and keys by name. The authority signs all but the stranger's."""
    if not shutil.which("openssl"):
        missing("openssl")
    folder, made = tmp_path_factory.mktemp("pems"), {}
    for name in ("authority", "stranger", "server", "peer", "client"):
        cert, key = made[name] = folder / f"{name}.pem", folder / f"{name}.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        options = ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
        if name in ("authority", "stranger"):
            options += ["-addext", "keyUsage=keyCertSign,digitalSignature"]
        else:
            options += ["-CA", made["authority"][0], "-CAkey", made["authority"][1]]
            options += ["-addext", "subjectAltName=IP:127.0.0.1"]
            options += ["-addext", "basicConstraints=CA:FALSE"]
        subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return made


def browser_tls(pems, name=None):
    context = ssl.create_default_context(cafile=pems["authority"][0])
    if name:
        context.load_cert_chain(*pems[name])
    return context


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.http_url).port), timeout=15)


def test_only_its_own_routes_answer_and_only_to_reading(server):
    assert [get(server.http_url, route).status for route in ROUTES] == [200] * 4
    for path in ("/page/../site.py", "/page/%2e%2e/site.py", "/page/", "//", "/page/state?table=x"):
        assert get(server.http_url, path).status == 404
    assert get(server.http_url, "/page/state?span_s=1").status == 400
    assert get(server.http_url, "/metrics", "POST").status == 405
    head, whole = (get(server.http_url, "/", method) for method in ("HEAD", "GET"))
    assert int(head.headers["Content-Length"]) == len(whole.body)
    assert "default-src 'none'" in whole.headers["Content-Security-Policy"]


def test_another_sites_name_for_this_port_is_refused(server):
    ours = [
        "localhost:1",
        "LOCALHOST.",
        "10.1.2.3:80",
        "[::1]:80",
        "replay.example",
        "other.example",
    ]
    theirs = ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", "", "[x]"]
    assert {get(server.http_url, "/metrics", Host=host).status for host in ours} == {200}
    for route in ROUTES:
        assert {get(server.http_url, route, Host=host).status for host in theirs} == {421}
    assert b"--http-hosts" in get(server.http_url, "/", Host=theirs[0]).body
    foreign = get(server.http_url, "/page/state", Origin="http://evil.example")
    assert "Access-Control-Allow-Origin" not in foreign.headers


def test_the_token_guards_all_that_the_service_knows(serve, tmp_path, caplog):
    caplog.set_level("DEBUG")
    server = serve(http_port=0, token_file=token_file(tmp_path))

    def basic(text):
        return f"Basic {base64.b64encode(text.encode()).decode()}"

    right = [f"Bearer {TOKEN}", f"bearer {TOKEN}", basic(f":{TOKEN}"), basic(f"anyone:{TOKEN}")]
    wrong = ["", TOKEN, f"Bearer {TOKEN}x", "Bearer \xe9", basic(TOKEN), "Basic =a", f"X {TOKEN}"]
    for route in ("/", "/metrics", "/page/state", "/page/state?span_s=3600"):
        assert {get(server.http_url, route, Authorization=given).status for given in right} == {200}
        assert {get(server.http_url, route, Authorization=given).status for given in wrong} == {401}
    assert get(server.http_url, "/").headers["WWW-Authenticate"].startswith("Basic ")
    assert titles(state_when(server, Host="any.example", **BEARER)) == ["No items yet"]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            channel.unary_unary("/apex_replay.v1.Monitor/Observe")(b"", timeout=5)
    assert "horse" not in caplog.text


def test_without_the_token_a_browser_gets_only_what_every_service_sends(server, serve, tmp_path):
    url = serve(http_port=0, token_file=token_file(tmp_path), tables={"private": {}}).http_url
    page = get(url, "/", Accept="text/html,*/*")
    assert (page.status, page.body) == (401, get(server.http_url, "/").body)
    assert get(url, "/page/token.js").body == get(server.http_url, "/page/token.js").body
    # A Basic challenge would open the browser's own password box over the form.
    asked = get(url, "/page/state", **{"X-Requested-With": "fetch"})
    assert {each.headers["WWW-Authenticate"].split()[0] for each in (page, asked)} == {"Bearer"}
    for path in ("/page/state?table=x", "/page/state?/page/page.js", "/page/page.js/../state"):
        refused = get(url, path, Accept="text/html")
        assert refused.status == 401
        assert b"private" not in refused.body


def can_listen_on_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "localhost", "127.0.0.1", "::1"])
def test_http_listens_wherever_grpc_does(serve, tmp_path, host):
    if not can_listen_on_ipv6():
        pytest.skip("this machine has no IPv6")
    server = serve(host=host, http_port=0, token_file=token_file(tmp_path))
    grpc_port, http_port = urlsplit(f"//{server.address}").port, urlsplit(server.http_url).port

    def accepts(address, port):
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((address, port)):
            return True
        return False

    served = [address for address in ("127.0.0.1", "::1") if accepts(address, grpc_port)]
    assert len(served) >= 1 + (host in ("0.0.0.0", "::"))
    assert [address for address in ("127.0.0.1", "::1") if accepts(address, http_port)] == served
    for address in served:
        assert get(f"http://{Address(address, http_port)}", "/metrics", **BEARER).status == 200


def test_without_ipv6_the_wildcard_is_ipv4_alone(monkeypatch):
    create_server = socket.create_server

    def ipv4_only(address, family):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        return create_server(address, family=family)

    monkeypatch.setattr(socket, "create_server", ipv4_only)
    with ports.listen_for_http("0.0.0.0", 0) as bound:
        assert [each.family for each in bound] == [socket.AF_INET]
    with pytest.raises(ar.Unavailable, match=r"not supported by protocol\. Choose another host"):
        with ports.listen_for_http("::1", 0):
            pass


@pytest.mark.slow
def test_http_is_no_way_round_client_certificates(serve, pems, caplog):
    cert, key = pems["server"]
    server = serve(http_port=0, tls_cert=cert, tls_key=key, tls_client_ca=pems["authority"][0])
    assert server.http_url.startswith("https://")
    for tls in (None, browser_tls(pems), browser_tls(pems, "stranger")):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get(server.http_url, "/metrics", tls=tls)
    access = {"tls": browser_tls(pems, "client")}
    assert titles(state_when(server, **access)) == ["No items yet"]

    # The plain port on which the parent asks its shard is closed to everyone else.
    (shard,) = server._shards
    with grpc.insecure_channel(shard.plain_address, [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            channel.unary_unary("/apex_replay.v1.Monitor/Observe")(b"", timeout=5)
    assert not caplog.records
    shard._process.kill()
    state_when(server, lambda state: "restarted" in titles(state)[0], **access)


@pytest.mark.slow
@pytest.mark.parametrize("security", ["none", "one certificate", "client certificates"])
def test_the_page_shows_the_peers_and_the_metrics_do_not(serve, pems, tmp_path, security):
    ports = [free_port()]
    while len(set(ports)) < 2:
        ports[1:] = [free_port()]
    options = {"peers": [f"127.0.0.1:{port}" for port in ports], "token_file": token_file(tmp_path)}
    servers, access, tls = [], dict(BEARER), None
    for index, name in enumerate(
        ["peer" if security == "client certificates" else "server", "server"]
    ):
        if security != "none":
            options |= dict(zip(("tls_cert", "tls_key"), pems[name], strict=True))
            access["tls"] = browser_tls(pems, "client")
            tls = ar.TLS(ca=pems["authority"][0], cert=pems["client"][0], key=pems["client"][1])
        if security == "client certificates":
            options["tls_client_ca"] = pems["authority"][0]
        servers.append(serve(port=ports[index], shard_index=index, http_port=0, **options))
    with ar.Client(servers[0].address, token=TOKEN, tls=tls) as client:
        client.insert({"x": np.arange(100)})
    state = state_when(servers[1], **access)
    assert [(shard["size"], shard["problem"]) for shard in state["shards"]] == [(50, "")] * 2
    metrics = get(servers[1].http_url, "/metrics", **access).body.decode()
    assert 'apex_replay_size_items{shard="1",table="replay"} 50.0' in metrics
    assert 'shard="0"' not in metrics


@pytest.mark.slow
def test_slow_callers_are_pushed_out_and_shut_nobody_out(server, caplog):
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(connect(server)) for _ in range(listener.MAX_CONNECTIONS)]
        for connection in slow:
            connection.sendall(b"GET / HTTP/1.1\r\n")
        assert get(server.http_url, "/metrics").status == 200
        with contextlib.suppress(ConnectionResetError):
            assert slow[0].recv(1) == b""
        slow[-1].sendall(b"Host: localhost\r\n\r\n")
        assert slow[-1].recv(12) == b"HTTP/1.1 200"
    assert not caplog.records


def test_a_silent_caller_is_dropped(server, monkeypatch):
    monkeypatch.setattr(listener, "_CONNECTION_S", 0.05)
    with connect(server) as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 no HTTP\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nAuthorization : horse\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nCookie: ".ljust(32_769, b"x"), b"431"),
        (b"GET /page/state?table=%ff%00&&= HTTP/1.0\r\n\r\n", b"404"),
    ],
    ids=["binary", "header", "huge", "query"],
)
def test_a_bad_request_gets_a_plain_refusal(server, caplog, sent, status):
    with connect(server) as connection, connection.makefile("rb") as answer:
        connection.sendall(sent)
        whole = answer.read()
    assert whole.split()[1] == status
    assert b"horse" not in whole
    assert not caplog.records


def test_a_port_in_use_is_named_and_a_closed_one_is_free(server, serve):
    port = urlsplit(server.http_url).port
    with pytest.raises(ar.Unavailable, match=rf"127.0.0.1:{port} for HTTP: Address already in use"):
        serve(http_port=port)
    closed = serve(http_port=0)
    with connect(closed):
        closed.close()
    socket.create_server(("127.0.0.1", urlsplit(closed.http_url).port)).close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"port": 5000, "shards": 2, "http_port": 5001}, "http_port is 5001, which a shard takes"),
        ({"http_port": 70_000}, "http_port is 70000"),
        ({"http_hosts": "http://a.example"}, "must be host names"),
        ({"log_format": "jsonl"}, "did you mean 'json'"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(ar.InvalidInput, match=words):
        Server(**options)
