"""The manual is true: its code runs, its signatures are the real ones, and its links lead there."""

import dataclasses
import functools
import inspect
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from pages import ADAPTER_PAGES, ADDRESS, PAGES, code, script_of
from support import COMMAND, ROOT, free_port, run_command, running

# The pages whose Python is run elsewhere, since it needs more than this environment has.
ELSEWHERE = {
    "docs/agents.md": "tests/slow/test_frameworks.py",
    "docs/checkpoints.md": "tests/manual/test_checkpoints_page.py",
    "docs/cluster.md": "tests/slow/ray_checks.py",
    "docs/recipes.md": "tests/manual/test_recipes.py",
    "docs/simulators.md": "tests/slow/test_frameworks.py",
    **dict.fromkeys(ADAPTER_PAGES, "tests/adapters/test_pages.py"),
}
REFERENCE = (ROOT / "docs/reference.md").read_text()


def run_script(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_page_with_python_has_a_test():
    for page in PAGES:
        if code(page.read_text(), "python"):
            name = page.relative_to(ROOT).as_posix()
            source = (ROOT / ELSEWHERE.get(name, "tests/manual/test_docs.py")).read_text()
            assert re.search(re.escape(f'"{name}"'), source), name


def test_the_readme(serve):
    script = script_of("README.md", serve(shards=2, min_size="1k").address)
    script += "print(ar.Client(replay).info().size, ar.Client(replay).info().sampled >= 128_000)"
    moved, changes = re.subn(r"replay = Local.*: (replay = )", r"\1", script)
    printed = "(256, 4) (256,)\n2000 True\n"
    assert (changes, run_script(script), run_script(moved)) == (1, printed, printed)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["Local", pytest.param("service", marks=pytest.mark.slow)])
def test_the_guide(place):
    script = script_of("docs/guide.md")
    if place == "service":
        served = r"\1 = (\1_server := Server(port=0, \2)).address"
        script, changes = re.subn(r"(\w+) = Local\((.*)\)", served, script)
        script = script.replace("import Local", "import Server")
        assert changes == 2
    sizes = "print(*(ar.Client(replay, table=t).info().size for t in ('replay', 'sequences')))"
    *_, other, last = run_script(script + sizes).rsplit("\n", 3)[:-1]
    transitions, sequences = map(int, last.split())
    assert other.endswith("} 9")
    assert 1200 < transitions < 1300  # of 500 + 800 rows, those that only reset give none
    assert 500 / 40 <= sequences < 100


@pytest.mark.slow
def test_the_page_on_many_processes(tmp_path):
    file = tmp_path / "train.py"  # spawned processes import it
    file.write_text(script_of("docs/processes.md"))
    done = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, "4000\n"), done.stderr


def test_a_priority_of_0_becomes_epsilon():
    assert "a priority of 0 becomes `epsilon`" in REFERENCE
    with Local(epsilon=0.25) as replay, ar.Client(replay) as client:
        client.insert({"id": [0]}, priorities=0)
        assert client.sample(1).priority.tolist() == [0.25]


def test_the_pages_on_data_and_on_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = "print(next(ar.Client(replay, table='steps').scan()).data['obs']['nodes'].lengths)\n"
    assert run_script(
        script_of("docs/data.md") + steps + script_of("docs/tables.md")
    ).splitlines() == [
        "object (8, 6) int32",
        "[1 2 3 4]",
        "2 2 (dtype('int64'), ()) proportional",
        "['replay'] 4",
    ]


@pytest.mark.slow
def test_the_pages_on_writing_back_and_on_choosing():
    script = script_of("docs/write_back.md") + script_of("docs/choosing.md")
    assert run_script(script).splitlines() == [
        "100",
        "1.0",
        "[83 88 93 98]",
        "[1 1 1 1]",
        "[2 2 2 2]",
        "0 4",
        "[0 2 4]",
        "[0 4 2] [5 3 1]",
        "100 100",
        "[100 101 102]",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["Local", "service"])
def test_the_page_on_robots(place):
    script = script_of("docs/robots.md")
    if place == "service":
        script = script.replace("import Local", "import Server")
        served = r"server = Server(port=0, \1)\nreplay = server.address"
        script = re.sub(r"replay = Local\((.*)\)", served, script)
    # The demonstration, and two interventions of 10 steps that are episodes of their own.
    script += "print((demos := ar.Client(replay, table='demos').info()).size, demos.episodes)"
    assert run_script(script).splitlines() == ["0", "(64, 3, 32, 32) float32 32", "70 3"]


@pytest.mark.slow
def test_the_page_on_growing():
    cold, configured = run_script(script_of("docs/growing.md")).splitlines()
    np.testing.assert_allclose([*map(float, cold.split())], [1000, 0.9], atol=0.05)
    assert configured == "['demos', 'replay'] 4000000"


@pytest.mark.slow
def test_the_page_on_windows():
    *shapes, hindsight, streams, around = run_script(script_of("docs/windows.md")).splitlines()
    assert shapes == ["(16, 11, 4) (16, 10) True", "(64, 2, 4) (64, 10)", "(2, 3) (6, 3)", "3"]
    assert (streams, around) == ("(16, 64, 64, 64, 3)", "(4, 6, 4)")
    np.testing.assert_allclose([*map(float, hindsight.split())], [0.8, 0], atol=0.1)


@pytest.mark.slow
def test_the_settings_that_stand_in_for_the_peers():
    first, second = script_of("docs/moving.md").rsplit("replay = ", 1)
    draw = """
ar.Client(replay).insert({"id": [0, 1]}, [1, 32])
batch = learner.sample()
print(batch.weight[batch.id == 1][0])
"""
    weights = run_script(f"{first}replay = server.address{draw}replay = {second}{draw}").split()
    # Masses of 1 and 32 ** 0.6 = 8, under a beta of 0.4.
    np.testing.assert_allclose([*map(float, weights)], 8**-0.4, rtol=1e-4)


@pytest.fixture
def folder(tmp_path, monkeypatch, pems):
    """The working folder, with the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text("correct horse battery\n")
    for name, part in {"replay.pem": "cert", "authority.pem": "cert", "replay.key": "key"}.items():
        shutil.copy(pems["server"][part], name)
    return tmp_path


@pytest.mark.slow
def test_the_way_in_with_a_token_and_tls(serve, folder):
    address = serve(token_file="token", tls_cert="replay.pem", tls_key="replay.key").address
    assert run_script(script_of("docs/operations.md", address)) == "0\n"


def commands_on(page):
    lines = code(page.read_text(), "sh").splitlines()
    return [line.removeprefix("apex-replay ") for line in lines if line.startswith("apex-replay ")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(commands_on, PAGES)], ids=lambda page: page.name)
def test_the_commands(page, serve, folder):
    """On loopback and free ports, but otherwise as they stand."""
    address, ids = serve(shards=2, tables={"replay": {}, "demos": {}}).address, np.arange(77)
    with ar.Client(address) as client:
        client.insert({"id": ids})
    time = np.concatenate([np.arange(length) for length in (5, 9, 14, 20, 29)])
    done = np.roll(time, -1) == 0
    np.savez("demos.npz", obs=time, action=ids, reward=ids, next_obs=time + 1, done=done)
    for line in commands_on(page):
        port = free_port()
        peers = f"127.0.0.1:{port},127.0.0.1:{free_port()} --port {port}"
        line = re.sub(r"a:50051\S*", peers, line).replace("0.0.0.0", "127.0.0.1")
        line = re.sub(ADDRESS, address, line).replace("8080", "0")
        line = line.replace("--rendezvous", "--host 127.0.0.1 --rendezvous")
        words = shlex.split(line, comments=True)
        if words[0] == "serve":
            with running([*COMMAND, "serve", "--port", 0, *words[1:]]) as service:
                assert service.stdout.readline().startswith("listening on"), service.stderr.read()
                service.terminate()
                assert service.wait(30) == 0
        elif "--watch" in words:
            with running([*COMMAND, *words]) as watcher:
                assert any("77" in shown for shown in watcher.stdout)
        else:
            ended = run_command(*words)
            assert ended.returncode == 0, ended.stderr
            assert "77" in ended.stdout or words[0] == "snapshot"  # the verify after it counts


def test_the_reference_has_every_public_name_with_its_signature():
    shown = dict(re.findall(r"^\| `([A-Za-z_.]+)(\(.*?\))?` \|", REFERENCE, re.MULTILINE))
    for name in set(ar.__all__) - {"__version__", "ReplayError"}:
        assert name in shown
        kind = getattr(ar, name)
        if dataclasses.is_dataclass(kind):
            for field in dataclasses.fields(kind):
                assert re.search(rf"[`( ]{field.name}[`,=)]", REFERENCE)
    for kind in (ar.Actor, ar.Learner, ar.Client, ar.Batch, ar.Params):
        members = (n for n, m in inspect.getmembers(kind) if not inspect.ismemberdescriptor(m))
        for member in {name for name in members if not name.startswith("_")} - {"close"}:
            assert f"{kind.__name__}.{member}" in shown
    for name, arguments in shown.items():
        if arguments and name.split(".")[0] in ar.__all__:
            assert arguments == signature_of(functools.reduce(getattr, name.split("."), ar)), name


def signature_of(function):
    """With no annotations, and none of the keywords that every client has."""
    parameters = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in parameters.parameters.items()
        if name not in ("self", "table", "token", "tls", "timeout")
    ]
    return str(inspect.Signature(bare))


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()})" not in readme
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings}
