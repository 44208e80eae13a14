"""The Python of the manual of 0.2 keeps running. Never edit tests/fixtures/manual-0.2."""

import re
import shutil
import subprocess
import sys

import pytest

from pages import ADAPTER_PAGES, RELEASED, code, script_of

pytestmark = pytest.mark.slow

# A pattern for all that each page prints.
PRINTED = {
    "README.md": r"\(256, 4\) \(256,\)\n",
    "data.md": r"object \(8, 6\) int32\n",
    "growing.md": r"1000 0\.[89]\d*\n\['demos', 'replay'\] 4000000\n",
    "guide.md": r".*\} 9\n",
    "moving.md": "",
    "operations.md": r"0\n",
    "processes.md": r"4000\n",
    "recipes.md": r".*",  # its sections are one script each
    "tables.md": r"2 2 \(dtype\('int64'\), \(\)\) proportional\n\['replay'\] 4\n",
    "windows.md": r"\(16, 11, 4\) \(16, 10\) True\n0\.[78].*\n\(16, 64, 64, 64, 3\)\n",
}
# These need more than this environment has, so the tests of today's pages run them too.
ELSEWHERE = {"agents.md", "cluster.md", *(page.removeprefix("docs/") for page in ADAPTER_PAGES)}


def test_every_page_is_run():
    assert {page.name for page in RELEASED.iterdir()} == {*PRINTED, *ELSEWHERE}


@pytest.mark.parametrize("name", PRINTED)
def test_a_page_runs(name, serve, pems, tmp_path):
    page = RELEASED / name
    scripts = [script_of(page)]
    if name == "operations.md":
        (tmp_path / "token").write_text("correct horse battery\n")
        shutil.copy(pems["server"]["cert"], tmp_path / "authority.pem")
        tls = {"tls_cert": pems["server"]["cert"], "tls_key": pems["server"]["key"]}
        scripts = [script_of(page, serve(token_file=tmp_path / "token", **tls).address)]
    elif name == "recipes.md":
        imports, *sections = re.split(r"^## ", page.read_text(), flags=re.MULTILINE)
        (tmp_path / "replay.toml").write_text(code(page.read_text(), "toml"))
        scripts = [code(imports + section, "python") for section in sections]
    for script in scripts:
        (tmp_path / "page.py").write_text(script)
        done = subprocess.run(
            [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == 0, done.stderr
        assert re.fullmatch(PRINTED[name], done.stdout, re.DOTALL)
