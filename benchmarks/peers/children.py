"""A child process that speaks in lines, and ends when its input does."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_STOP_TIMEOUT_S = 20


@contextlib.contextmanager
def child(
    module: str, *arguments: object, python: str = sys.executable, **options: Any
) -> Iterator[subprocess.Popen]:
    command = [python, "-m", f"{__package__}.{module}", *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
