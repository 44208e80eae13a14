"""Draws and scans of the items that match a `where`. filtering.py is the way in."""
