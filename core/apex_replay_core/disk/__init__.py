"""The files of a data directory, which a shard keeps and a client's snapshot writes."""
