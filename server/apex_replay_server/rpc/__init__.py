"""Serves a shard from an event loop: waiting, disk threads, ports, parsing and status codes."""
