"""A shard's manifest: the format of its folder, whose it is, and the tables in it."""

import json
import zlib
from typing import NamedTuple

from apex_replay_proto import VERSION
from apex_replay_proto.errors import InvalidInput
from apex_replay_server.storage import files
from apex_replay_server.storage.files import Damage
from apex_replay_server.storage.folder import Folder

FORMAT = 1
NAME = "manifest.json"
_MAX_BYTES = 1 << 20


class Manifest(NamedTuple):
    service: str  # alike in the shards that were made together; empty for one made alone
    tables: list[str]


def write(folder: Folder, manifest: Manifest) -> None:
    content = {"format": FORMAT, **manifest._asdict()}
    text = json.dumps({**content, "checksum": checksum(content)})
    files.replace(folder, NAME, [text.encode() + b"\n"])


def read(folder: Folder) -> Manifest | Damage:
    """A newer format is an error, since nothing can be salvaged from it."""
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
    version, service, tables = (found.get(name) for name in ("format", *Manifest._fields))
    if found.pop("checksum", None) != checksum(found):
        claim = "" if version == FORMAT else f", and says format {version!r:.20} for {FORMAT}"
        return Damage(path, f"fails its checksum{claim}")
    if version != FORMAT:
        raise InvalidInput(
            f"{path} has format {version!r:.20}, but apex-replay {VERSION} reads only up to "
            f"format {FORMAT}; upgrade it"
        )
    if not isinstance(service, str) or not isinstance(tables, list):
        return Damage(path, "lacks its service or its tables")
    return Manifest(service, list(map(str, tables)))


def checksum(content: dict[str, object]) -> int:
    """Every format keeps this rule, so that a newer one can be told from a flipped bit."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
