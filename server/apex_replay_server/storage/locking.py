"""The lock that keeps two processes out of one shard's folder."""

import contextlib
import errno
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from apex_replay_core.errors import Unavailable

LOCK = "lock"
# A shard whose parent was killed takes a moment to notice, and to save.
_LOCK_WAIT_S = 3.0


@contextlib.contextmanager
def locked(shard: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends, if the file system has flock.

    If it has not, the lock is a marker file, which a killed process leaves behind.
    """
    path, fault = shard / LOCK, _flock_fault(shard)
    # No marker stands in here: the fault may pass, and another machine may hold the real lock.
    if fault == errno.ENOLCK:
        raise Unavailable(
            f"cannot lock {path}: no locks are available. On NFS, start the lock service "
            "(rpc.statd) or mount with version 4; or else use a directory on another disk."
        )
    has_flock = fault not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
    lock = (filelock.FileLock if has_flock else filelock.SoftFileLock)(path, thread_local=False)
    try:
        lock.acquire(timeout=_LOCK_WAIT_S)
    except filelock.Timeout:
        if has_flock:
            raise Unavailable(
                f"{shard} is in use by a running service or an open Local. Close that one, or use "
                "another directory; `apex-replay snapshot` copies a running service's data."
            ) from None
        raise Unavailable(
            f"{shard} is marked as in use, by a service that is running or was killed: its file "
            "system has no flock, which would tell. If no service on any machine is using it, "
            f"delete {path} and start again. On Lustre, the mount option flock avoids this."
        ) from None
    try:
        yield
    finally:
        lock.release()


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


def _flock_fault(folder: Path) -> int | None:
    """The errno of locking a new file here. Some versions of filelock take any for contention."""
    if sys.platform != "win32":
        import fcntl

        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno
    return None
