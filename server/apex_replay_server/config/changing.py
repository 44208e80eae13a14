"""The options that a running service is to have next, and what of those may change at all."""

import math
import re
from collections.abc import Mapping
from typing import Any

from apex_replay_core import names
from apex_replay_core.errors import InvalidInput
from apex_replay_server.config import config_file
from apex_replay_server.config.keywords import TableKeywords
from apex_replay_server.config.memory_limit import shard_memory
from apex_replay_server.config.options import Options, OptionSources, resolve
from apex_replay_server.config.settings import ServiceSettings
from apex_replay_server.config.spelling import option_name

# A lower value of one of these loses something for good.
_LIMITS = (
    "capacity",
    "hard_capacity",
    "max_bytes",
    "max_disk_bytes",
    "priority_clip",
    "trim_every",
    "max_uses",
)
_ENDS_IN_A_NUMBER = re.compile(r"=[ \t]*[+-]?\d[\w.+-]*\Z")


def with_keywords(old: Options, table: str, keywords: Mapping[str, Any]) -> Options:
    """The keywords outrank all that set the table's options so far. None stands for the default."""
    if not names.is_table_name(table):
        raise InvalidInput(
            f"table is {table!r:.80}, but must be 1 to 64 letters, digits, '_', '-' or '.'"
        )
    for spelled in keywords:
        if option_name(spelled) in {*ServiceSettings.model_fields, "config", "tables"}:
            raise InvalidInput(
                f"{spelled} cannot change without a restart; only a table's options can: "
                + ", ".join(TableKeywords.__annotations__)
            )
    return _next(old, old.source.with_configured(table, keywords))


def with_file(old: Options, text: str) -> Options:
    """For the config file's new text. What may be a file that is half written lowers no limit."""
    was = _written(old.source.file_text or "")
    if was and not config_file.parse(text, old.source.file_path):
        raise InvalidInput("it has no options now, so it may be half written")
    new = _next(old, old.source._replace(file_text=text))
    now = _written(text)
    for table in old.tables:
        before = _limits(old, table)
        after = _limits(new, table)
        if not (lower := [name for name in _LIMITS if after[name] < before[name]]):
            continue
        what = f"it would lower the {lower[0]} of table {table!r}, and may be half written"
        for section, option in was - now:
            if section in ("", table) and option in _LIMITS:
                raise InvalidInput(f"{what}, as a line for {option} has gone; write the value")
        if _ENDS_IN_A_NUMBER.search(text):
            raise InvalidInput(f"{what}, as it ends in a number; end that line with a line break")
    # The data directory may hold items of a table that is added, which its limits would drop.
    added = new.tables.keys() - old.tables.keys()
    if added and new.service.data_dir and _ENDS_IN_A_NUMBER.search(text):
        raise InvalidInput(
            f"it adds table {min(added)!r}, and may be half written, as it ends in a number; end "
            "that line with a line break"
        )
    return new


def _next(old: Options, source: OptionSources) -> Options:
    new = resolve(source)._replace(
        neighbours=old.neighbours, shard_memory_bytes=old.shard_memory_bytes
    )
    was = _top_level(old.source.file_text)
    now = _top_level(source.file_text)
    for name in ServiceSettings.model_fields:
        is_other = getattr(old.service, name) != getattr(new.service, name)
        # What a relative path stands for changes with the working folder, though the file does not.
        if is_other and was.get(name) != now.get(name):
            raise InvalidInput(f"{name} cannot change without a restart")
    for name, table in old.tables.items():
        if name not in new.tables:
            raise InvalidInput(
                f"table {name!r} is left out, which takes a restart; to keep it, give it a section "
                f"[tables.{name}]"
            )
        if (table.sampler == names.QUEUE) != (new.tables[name].sampler == names.QUEUE):
            raise InvalidInput(
                f"table {name!r}: the sampler cannot change to or from {names.QUEUE!r}; add "
                "another table"
            )
        if bool(table.max_disk_bytes) != bool(new.tables[name].max_disk_bytes):
            raise InvalidInput(
                f"table {name!r}: max_disk_bytes can be raised or lowered, but to give it or to "
                "take it away takes a restart"
            )
    return new


def _top_level(text: str | None) -> dict[str, Any]:
    """The top-level options of a file that is known to be sound."""
    return {option_name(name): value for name, value in config_file.parse(text or "", "").items()}


def _limits(options: Options, table: str) -> dict[str, float]:
    settings = options.tables[table]
    budget_bytes = shard_memory(options).budget_bytes * settings.sharers(options.service)
    values = settings.resolved() | {"max_bytes": settings.max_bytes or budget_bytes}
    return {name: values.get(name) or math.inf for name in _LIMITS}  # trim_every 0 is never


def _written(text: str) -> set[tuple[str, str]]:
    """Each section and option of a sound file. The top level's section is ""."""
    values = _top_level(text)
    sections = values.pop("tables", {}) | {"": values}
    found = {(name, option_name(each)) for name, own in sections.items() for each in own}
    return found | {(name, "") for name in sections if name}
