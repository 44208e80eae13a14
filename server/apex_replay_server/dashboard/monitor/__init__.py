"""Keeps the shards' figures in a `history`, and makes a `report` and a `health` verdict of it."""
