"""Loads a checkpoint by an import: into a table that others use, or from one that others used."""

import contextlib
from collections.abc import Iterator

import apex_replay as ar
from apex_replay_adapters import _snapshot_files, _table
from apex_replay_adapters.torchrl._connection import Connection
from apex_replay_adapters.torchrl._copying import with_spare
from apex_replay_adapters.torchrl._exports import Export, exported
from apex_replay_adapters.torchrl._saved import Resume, Saved


@contextlib.contextmanager
def checked_export(
    connection: Connection, saved: Saved, has_slices: bool
) -> Iterator[Export | None]:
    """The checkpoint's steps, if it has any. Raises if they cannot replace the table's."""
    info = connection.client.info()
    with contextlib.ExitStack() as stack:
        export = stack.enter_context(_export_of(saved))
        if export and (connection.address is None or not info.size):
            export.check_fits(info, has_slices)
            if not connection.is_alone and not export.has_spare:
                export = stack.enter_context(with_spare(export, has_slices))
            elif info.size:
                export.check()  # so that a damaged checkpoint leaves the steps as they are
        yield export


def fill(connection: Connection, export: Export | None, was_shared: bool) -> None:
    """A table that has steps keeps them. That is an error unless they stand for the export's."""
    client = connection.client
    info = client.info()
    if not info.size and (export is None or export.fill(client, info)):
        return
    steps = export.size if export else 0
    timeout_s = connection.access.get("timeout", 60.0)
    if not (was_shared and _table.stands_for_checkpoint(client, steps, timeout_s)):
        raise ar.InvalidInput(
            f"the shared table has {client.info().size:,} steps of its own, so the checkpoint's "
            f"{steps:,} cannot take their place; first call ReplayBuffer(address).empty()"
        )


@contextlib.contextmanager
def _export_of(saved: Saved) -> Iterator[Export | None]:
    if saved.items:
        with _table.as_file(saved.items) as path:
            yield Export(path)
    elif saved.snapshot is not None and (resume := Resume.in_notes(saved.notes)).size:
        with (
            _snapshot_files.restore(saved.snapshot) as local,
            exported(ar.Client(local, table=resume.table)) as export,
        ):
            local.close()  # before its steps take memory again in another table
            yield export
    else:
        yield None
