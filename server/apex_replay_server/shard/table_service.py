# mypy: ignore-errors
"""The earlier names, for tests/helpers/stored_shard.py until it has moved."""

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws, inserts, removals
from apex_replay_server.shard.served_table import ServedTable


class TableService(ServedTable):
    insert, sample_and_read, set_priorities = (
        inserts.answer,
        draws.draw_and_load,
        draws.set_priorities,
    )
    params = property(lambda self: self.contents.params)

    def read(self, found):
        return self.disk.load(found)

    def commit_draw(self, has_lease):
        commit = self.disk.commit()
        return self.disk._reporting_errors(commit) if has_lease else self.disk.try_to(commit)

    def trim(self):
        return self.disk._reporting_errors(removals._trim(self, pb.TrimRequest()))

    def delete(self, keys):
        return self.disk._reporting_errors(removals._delete(self, keys))

    def clear(self):
        return self.disk._reporting_errors(removals._clear(self))
