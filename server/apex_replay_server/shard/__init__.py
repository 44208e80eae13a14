"""One shard: its tables, and each operation on them, written once and with no I/O.

The operations are in inserts.py, draws.py, reads.py, removals.py, publishing.py, saves.py and
reconfiguring.py. operation.py says how to run one: local/ does so in the caller's thread, and rpc/
on an event loop. One thread at a time uses a shard, so nothing here has a lock.
"""
