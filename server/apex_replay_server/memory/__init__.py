"""Internal. The replay memory of one shard. It has no gRPC, threads, files or clock."""
