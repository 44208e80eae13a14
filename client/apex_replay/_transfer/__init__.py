"""Moves whole tables out of and into a service, a page at a time, for the commands."""
