"""The names of fields that a Batch's own attributes would hide."""

from collections.abc import Collection

from apex_replay_core.errors import InvalidInput

BATCH_ARRAYS = ("key", "weight", "probability", "priority")
BATCH_NAMES = (*BATCH_ARRAYS, "data")
RESERVED_NAMES = (*BATCH_NAMES, "apply", "pin_memory", "to")


def check_not_hidden(names: Collection[str | int]) -> None:
    """Refuses a table's first items if any of their top-level `names` is reserved."""
    for name in names:
        if name in RESERVED_NAMES:
            raise InvalidInput(
                f"the items have a field {name!r}, but batch.{name} is the batch's own, and would "
                f"not give your values. Store them under another name, such as 'item_{name}', or "
                f"inside a dict. The reserved names are {', '.join(RESERVED_NAMES)}."
            )
