"""What a table takes of its shard's memory."""

from typing import NamedTuple

# What an item takes beside its block: its leaves, its part of the tree above, and its block number.
INDEX_BYTES = 24
# A selector's arrays have a partly used huge page at each end, once they are large.
_PAGE_SLACK_BYTES = 10 << 20


class Footprint(NamedTuple):
    block_bytes: int
    selector_bytes: int  # of the selector of all items, and those of whole windows
    selectors: int
    list_bytes: int  # of the lists of blocks, runs and keys
    segment_slack_bytes: int  # of the store's segments, what no live block uses

    @property
    def counted_bytes(self) -> int:
        """What counts against max_bytes."""
        return self.block_bytes + self.selector_bytes + self.list_bytes

    @property
    def held_bytes(self) -> int:
        """What counts against the shard's budget."""
        pages = min(2 * self.selector_bytes, self._most_page_slack_bytes)
        return self._working_bytes + pages + self.segment_slack_bytes

    def of_index(self) -> "Footprint":
        """What stays in memory if every block is cold."""
        return self._replace(block_bytes=0, segment_slack_bytes=0)

    def fraction_within(self, memory_bytes: int) -> float:
        """The largest part of the items whose `held_bytes` would fit this size."""
        room, working = memory_bytes - self.segment_slack_bytes, max(self._working_bytes, 1)
        if_small = room / (working + 2 * self.selector_bytes)
        if_large = (room - self._most_page_slack_bytes) / working
        return max(if_small, if_large, 0)

    @property
    def _working_bytes(self) -> int:
        """With room to copy the selectors or the lists, as new options and growth do."""
        return self.counted_bytes + max(self.selector_bytes, self.list_bytes)

    @property
    def _most_page_slack_bytes(self) -> int:
        return self.selectors * _PAGE_SLACK_BYTES
