"""Which items a table has, and where their bytes are: in memory or in the log. See store.py."""
