"""The parent of the shards: their processes, their ports, and preparing the data directory."""
