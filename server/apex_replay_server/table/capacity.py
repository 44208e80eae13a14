"""How many items one shard keeps of a table whose capacity is for all of its shards.

Episodes stay on one shard, so the shards may fill unevenly. Each may use the room that the others
leave. See CAPACITY in replay.proto.
"""

from collections.abc import Iterable, Sequence

from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.table_options import ShardPosition


def fair_level(total: int, others: Iterable[int]) -> int:
    """The highest level for which level + sum(min(other, level)) is at most the total."""
    sizes = sorted(others)
    for position, size in enumerate(sizes):
        sharers = len(sizes) - position + 1
        if size * sharers > total:
            return total // sharers
        total -= size
    return total


class Capacity:
    """Owns what a shard has last heard of the other shards' sizes. It has no lock."""

    def __init__(self, shard: ShardPosition) -> None:
        self._shard = shard
        self._sizes: Sequence[int] = ()

    def check_sizes(self, sizes: Sequence[int]) -> None:
        if len(sizes) not in (0, self._shard.count):
            raise InvalidInput(
                f"shard_sizes has {len(sizes)} sizes, but there are {self._shard.count} shards"
            )

    def note_sizes(self, sizes: Sequence[int]) -> None:
        """Takes every shard's size, by index. An empty list tells nothing."""
        if sizes:
            self._sizes = list(sizes)

    def past_capacity(self, settings: pb.TableSettings, size: int) -> int:
        """How many of this shard's `size` items a trim removes."""
        return self._excess(size, settings.capacity)

    def past_hard_capacity(self, settings: pb.TableSettings, size: int) -> int:
        """As `past_capacity` if the table has passed its hard capacity, and otherwise 0."""
        if self._excess(size, settings.hard_capacity):
            return self.past_capacity(settings, size)
        return 0

    def _excess(self, size: int, total: int) -> int:
        portion = self._shard.portion(total)
        if size <= portion or not self._sizes:
            return max(size - portion, 0)
        lower = self._sizes[: self._shard.index]
        higher = self._sizes[self._shard.index + 1 :]
        level = fair_level(total, [*lower, *higher])
        # What the level leaves of the total goes to the lowest of the shards that are above it.
        left = total - level - sum(min(other, level) for other in [*lower, *higher])
        if left > sum(other > level for other in lower):
            level += 1
        return max(size - level, 0)
