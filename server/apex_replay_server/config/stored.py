"""The table options that a data directory or a snapshot has stored."""

import contextlib
from pathlib import Path
from typing import Any

from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.config.settings import TableSettings
from apex_replay_server.storage import directory, snapshot_folder
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.table_files import stored_head

# A message does not list a field that is 0, and these have another default.
_OMITTED_IF_ZERO = ("trim_every", "alpha", "epsilon", "min_size")
# The defaults of these follow from other options.
_DERIVED = ("hard_capacity", "ratio_tolerance")


def read(path: Path, shard_index: int = 0) -> dict[str, dict[str, Any]]:
    """For each stored table, the options that were set when it last ran.

    They come from this shard's folder, or from another's if this one has no sound head. What cannot
    be read is passed over here, since opening the directory names it.
    """
    found: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(OSError, InvalidInput):
        root = snapshot_folder.for_reading(path)
        shards = sorted(directory.shards_in(root), key=lambda shard: shard[0] != shard_index)
        for index, count in shards:
            with contextlib.suppress(OSError):
                found = _of_shard(root.child(directory.shard_name(index, count)), index) | found
    return found


def _of_shard(shard: Folder, index: int) -> dict[str, dict[str, Any]]:
    found = {}
    for table in sorted(directory.table_names(shard)):
        folder = shard.child(directory.TABLE_PREFIX + table)
        if (head := stored_head(folder, index)) is not None:
            found[table] = _chosen_in(head)
    return found


def _chosen_in(head: Head) -> dict[str, Any]:
    if not head.HasField("chosen"):
        return _unlike_defaults(head)
    fields = head.settings.DESCRIPTOR.fields
    names = [field.name for field in fields if field.number in head.chosen.settings]
    options = {name: getattr(head.settings, name) for name in names}
    if "writable" in options:
        options["writable"] = list(head.settings.writable)
    if head.chosen.max_bytes:
        options["max_bytes"] = head.chosen.max_bytes
    return options


def _unlike_defaults(head: Head) -> dict[str, Any]:
    """Releases 0.1 and 0.2 stored each option's value, but not whether the user had set it."""
    values: dict[str, Any] = dict.fromkeys(_OMITTED_IF_ZERO, 0)
    values |= {field.name: value for field, value in head.settings.ListFields()}
    plain = TableSettings.model_validate({}).resolved()
    options = {
        name: value
        for name, value in values.items()
        if value != plain.get(name) and name not in _DERIVED
    }
    defaults = TableSettings.model_construct(**options).resolved()
    for name in _DERIVED:
        if values.get(name) != defaults.get(name):
            options[name] = values.get(name)
    return options
