"""Where a table keeps its items' bytes, in memory or in the log."""
