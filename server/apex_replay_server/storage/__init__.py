"""Internal. The data directory. docs/storage.md gives its format, and the order of its writes."""
