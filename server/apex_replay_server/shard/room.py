"""How many more bytes a table takes before any item is pushed out."""

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.storage.contents import Contents
from apex_replay_server.table.episodes.run_list import RUN_BYTES
from apex_replay_server.table.store.block_store import ROW_BYTES
from apex_replay_server.table.store.log_index import STATE_BYTES
from apex_replay_server.table.table import Table

# In the log, an item has its priority and a run its four numbers. A block has the rest of its
# record, which is mostly the schema, and checksums of under a hundredth of its size.
_LOGGED_ITEM_BYTES, _LOGGED_RUN_BYTES, _LOGGED_BLOCK_BYTES = 8, 32, 1024
_LOGGED_FRACTION = 0.99
# Against the budget, a new segment and new huge pages count before they are full.
_BUDGET_SLACK = 1 / 8


def memory_of(contents: Contents) -> tuple[int, int]:
    """The memory that the table may take now, and how much of that or of max_disk_bytes is free."""
    table = contents.table
    limit = contents.budget.limit_of(table)
    if table.cold or table.options.chosen.max_bytes:
        return limit, max(_free_of_own_limit(table), 0)
    return limit, max(limit - table.footprint().held_bytes, 0)


def room_of(contents: Contents) -> pb.DescribeResponse:
    """What an import may count on: only `free_bytes` and the three `extra_` fields are set."""
    table, budget = contents.table, contents.budget
    free_bytes = _free_of_own_limit(table)
    if table.cold:
        schema_bytes = len(table.schema.serialized) if table.schema else 0
        return pb.DescribeResponse(
            free_bytes=max(int(_LOGGED_FRACTION * free_bytes), 0),
            extra_item_bytes=STATE_BYTES + _LOGGED_ITEM_BYTES,
            extra_block_bytes=_LOGGED_BLOCK_BYTES + schema_bytes,
            extra_run_bytes=_LOGGED_RUN_BYTES,
        )
    copies = 1
    if not table.options.chosen.max_bytes:
        free_bytes = budget.count_free_bytes() - int(_BUDGET_SLACK * budget.size_bytes)
        copies = 2  # see Footprint.held_bytes
    selectors = len(table.laws[0].selectors)
    return pb.DescribeResponse(
        free_bytes=max(free_bytes, 0),
        extra_item_bytes=copies * selectors * table.extra_item_bytes,
        extra_block_bytes=copies * ROW_BYTES,
        extra_run_bytes=copies * RUN_BYTES,
    )


def _free_of_own_limit(table: Table) -> int:
    return table.size_limit + table.allowance_bytes - table.counted_bytes()
