"""One shard: what each call does to its tables.

The modules at this level are plain synchronous code, with no threads, event loop or gRPC. One
thread at a time uses them, called the table's thread. `rpc` adds the waiting and binds the calls to
gRPC, and `main` runs that as a process.
"""
