"""One shard's process: what each call does to a table. `rpc` binds the calls to gRPC."""
