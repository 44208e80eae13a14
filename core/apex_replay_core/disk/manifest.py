"""A shard's manifest: the format of its folder, whose it is, and the tables in it.

Format 2 is format 1 and a list of the features that its tables may use. A folder stays at format 1
until one does, so that until then an older release opens it too.
"""

import json
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from apex_replay_core import VERSION, names
from apex_replay_core.disk import files
from apex_replay_core.disk.files import Damage
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import InvalidInput

FORMAT = 2
NAME = "manifest.json"
_MAX_BYTES = 1 << 20


class Manifest(NamedTuple):
    service: str  # alike in the shards that were made together; empty for one made alone
    tables: list[str]
    features: tuple[str, ...] = ()
    # Names the job whose data this is, where `service` does not. A snapshot or a reshard keeps it.
    origin: str = ""

    @property
    def job(self) -> str:
        return self.origin or self.service

    def with_features(self, features: Iterable[str]) -> "Manifest":
        return self._replace(features=tuple(sorted({*self.features, *features})))


def write(folder: Folder, manifest: Manifest) -> None:
    content = {"format": FORMAT if manifest.features else 1, **manifest._asdict()}
    if not manifest.features:
        del content["features"]
    if not manifest.origin:
        del content["origin"]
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
    version, service, tables = (found.get(name) for name in ("format", "service", "tables"))
    features, is_known = found.get("features", []), version in (1, FORMAT)
    if found.pop("checksum", None) != checksum(found):
        claim = "" if is_known else f", and says format {version!r:.20} for {FORMAT}"
        return Damage(path, f"fails its checksum{claim}")
    if not is_known:
        raise InvalidInput(
            f"{path} has format {version!r:.20}, but apex-replay {VERSION} reads only up to "
            f"format {FORMAT}; upgrade it"
        )
    if not isinstance(service, str) or not isinstance(tables, list):
        return Damage(path, "lacks its service or its tables")
    if not isinstance(features, list):
        return Damage(path, "lacks its list of features")
    if unknown := [feature for feature in features if feature not in names.FEATURES]:
        raise InvalidInput(
            f"{path} says that its tables hold {unknown[0]!r:.40}, which apex-replay {VERSION} "
            "cannot read; upgrade it"
        )
    return Manifest(service, list(map(str, tables)), tuple(features), str(found.get("origin", "")))


def checksum(content: dict[str, object]) -> int:
    """Every format keeps this rule, so that a newer one can be told from a flipped bit."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
