"""Warns of fields that a Batch's own attributes hide."""

from collections.abc import Collection

from apex_replay._inputs.warn_once import Warn

BATCH_NAMES = ("key", "weight", "probability", "priority", "data")


def warn_of_hidden_fields(names: Collection[str | int], warn: Warn) -> None:
    """`names` are those at the top of a table's items."""
    if hidden := [name for name in BATCH_NAMES if name in names]:
        spellings = ", ".join(f'batch.data["{name}"]' for name in hidden)
        warn(
            f"hidden {hidden}",
            f"the items have a field {hidden[0]!r}, but batch.{hidden[0]} and "
            f'batch["{hidden[0]}"] give the batch\'s own {hidden[0]}; read yours as {spellings}',
        )
