"""Version 1 of the protocol. The .proto files are public; their stubs here are internal."""
