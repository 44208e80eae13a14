# type: ignore
"""The former interface of restore.py, until its callers have moved."""

from apex_replay_server.storage.restore import ShardFolder


class Opening(ShardFolder):
    def leave_alone_all_but(self, tables):
        self._write_manifest()
        self._planned = set(tables)

    def open(self, tables):
        stored = self.stored_tables()
        opened = self.restore({n: make for n, make in tables.items() if n in stored})
        new = {n: make for n, make in tables.items() if n not in stored}
        return opened | self.accept({*tables, *(self._planned & stored)}, new)
