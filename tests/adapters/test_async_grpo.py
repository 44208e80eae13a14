"""The example of GRPO, which is here because it needs PyTorch."""

import ast
import re
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.slow
def test_it_learns_within_both_bounds():
    script = [sys.executable, ROOT / "examples/async_grpo.py", "--updates=150"]
    done = subprocess.run(script, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    first, *_, last = map(int, re.findall(r"spells (\d+) of 80", done.stdout))
    assert first < 10 < 60 < last
    staleness, uses = map(ast.literal_eval, re.findall(r"\{.*\}", done.stdout))
    assert (max(staleness), max(uses)) == (2, 2)  # so both bounds were at work
    assert sum(staleness.values()) == sum(n * groups for n, groups in uses.items()) == 150 * 16
