"""Puts a checkpoint's steps, which are an export's bytes, into a table."""

import io

import numpy as np

import apex_replay as ar
from apex_replay_adapters import _table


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
    if was_shared and _table.stands_for_checkpoint(client, steps, timeout_s):
        return False
    raise ar.InvalidInput(
        f"the shared table has {client.info().size:,} steps of its own, so the buffer's {steps:,} "
        "cannot be put in their place. Clear the table first; or to have both, keep the buffer "
        "with no address, and copy its steps with client.export_to and import_from"
    )
