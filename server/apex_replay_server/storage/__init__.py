"""Internal. The data directory. docs/storage.md gives its format, and the order of its writes.

It has no threads and no event loop. Opening a directory blocks. Whatever touches the disk after
that is written as steps (steps.py), so that the caller chooses the thread for each disk call.
"""
