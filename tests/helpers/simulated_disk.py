"""A disk in memory that can say, at any moment, what a kill or a loss of power would leave.

It promises no more than POSIX does. After a loss of power a file has what was synced, any of the
sectors written since, and any length that it has had since; a folder has the names that were
synced, and any of the changes since, each whole or not at all.
"""

import errno
import io
from pathlib import PurePosixPath

SECTOR = 512


class File:
    def __init__(self, data=b""):
        self.synced = self.data = data
        self.versions = []  # since the last sync

    def set(self, data):
        self.data = data
        self.versions.append(data)

    def left(self, rng):
        if rng is None or not self.versions:
            return File(self.data) if rng else self.copy()
        choices = [self.synced, *self.versions]
        size = len(rng.choice(choices))
        sectors = (
            (self.data if rng.random() < 0.7 else rng.choice(choices))[at : at + SECTOR]
            for at in range(0, size, SECTOR)
        )
        return File(b"".join(sector.ljust(SECTOR, b"\0") for sector in sectors)[:size])

    def copy(self):
        file = File(self.synced)
        file.data, file.versions = self.data, list(self.versions)
        return file

    def size(self):
        return len(self.data)


class Directory:
    def __init__(self):
        self.entries, self.synced, self.changes = {}, {}, []

    def change(self, changes):
        self.entries = _applied(self.entries, changes)
        self.changes.append(changes)

    def left(self, rng):
        """After a loss of power; or with no `rng`, after a kill, which forgets nothing."""
        after, copies = Directory(), {}

        def copied(entries):
            for node in entries.values():
                if node and id(node) not in copies:
                    copies[id(node)] = node.left(rng)
            return {name: node and copies[id(node)] for name, node in entries.items()}

        if rng is None:
            after.entries, after.synced = copied(self.entries), copied(self.synced)
            after.changes = [copied(changes) for changes in self.changes]
            return after
        entries = self.synced
        for changes in self.changes:
            entries = _applied(entries, changes) if rng.random() < 0.6 else entries
        after.entries = after.synced = copied(entries)
        return after

    def size(self):
        return sum(node.size() for node in self.entries.values())


def _applied(entries, changes):
    return {name: node for name, node in (entries | changes).items() if node}


class Disk:
    def __init__(self, root=None, boot_id=1):
        self.root, self.boot_id = root or Directory(), boot_id
        self.on_step = lambda what: None  # called before every change and sync, and within writes
        self.is_full, self.frees_reserve = False, True
        self.failing_syncs = False

    def killed(self):
        return Disk(self.root.left(None), self.boot_id)

    def unpowered(self, rng):
        return Disk(self.root.left(rng), self.boot_id + 1)

    def folder(self):
        return SimulatedFolder(self, self.root, PurePosixPath("/data"))


class SimulatedFolder:
    """Stands in for storage.folder.Folder."""

    def __init__(self, disk, directory, path):
        self._disk, self.directory, self.path = disk, directory, path

    def read_ahead(self, name):
        pass

    def path_of(self, name):
        return self.path / name

    def _node(self, name):
        if name not in self.directory.entries:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
        return self.directory.entries[name]

    def child(self, name):
        return SimulatedFolder(self._disk, self._node(name), self.path / name)

    def names(self):
        return sorted(self.directory.entries)

    def has_folder(self, name):
        return isinstance(self.directory.entries.get(name), Directory)

    def free_bytes(self):
        return 2**40  # so that writes meet a full disk unwarned, as when another program fills it

    def open(self, name):
        return io.BytesIO(self._node(name).data)

    def size_bytes(self, name):
        return len(self._node(name).data)

    def read_ranges(self, ranges, buffer, progress):
        rest = buffer.data
        for name, offsets, sizes in ranges:
            for offset, size in zip(offsets, sizes, strict=True):
                if len(part := self._node(name).data[offset : offset + size]) < size:
                    raise EOFError(name)
                rest[:size], rest = part, rest[size:]

    def create(self, name):
        self._disk.on_step("create")
        if name in self.directory.entries:
            self._node(name).set(b"")
        else:
            self.directory.change({name: File()})

    def write(self, name, offset, *pieces):
        file, data = self._node(name), b"".join(pieces)
        self._disk.on_step("write")

        def put(part):
            old = file.data.ljust(offset, b"\0")
            file.set(old[:offset] + part + old[offset + len(part) :])

        if offset + len(data) > len(file.data) or len(data) > SECTOR:
            put(data[: len(data) // 2])
            if self._disk.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            self._disk.on_step("half a write")
        put(data)
        return offset + len(data)

    def truncate(self, name, size):
        self._disk.on_step("truncate")
        self._node(name).set(self._node(name).data[:size])

    def start_sync(self, name, start, stop):
        pass

    def sync_file(self, name):
        self._disk.on_step("sync")
        if self._disk.failing_syncs:
            raise OSError(errno.EIO, "Input/output error")
        file = self._node(name)
        file.synced, file.versions = file.data, []

    def sync_names(self):
        self._disk.on_step("sync")
        self.directory.synced, self.directory.changes = self.directory.entries, []

    def rename(self, name, new_name):
        self._disk.on_step("rename")
        self.directory.change({name: None, new_name: self._node(name)})

    def remove(self, name):
        if name in self.directory.entries:
            self._disk.on_step("remove")
            self._disk.is_full &= not (name == "reserve" and self._disk.frees_reserve)
            self.directory.change({name: None})

    def make_folder(self, name):
        self._disk.on_step("create")
        self.directory.change({name: Directory()})
        return self.child(name)
