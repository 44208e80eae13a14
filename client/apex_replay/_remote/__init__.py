"""A client's backend for a service: finds the shards, calls them, and tracks which are up."""
