"""Gives a copy of a data directory the permissions of the original."""

import contextlib
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from apex_replay_core import snapshot_index
from apex_replay_core.file_system import try_to_set_group
from apex_replay_server.storage.locking import LOCK


@contextlib.contextmanager
def kept(old: Path, new: Path, new_shards: Sequence[Path]) -> Iterator[None]:
    """Keeps the empty `new_shards` private while the block fills them, and then opens them up.

    They stay private if `new` itself cannot be closed as far as `old` is, such as a mount point
    that belongs to someone else.
    """
    for shard in new_shards:
        with contextlib.suppress(OSError):  # some file systems have no modes
            shard.chmod(stat.S_IRWXU)
    is_closed = _make_like([old], [new], stat.S_IRWXU)
    yield
    if is_closed:
        old_folders, old_files = _shard_contents(old)
        new_folders, new_files = _shard_contents(new)
        if _make_like(old_files, new_files, stat.S_IRUSR | stat.S_IWUSR):
            _make_like(old_folders, new_folders, stat.S_IRWXU)


def _shard_contents(root: Path) -> tuple[list[Path], list[Path]]:
    """The folders and the files that belong to the shards."""
    if (root / snapshot_index.INDEX).exists():
        return [root], [path for path in root.iterdir() if snapshot_index.is_data_file(path.name)]
    paths = [*root.glob("*shard-*"), *root.glob("shard-*/**/*")]
    # filelock chooses the mode of a lock, which holds nothing.
    files = [path for path in paths if path.is_file() and path.name != LOCK]
    return [path for path in paths if path.is_dir()], files


def _make_like(models: Sequence[Path], paths: Sequence[Path], owner_bits: int) -> bool:
    """Allows others only what every model allows them. Returns False if it cannot."""
    try:
        found = [model.stat() for model in models]
        mode = stat.S_ISGID | stat.S_IRWXG | stat.S_IRWXO
        for model in found:
            mode &= model.st_mode
        groups = {model.st_gid for model in found}
        for path in paths:
            path.chmod(owner_bits)
            has_group = len(groups) == 1 and try_to_set_group(path, *groups)
            path.chmod(owner_bits | (mode if has_group else mode & stat.S_IRWXO))
    except OSError:
        return False
    return True
