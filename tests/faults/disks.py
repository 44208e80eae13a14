"""A shard's own file system, which can be filled or stalled. It needs a mount namespace."""

import contextlib
import fcntl
import shutil
import signal
import subprocess

_ROOM = "size=2g"


class Disk:
    def __init__(self, path):
        self.path, self._leases = path, contextlib.ExitStack()
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", _ROOM, "tmpfs", path], check=True)

    def set_full(self, is_full):
        while True:  # a size below what has been written meanwhile is refused
            size = f"size={shutil.disk_usage(self.path).used}" if is_full else _ROOM
            command = ["mount", "--options-mode", "ignore", "-o", f"remount,{size}", self.path]
            if not subprocess.run(command, capture_output=True, check=not is_full).returncode:
                return

    def set_stalled(self, is_stalled):
        """While it has a lease on a file, the kernel blocks whoever opens that."""
        self._leases.close()
        for path in (
            filter(lambda path: path.is_file(), self.path.glob("*/table-*/*")) if is_stalled else ()
        ):
            with contextlib.suppress(FileNotFoundError, BlockingIOError):  # it has gone, or is open
                file = self._leases.enter_context(path.open("rb"))
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which, unlike SIGIO, is ignored
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
