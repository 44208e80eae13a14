"""The C kernels, built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import re
import sys

import pytest

from building import copy_sources, need, run
from support import missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# Newer compilers refuse some of what this one warns of, and an optional build fails silently.
CFLAGS = f"{SANITIZE} -Wall -Werror"
FUZZ_SECONDS = float(os.environ.get("FUZZ_SECONDS", 20))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python on a copy of the sources whose kernels are built with the sanitizers."""
    need("gcc")
    runtime = run("gcc", "-print-file-name=libasan.so")
    if not os.path.isabs(runtime):
        missing("gcc's AddressSanitizer runtime")
    sources = copy_sources(tmp_path_factory.mktemp("sanitized"))
    target, flags = sources / "installed", {"CC": "gcc", "CFLAGS": CFLAGS, "LDFLAGS": SANITIZE}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, sources, env=flags)
    built = list(target.rglob("_native*.so"))
    assert len(built) == 3
    assert all(b"__asan_report" in library.read_bytes() for library in built)
    environment = {
        "PYTHONPATH": str(target),
        "APEX_REPLAY_KERNELS": "c",
        "LD_PRELOAD": f"{runtime} {run('gcc', '-print-file-name=libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python itself frees little at exit
        "PYTHONMALLOC": "malloc",
    }
    return lambda *arguments: run(
        sys.executable, *arguments, env=environment, cwd=sources, timeout_s=FUZZ_SECONDS + 600
    )


def test_fuzzed_blocks_touch_no_memory_but_their_own(sanitized):
    report = sanitized("tests/helpers/fuzzing.py", FUZZ_SECONDS)
    print(report)
    tried, sound = map(int, re.findall(r"\d+", report)[:2])
    assert 0 < sound < tried
    assert "/installed/" in report


def test_the_kernels_own_tests_are_clean(sanitized):
    tests = [
        "tests/server/table/test_tree.py",
        "tests/server/table/test_table.py",
        "tests/core/test_codec.py",
        "tests/client/recording/test_fast_path.py",
        "tests/client/recording/test_many_environments.py",
        "tests/server/table/test_parts.py",
        "tests/server/table/test_episodes.py",
        "tests/server/local/test_local.py",
        "tests/client/windows/test_windows.py",
    ]
    assert " passed" in sanitized("-m", "pytest", "-q", *tests)
