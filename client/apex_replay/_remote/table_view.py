"""Moved to apex_replay._table_view."""

from apex_replay._table_view import Shard, ShardView, TableView, has_several_laws

__all__ = ["Shard", "ShardView", "TableView", "has_several_laws"]
