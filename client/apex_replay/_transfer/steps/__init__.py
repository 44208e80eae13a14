"""Reads the columns of other programs' files as steps, and finds their episodes."""
