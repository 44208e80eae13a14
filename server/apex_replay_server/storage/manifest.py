"""A shard's manifest: the format of its folder, and the tables in it."""

import json
import zlib
from collections.abc import Iterable

from apex_replay_proto import VERSION
from apex_replay_proto.errors import InvalidInput
from apex_replay_server.storage import files
from apex_replay_server.storage.files import Damage
from apex_replay_server.storage.folder import Folder

FORMAT = 1
NAME = "manifest.json"
_MAX_BYTES = 1 << 20


def write(folder: Folder, tables: Iterable[str]) -> None:
    files.replace(folder, NAME, [json.dumps(_manifest(sorted(tables))).encode() + b"\n"])


def read(folder: Folder) -> list[str] | Damage:
    """The tables' names. A newer format is an error, since nothing can be salvaged from it."""
    path = folder.path / NAME
    try:
        with folder.open(NAME) as file:
            data = file.read(_MAX_BYTES)
        found = json.loads(data)
    except FileNotFoundError:
        return Damage(path, "is missing")
    except (ValueError, RecursionError):
        return Damage(path, "is not JSON" if data else "is empty")
    found = found if isinstance(found, dict) else {}
    if isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise InvalidInput(
            f"{path} has format {found['format']}, but apex-replay {VERSION} reads only up to "
            f"format {FORMAT}; upgrade it"
        )
    tables = found.get("tables")
    if not isinstance(tables, list) or found != _manifest(list(map(str, tables))):
        return Damage(path, "fails its checksum")
    return tables


def _manifest(tables: list[str]) -> dict[str, object]:
    checksum = zlib.crc32(",".join(tables).encode(errors="replace"))
    return {"format": FORMAT, "tables": tables, "checksum": checksum}
