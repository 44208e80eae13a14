"""A lock on a file, which keeps two processes out of one folder."""

import contextlib
import errno
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from apex_replay_core.errors import Unavailable


@contextlib.contextmanager
def locked(path: Path, wait_s: float, holder: str, advice: str) -> Iterator[None]:
    """The lock goes with the process, however that ends, if the file system has flock.

    If it has not, the lock is a marker file, which a killed process leaves behind. For the error,
    `holder` says who else takes this lock, and `advice` what to do about that.
    """
    folder = path.parent
    fault = _flock_fault(folder)
    # No marker stands in here: the fault may pass, and another machine may hold the real lock.
    if fault == errno.ENOLCK:
        raise Unavailable(
            f"cannot lock {path}: no locks are available. On NFS, start the lock service "
            "(rpc.statd) or mount with version 4; or else use a directory on another disk."
        )
    has_flock = fault not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
    lock = (filelock.FileLock if has_flock else filelock.SoftFileLock)(path, thread_local=False)
    try:
        lock.acquire(timeout=wait_s)
    except filelock.Timeout:
        if has_flock:
            raise Unavailable(f"{folder} is in use by {holder}. {advice}") from None
        raise Unavailable(
            f"{folder} is marked as in use, by {holder}, or by one that was killed: its file "
            "system has no flock, which would tell. If no service or program is using it, "
            f"delete {path} and start again. On Lustre, the mount option flock avoids this."
        ) from None
    try:
        yield
    finally:
        lock.release()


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
