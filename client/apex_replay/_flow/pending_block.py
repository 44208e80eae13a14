"""What a writer is given to deliver."""

from dataclasses import dataclass

from apex_replay_proto.arrays import Floats
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema

MAX_BLOCK_ITEMS = 4096


@dataclass(eq=False)
class PendingBlock:
    """A block on its way. A priority of NaN stands for none."""

    schema: Schema
    block: Block
    priorities: Floats
    are_priorities_final: bool = False
    first_key: int = 0  # until it is stored
    error: BaseException | None = None
    is_abandoned: bool = False

    def is_like(self, other: "PendingBlock") -> bool:
        """Whether the two can share a request."""
        same_kind = self.are_priorities_final == other.are_priorities_final
        return same_kind and self.schema.id == other.schema.id

    def is_settled(self) -> bool:
        return bool(self.first_key or self.error)
