"""The lock that keeps two processes out of one shard's folder."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from apex_replay_core import file_lock

LOCK = "lock"
# A shard whose parent was killed takes a moment to notice, and to save.
_LOCK_WAIT_S = 3.0


def locked(shard: Path) -> contextlib.AbstractContextManager[None]:
    return file_lock.locked(
        shard / LOCK,
        _LOCK_WAIT_S,
        holder="a running service or an open Local",
        advice="Close that one, or use another directory; `apex-replay snapshot` copies a running "
        "service's data.",
    )


@contextlib.contextmanager
def locked_for_reading(shard: Path) -> Iterator[None]:
    """Makes no lock where no service has ever run, and needs none on a disk that is read-only."""
    with contextlib.ExitStack() as stack:
        try:
            if (shard / LOCK).exists():
                stack.enter_context(locked(shard))
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):
                raise
        yield
