"""Works on a whole table, a page at a time: scans, exports, imports, snapshots and deletions."""
