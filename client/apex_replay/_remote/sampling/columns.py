"""Moved to apex_replay._sampling.columns."""

from apex_replay._sampling.columns import Columns, Recycler, data_of

__all__ = ["Columns", "Recycler", "data_of"]
