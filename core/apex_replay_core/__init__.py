"""What both clients and shards compute: schemas, blocks, windows, limits and a table's health.

Only the errors are public, under their names in `apex_replay`.
"""

VERSION = "0.3.0.dev0"

__all__: list[str] = []
