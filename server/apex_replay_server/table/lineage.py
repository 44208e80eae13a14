"""Tells which snapshots were taken of a table's own past.

Keys cannot tell that: a table that was restored from an older snapshot, or another job's, may give
the same keys to other items. Within one run of one table, a key names one item for good.
"""

import secrets

from apex_replay_proto.v1.storage_pb2 import TableCopy


class Lineage:
    def __init__(self) -> None:
        self.run = secrets.randbits(64)
        self.restored_from: int | None = None  # the id of a TableCopy, whose keys the table kept

    def includes(self, copy: TableCopy) -> bool:
        """Whether each key of this copy that is live in the table names the same item there."""
        return copy.table_run == self.run or copy.id == self.restored_from
