"""What a table is made from: its options, and its shard's place in the service."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from apex_replay_core import names
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen

# The memory that an item takes beside its bytes: its leaves in the tree, its part of the nodes
# above them, and the number of its block.
INDEX_BYTES = 24


@dataclass(frozen=True)
class ShardPosition:
    index: int
    count: int
    is_undivided: bool = False  # the table is a queue, all of which is on shard 0

    @classmethod
    def of(cls, index: int, count: int, settings: pb.TableSettings) -> Self:
        return cls(index, count, settings.sampler == names.QUEUE)

    @property
    def sharers(self) -> int:
        """How many shards have a part of the table."""
        return 1 if self.is_undivided else self.count

    def portion(self, total: int) -> int:
        """This shard's part of a total that all shards divide evenly."""
        if self.is_undivided:
            return total
        return total // self.count + (self.index < total % self.count)


class TableOptions(NamedTuple):
    settings: pb.TableSettings  # their capacities are for all shards together
    max_bytes: int  # for this shard alone
    chosen: Chosen  # which options the user gave

    def limit_bytes(self, shard: ShardPosition) -> int:
        """The size past which the shard evicts items: on disk if the table may outgrow memory."""
        if self.settings.max_disk_bytes:
            return shard.portion(self.settings.max_disk_bytes)
        return self.max_bytes


def clip_of(settings: pb.TableSettings) -> float:
    return settings.priority_clip if settings.HasField("priority_clip") else math.inf
