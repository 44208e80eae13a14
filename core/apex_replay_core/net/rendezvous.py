"""A rendezvous: a folder in which a service says where it listens. Its address is "file:DIR".

Each `serve` writes one announcement, under a random name of its own, and only ever by a rename. So
the folder needs no lock, and nothing in it goes by a clock. A file proves nothing, since a killed
`serve` leaves its own behind: every call names the announcement, and only its shards accept that.
"""

import dataclasses
import json
import math
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from apex_replay_core import limits, text_files
from apex_replay_core.errors import AccessDenied, InvalidInput, Unavailable
from apex_replay_core.net.address import Address, Place

SCHEME = "file:"
_NAME = re.compile(r"serve-[0-9a-f]{16}\.json")
_MAX_FILE_BYTES = 1 << 16
# Hundreds of clients may be waiting at once, on one file server.
_LOOK_EVERY_S = 0.2


@dataclass(frozen=True)
class Announcement:
    """What one `serve` says of itself."""

    id: str  # 16 hexadecimal digits
    job: str  # the scheduler's name for this run of its job, or empty
    shard_count: int  # of the whole service
    first_shard: int
    shards: int  # its own, on consecutive ports
    host: str
    presence_port: int  # where it tells its id for as long as it lives
    port: int = 0  # of its first shard; 0 while that starts
    token: str = field(default="", repr=False)

    @property
    def file_name(self) -> str:
        return f"serve-{self.id}.json"

    @property
    def indices(self) -> range:
        return range(self.first_shard, self.first_shard + self.shards)

    def excludes(self, other: "Announcement") -> bool:
        """Whether the two cannot be parts of one service."""
        is_alike = (self.job, self.shard_count) == (other.job, other.shard_count)
        return not is_alike or not set(self.indices).isdisjoint(other.indices)

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=2).encode() + b"\n"


def _decode(name: str, data: bytes) -> Announcement | None:
    """None for a damaged file, as a loss of power may leave. Later releases may add fields."""
    fields = dataclasses.fields(Announcement)
    try:
        values = json.loads(data)
        found = Announcement(*(values[each.name] for each in fields))
    except (ValueError, KeyError, TypeError):
        return None
    if any(type(getattr(found, each.name)) is not each.type for each in fields):
        return None
    fits = 0 <= found.first_shard < found.indices.stop <= found.shard_count <= limits.SHARDS
    has_ports = 0 < found.presence_port < 65536 and 0 <= found.port <= 65536 - found.shards
    return found if fits and has_ports and found.file_name == name else None


def folder_in(address: object) -> Path | None:
    """The absolute path that a "file:DIR" address names, or None for any other address."""
    if isinstance(address, list | tuple) and len(address) == 1:
        (address,) = address
    if not isinstance(address, str) or not address.lstrip().lower().startswith(SCHEME):
        return None
    path = address.strip()[len(SCHEME) :]
    if not path:
        raise InvalidInput(f"address {address!r} must name the folder of the service's rendezvous")
    if mistake := text_files.escape_in(path):
        raise InvalidInput(f"address {mistake}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _announced(places: list[Place | None], index: int) -> Place:
    if index < len(places) and (place := places[index]):
        return place
    raise Unavailable(f"shard {index} of {len(places)} has not announced itself")


class Rendezvous:
    """Reads the folder. Any thread may use it with no lock, as its values are only replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._final: dict[str, Announcement] = {}  # by name; those with a port never change
        self._looked_at = -math.inf

    def __str__(self) -> str:
        return f"{SCHEME}{self.path}"

    def announcements(self) -> list[Announcement]:
        """As the folder is now. It includes those of services that are still starting."""
        try:
            names = sorted(filter(_NAME.fullmatch, os.listdir(self.path)))
            found = list(filter(None, map(self._read, names)))
        except FileNotFoundError:
            found = []
        except NotADirectoryError:
            raise InvalidInput(f"the rendezvous {self.path} must be a folder, not a file") from None
        except PermissionError as error:
            raise AccessDenied(
                f"cannot read {error.filename}. A rendezvous is only for the user who started its "
                "service; run as that user, or give your own service another folder."
            ) from None
        except OSError as error:
            raise Unavailable(f"cannot read the rendezvous {self.path}: {error.strerror}") from None
        self._final = {each.file_name: each for each in found if each.port}
        self._looked_at = time.monotonic()
        return found

    def places(self) -> list[Place | None]:
        """By shard, with None for one that is not announced. Raises Unavailable if none is."""
        if time.monotonic() > self._looked_at + _LOOK_EVERY_S:
            self.announcements()
        if not (found := list(self._final.values())):
            raise Unavailable("no service has announced itself there")
        places: list[Place | None] = [None] * found[0].shard_count
        for each in found:
            is_alike = (each.job, each.shard_count) == (found[0].job, len(places))
            if not is_alike or any(places[index] for index in each.indices):
                raise Unavailable("it has the announcements of more than one service")
            for port, index in enumerate(each.indices, each.port):
                places[index] = Place(Address(each.host, port), each.id, index, each.token or None)
        return places

    def place_of(self, index: int) -> Place:
        """Raises Unavailable if that shard is not announced."""
        return _announced(self.places(), index)

    def all_places(self) -> list[Place]:
        """Raises Unavailable unless every shard is announced."""
        places = self.places()
        return [_announced(places, index) for index in range(len(places))]

    def _read(self, name: str) -> Announcement | None:
        if known := self._final.get(name):
            return known
        try:
            with open(self.path / name, "rb") as file:
                return _decode(name, file.read(_MAX_FILE_BYTES))
        except FileNotFoundError:  # it has just been withdrawn
            return None
