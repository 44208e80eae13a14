"""What a writer is given to deliver."""

from dataclasses import dataclass

from apex_replay_core.arrays import Floats
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema

MAX_BLOCK_ITEMS = 8192


@dataclass(eq=False)
class PendingBlock:
    """A block of items that no shard has acknowledged yet, and then the outcome.

    The callers' threads set its flags, and never unset one. The writer's thread sets `first_key` or
    `error`, once. So there is no lock.
    """

    schema: Schema
    block: Block
    priorities: Floats  # NaN for an item that has none
    are_priorities_final: bool = False
    shard: int | None = None  # where its episodes are, if it holds steps
    is_submitted: bool = False
    is_abandoned: bool = False  # its caller has stopped waiting, so it need not be sent
    skips_ratio: bool = False  # another client's call waits for it
    first_key: int = 0
    error: BaseException | None = None

    @property
    def items(self) -> int:
        return self.block.items

    def can_share_request(self, other: "PendingBlock") -> bool:
        same_kind = self.are_priorities_final == other.are_priorities_final
        same_names = self.schema.named_id == other.schema.named_id
        return same_kind and same_names and self.schema.id == other.schema.id

    def is_settled(self) -> bool:
        return bool(self.first_key or self.error)
