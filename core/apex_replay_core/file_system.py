"""Calls on files that differ between systems, for the data directory, snapshots and exports."""

import contextlib
import errno
import os
import sys
from pathlib import Path

NEW_PREFIX = "new-"  # before the name of a folder or file that is not whole yet
# How file systems such as CIFS and VirtualBox's shares say that they sync only files.
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def sync_file(path: Path) -> None:
    """Makes the file's bytes outlast a loss of power."""
    with open(path, "r+b", buffering=0) as file:
        _sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Makes the names in the folder outlast a loss of power, where the system can."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDERS:
            raise
    finally:
        os.close(descriptor)


def try_to_set_group(path: Path, group: int) -> bool:
    """False if this user is not in that group. Its rights must then not go to another group."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # a network share
                raise
    os.fsync(descriptor)
