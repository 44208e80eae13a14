"""Puts a checkpoint's steps, which are an export's bytes, into a table."""

import io
import math
import time

import numpy as np

import apex_replay as ar
from apex_replay_adapters import _table

# Another trainer's load counts as over once the table has not grown for this long.
_STILL_S = 3.0
_POLL_S = 0.05


def count_steps(saved: bytes) -> int:
    if not saved:
        return 0
    with np.load(io.BytesIO(saved)) as arrays:
        return len(arrays["priority"])


def restore(client: ar.Client, saved: bytes, was_shared: bool, timeout_s: float | None) -> bool:
    """Fills an empty table. Returns False if a shared table has these steps or later ones.

    A table that has steps is never changed. That is right for one that outlived its trainer, or
    that another trainer is filling from its own checkpoint. Any other is refused.
    """
    steps, info = count_steps(saved), client.info()
    if not info.size and steps > info.options["hard_capacity"]:
        raise ar.InvalidInput(
            f"the buffer has {steps:,} steps, but the table's capacity is {info.capacity:,}; "
            "give the table a larger one"
        )
    # Between trims, a table holds more than its capacity, and so may its checkpoint.
    with _table.as_file(saved) as path:
        if client.import_from(path, if_empty=True, keep_newest=steps > info.capacity):
            return True
    # Trainers save at different times, so their checkpoints of one table differ in size.
    if was_shared and _grows_to(client, min(steps, info.capacity) / 2, timeout_s):
        _table.log.warning(
            "the checkpoint's items are not loaded, since the shared table has items; clear the "
            "table first to go back to these"
        )
        return False
    raise ar.InvalidInput(
        f"the shared table has {client.info().size:,} steps of its own, so the buffer's {steps:,} "
        "cannot be put in their place. Clear the table first; or to have both, keep the buffer "
        "with no address, and copy its steps with client.export_to and import_from"
    )


def _grows_to(client: ar.Client, steps: float, timeout_s: float | None) -> bool:
    started = changed = time.monotonic()
    last_size = 0
    while (size := client.info().size) < steps:
        now = time.monotonic()
        # An empty table that refused the import is claimed by a load that has yet to insert.
        if size != last_size or not size:
            last_size, changed = size, now
        if now - changed > _STILL_S or now - started > (timeout_s or math.inf):
            return False
        time.sleep(_POLL_S)
    return True
