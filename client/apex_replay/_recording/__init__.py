"""Turns an actor's steps into blocks of items."""
