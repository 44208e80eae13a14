"""A block from a writer in this process, in the parts that a store would have to make of it."""

from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.in_process import SealedRows


class PartedBlock(Block):
    """The block and the two attributes are as in SealedRows. No log can take it."""

    writable: FieldValues
    step_order: Ints | None


def parted(rows: SealedRows) -> Block:
    block = PartedBlock(*rows.block)
    block.writable = rows.writable
    block.step_order = rows.step_order
    return block


def step_order_of(block: Block) -> Ints | None:
    return block.step_order if isinstance(block, PartedBlock) else None
