"""Finds a table's shards, calls them, and keeps track of which are up."""
