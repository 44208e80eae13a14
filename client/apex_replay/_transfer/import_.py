"""Inserts pages of items, whatever the table's ratio says."""

from typing import Any

from apex_replay._client import Client
from apex_replay._inputs import nests
from apex_replay._inputs.convert import finite_column
from apex_replay_proto.arrays import Array


class Import:
    """Owns the table's schema as it was at the start. One thread uses it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        client._inserter.writer.ignore_ratio()  # there may be no learner yet
        client._cluster.describe_live(client._core.deadline())
        self._schema = client._cluster.schema

    def check(self, data: dict[str, Any], priorities: Array | None, are_final: bool) -> None:
        """Raises whatever `insert` would for this page's sake."""
        nest, arrays = nests.flatten_items(data)
        if self._schema is not None:
            nests.conform(nest, arrays, self._schema.nest, (), "the table", self._client._core.warn)
        if priorities is not None:
            finite_column("priorities", priorities, len(arrays[0]))

    def insert(self, data: dict[str, Any], priorities: Array | None, are_final: bool) -> None:
        """Final priorities are those that a table had, to which epsilon is not added again."""
        self._client._inserter.insert(data, priorities, are_final, self._client._begin())
