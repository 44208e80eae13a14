"""The index of a snapshot's folder, which a client writes and a server reads.

A snapshot's files never change, and have names that no other snapshot's have. The index gives each
one its path, as in a data directory. So to replace the index replaces the whole snapshot.
"""

import json
import re
import zlib
from typing import NamedTuple

from apex_replay_core import VERSION
from apex_replay_core.errors import InvalidInput
from apex_replay_core.file_system import UNFINISHED_SUFFIX, BasicFolder

INDEX = "apex-replay-snapshot.json"
LOCK = "apex-replay-snapshot.lock"

_FORMAT = 3
_DATA_FILE = re.compile(r"snapshot-[0-9a-f]{16}-[0-9]{1,9}")


class IndexedFile(NamedTuple):
    name: str
    size_bytes: int


Index = dict[str, IndexedFile]  # by path


class DamagedIndex(InvalidInput):
    """The index is not as it was written."""


def data_file_name(snapshot_id: str, number: int) -> str:
    return f"snapshot-{snapshot_id}-{number}"


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name))


def is_snapshot_file(name: str) -> bool:
    """Whether only a snapshot, finished or not, would have a file of this name."""
    return name in (INDEX, INDEX + UNFINISHED_SUFFIX, LOCK) or is_data_file(name)


def json_checksum(content: dict[str, object]) -> int:
    """Every format keeps this rule, so that a newer format can be told from a flipped bit."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def checksummed_json(content: dict[str, object]) -> bytes:
    return json.dumps({**content, "checksum": json_checksum(content)}).encode() + b"\n"


def serialized(index: Index) -> bytes:
    return checksummed_json({"format": _FORMAT, "files": index})


def read(folder: BasicFolder) -> Index:
    """Raises FileNotFoundError if the folder has no index."""
    path = folder.path / INDEX
    with folder.open(INDEX) as file:
        data = file.read()
    try:
        content = json.loads(data)
        is_sound = content.pop("checksum") == json_checksum(content)
        is_known = content["format"] == _FORMAT
        files = content["files"] if is_known else {}
        index = {key: IndexedFile(name, int(size)) for key, (name, size) in files.items()}
        is_sound &= all(is_data_file(file.name) for file in index.values())
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        is_sound = False
    if not is_sound:
        raise DamagedIndex(f"{path} is damaged, so the snapshot cannot be read; use another copy")
    if not is_known:
        raise InvalidInput(
            f"{path} has format {content['format']!r:.20}, but apex-replay {VERSION} reads only up "
            f"to format {_FORMAT}; upgrade it"
        )
    return index
