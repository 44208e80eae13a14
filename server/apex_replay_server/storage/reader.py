# type: ignore
"""The former interface of table_files.stored_head, until its callers have moved."""

from apex_replay_server.storage.table_files import stored_head


class Reader:
    def __init__(self, folder, index, *_, **__):
        self.head = stored_head(folder, index)
        self.has_head = self.head is not None
