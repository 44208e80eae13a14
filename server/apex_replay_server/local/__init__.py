"""A shard in the caller's own process, with no thread, socket or event loop."""
