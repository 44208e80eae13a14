"""The data directory. docs/storage.md gives its format, and the order of its writes.

    directory, folder, locking    which folders and files there are, and every call on a disk
    records, column_records,      what the files hold, and the checks of that
      parsing
    journal, commits, log,        keep a table's folder in step with the running table
      state_file, column_files,
      compacted_log
    table_files, stored_table     read a table's folder: its intact records, and its live items
    restore, verifying,           the users of that reader
      resharding
    restore_source, filling       start from a snapshot: in memory, or by way of a data directory
    loading, new_folder           put what the reader yields into a table, or into a folder
    copying                       makes a new table's folder
    snapshots, snapshot_folder    make a snapshot's files, and read them as a data directory

It has no threads and no event loop. Opening a directory blocks. Whatever touches the disk after
that is DiskWork, so that the caller chooses the thread for each disk call.
"""
