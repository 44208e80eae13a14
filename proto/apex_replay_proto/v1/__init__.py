"""Version 1 of the protocol: replay.proto, and the stubs that `make stubs` makes of it."""
