"""Clients that have none of our Python, run by the commands that docs/protocol.md shows."""

import base64
import json
import os
import re

import numpy as np
import pytest

import apex_replay as ar
from building import attempt, copy_sources, need, run
from installation import Installation
from support import ROOT, contents

pytestmark = pytest.mark.slow


def commands(heading, address):
    """The shell commands under a heading of the page, aimed at this address."""
    page = (ROOT / "docs/protocol.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    return script.replace("\\\n", "").replace("localhost:50051", address).splitlines()


def test_grpcurl_lists_describes_and_calls(serve):
    need("grpcurl")
    address = serve().address
    shown = {
        command.split()[-1].rpartition(".")[2]: run("sh", "-c", command)
        for command in commands("With grpcurl", address)
    }
    assert {"apex_replay.v1.Replay", "apex_replay.v1.Monitor"} < set(shown["list"].split())
    assert "rpc Insert ( stream .apex_replay.v1.InsertRequest )" in shown["Replay"]
    assert "repeated uint32 counts = 3;" in shown["SampleRequest"]
    answers = {call: json.loads(text) for call, text in shown.items() if "/" in call}
    assert answers["Health/Check"] == {"status": "SERVING"}
    assert answers["Replay/Describe"]["settings"]["capacity"] == "2000000"
    assert answers["Monitor/Observe"]["tables"][0]["table"] == "replay"
    assert answers["Replay/Insert"]["stats"]["size"] == "3"

    stored, drawn = contents(address), answers["Replay/Sample"]
    assert stored.data["x"].tolist() == [1, 2, 3]
    values = list(base64.b64decode(drawn["blocks"][0]["records"]))
    assert sorted(values) == [1, 1, 2, 2, 3, 3]
    assert base64.b64decode(drawn["keys"]) == stored.keys[np.array(values) - 1].tobytes()


def test_grpcurl_needs_the_token(serve, tmp_path):
    need("grpcurl")
    (tmp_path / "token").write_text("sesame")
    listing = commands("With grpcurl", serve(token_file=tmp_path / "token").address)[0]
    assert "the token is missing or wrong" in attempt("sh", "-c", listing).stderr
    header = re.search(r"`(-H .*?)`", (ROOT / "docs/protocol.md").read_text())[1]
    allowed = listing.replace("-plaintext", f"-plaintext {header}")
    assert "apex_replay.v1.Replay" in run("sh", "-c", allowed, env={"APEX_REPLAY_TOKEN": "sesame"})


@pytest.fixture(scope="module")
def run_stub_client(tmp_path_factory):
    """Runs the example in a clone, with the newest grpcio-tools and no apex-replay."""
    clone = copy_sources(tmp_path_factory.mktemp("clone"))
    installation = Installation(clone, "grpcio-tools")
    modules = installation.python("-c", "import pkgutil; print(*pkgutil.iter_modules())")
    assert "name='apex_replay" not in modules
    path = {"PATH": f"{installation.bin}{os.pathsep}{os.environ['PATH']}"}

    def run_against(address):
        script = "\n".join(commands("A client in another language", address))
        return attempt("sh", "-ec", script, cwd=clone, env=path)

    return run_against


@pytest.mark.parametrize("shards", [1, 3])
def test_the_stub_client_inserts_samples_and_updates(serve, run_stub_client, shards):
    alpha, beta = 0.5, 0.4
    address = serve(shards=shards, alpha=alpha, epsilon=0).address
    with ar.Client(address) as client:
        done = run_stub_client(client.info().shards[-1].address)
        assert done.returncode == 0, done.stderr
        info = client.info()
    assert (info.size, info.sampled, info.stale_updates) == (100, 32, 0)
    assert min(shard.size for shard in info.shards) == 100 // shards

    keys, priorities, data, _ = contents(address)
    steps = data["obs"][:, 0].astype(int)
    assert sorted(steps) == list(range(100))
    np.testing.assert_array_equal(data["obs"][:, 1], -steps)
    np.testing.assert_array_equal(data["action"], steps % 3)
    np.testing.assert_array_equal(data["reward"], steps / 4)

    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(rows) == 32
    at = [keys.tolist().index(row["key"]) for row in rows]
    for name, column in data.items():
        assert [row[name] for row in rows] == column[at].tolist()
    masses = (1.0 + steps) ** alpha
    probability = masses[at] / masses.sum()
    weight = (100 * probability) ** -beta
    np.testing.assert_allclose([row["probability"] for row in rows], probability, rtol=1e-9)
    np.testing.assert_allclose([row["weight"] for row in rows], weight / weight.max(), rtol=1e-9)

    updated = np.isin(np.arange(100), at)
    np.testing.assert_array_equal(priorities, np.where(updated, 50 - steps / 4, 1 + steps))


def test_the_stub_client_says_why_it_cannot_draw(serve, run_stub_client):
    done = run_stub_client(serve(min_size=1000).address)
    assert done.returncode == 1
    assert "holds 100 items, which is below its min_size" in done.stderr
