"""Delivers blocks to the shards: `delivery` decides, and `writer` makes the calls."""
