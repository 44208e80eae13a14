"""Schemas, and the blocks in which items are stored and sent. No I/O."""
