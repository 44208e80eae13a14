"""The .proto files and their generated stubs. `v1` says which of those are public."""
