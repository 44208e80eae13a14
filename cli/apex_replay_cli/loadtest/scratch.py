"""The folder of the files that the load test's processes share."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

# In a container with a read-only root, this is often the only folder that can be written.
_SHARED_MEMORY = "/dev/shm"
_ADVICE = "Set TMPDIR to a folder with 100 MB free; with Docker, add --tmpfs /tmp."


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A new folder in the temporary directory, or failing that in shared memory."""
    for parent in (None, _SHARED_MEMORY):
        try:
            # Windows does not remove a file that is still mapped, as it is during an error.
            made = tempfile.TemporaryDirectory(
                prefix="apex-replay-", dir=parent, ignore_cleanup_errors=True
            )
        except OSError:
            continue
        with made as path:
            yield Path(path)
        return
    raise click.ClickException(f"the load test finds no temporary directory to write in. {_ADVICE}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Ends the command with the way out if the folder is full."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or f"it is full ({error})"  # NumPy reports a short write so
        raise click.ClickException(f"cannot write in {path.parent}: {reason}. {_ADVICE}") from None
