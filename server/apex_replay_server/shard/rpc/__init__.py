"""Binds a shard's calls to gRPC: ports, credentials, parsing and status codes."""
