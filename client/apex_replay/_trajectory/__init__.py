"""Turns an actor's steps into blocks of items. No I/O."""
