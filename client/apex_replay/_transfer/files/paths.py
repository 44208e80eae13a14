"""Which files an import reads, and in which order."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from apex_replay._transfer.files import foreign
from apex_replay._transfer.files.formats import FORMATS, naming
from apex_replay_core.errors import InvalidInput

# The name of a group within a file that holds one episode, as demo_0 does.
EPISODE_GROUP = re.compile(r"(demo|episode|ep|traj|trajectory|rollout)[_-]?[0-9]+", re.IGNORECASE)
_LEROBOT_INFO = "meta/info.json"


def files_in(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    if not paths:
        raise InvalidInput("there is no file to import")
    for path in paths:
        with naming(path):
            found = _in_folder(path) if path.is_dir() else [path]
        for file in found:
            if (real_path := os.path.realpath(file)) in files:
                raise InvalidInput(f"{file} is given twice, which would double its items")
            files[real_path] = file
    return list(files.values())


def videos_in(paths: Iterable[Path]) -> list[str]:
    """The cameras that LeRobot datasets among these paths keep in video files."""
    cameras: list[str] = []
    for info in filter(Path.is_file, (path / _LEROBOT_INFO for path in paths)):
        with naming(info):
            try:
                features = json.loads(info.read_bytes()).get("features", {})
                cameras += [name for name, each in features.items() if each["dtype"] == "video"]
            except (ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
                raise InvalidInput(f"it does not describe a LeRobot dataset ({error!r})") from None
    return cameras


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts episode_2 before episode_10."""
    parts = re.split(r"([0-9]{1,20})", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _in_folder(folder: Path) -> list[Path]:
    """Its files of one format: the first of FORMATS that it has any of."""
    is_lerobot = (folder / _LEROBOT_INFO).is_file()
    entries = folder.glob("data/**/*.parquet") if is_lerobot else folder.iterdir()
    # Hidden files are left out, since macOS puts a ._NAME.npz beside each file on some disks.
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    for kind in FORMATS:
        if files := [entry for entry in visible if entry.suffix.lower() in kind.suffixes]:
            return sorted(files, key=lambda file: natural_order(str(file.with_suffix(""))))
    if (folder / ".zgroup").exists() or (folder / "zarr.json").exists():
        raise InvalidInput(foreign.ZARR)
    raise InvalidInput(
        "the folder has no .npz, HDF5 or Parquet files, and folders within it are not searched"
    )
