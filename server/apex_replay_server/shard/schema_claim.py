"""Lets one schema win on all shards, though they never call each other. See Register in the .proto.

A writer claims every shard, and only then registers with any. A later writer with another schema
either finds the first one's schema on a shard, or takes away its claim there.
"""


class SchemaClaim:
    """Owns one table's current claim. It is used with the table, by the same thread."""

    def __init__(self, first_claim: int) -> None:
        """`first_claim` is above 0, and random, so that no claim outlasts a restart."""
        self._claim = first_claim
        self._schema_id = 0

    def claim(self, schema_id: int, registered_id: int) -> int:
        """Writers of one schema share a claim. Once a schema is registered, no other gets one."""
        if not schema_id or registered_id not in (0, schema_id):
            return 0
        if schema_id != self._schema_id:
            self.cancel()
            self._schema_id = schema_id
        return self._claim

    def is_lost(self, claim: int) -> bool:
        return claim not in (0, self._claim)

    def cancel(self) -> None:
        self._claim = self._claim % (2**64 - 1) + 1
