"""Draws batches from the shards, and sends priority updates back."""
