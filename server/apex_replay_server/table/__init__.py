"""The replay memory of one shard. It has no gRPC, threads, files or clock.

The rest of the server uses these, and none of their names that start with an underscore:

    table.py          `Table`: inserts, updates, draws, reads and removal
    queue.py          `Queue`, whose draws remove their items; its leases are in leases.py
    table_options.py  what a table is made from; items.py has what goes in and comes out
    option_change.py  takes a table to other options
    saving.py         takes its contents out for a disk, and puts them back
    draw_state.py     what else a snapshot needs, for the table to go on with the very same draws
    budget.py         shares a shard's memory among its tables
    pending_items.py  items that a Local draws from before they are stored

Those modules share a table's `_parts` and `_bytes`. parts.py keeps the parts in step, and each of
them also works alone:

    store/            which items are live, and their bytes; with index.py and episodes/
    slot_columns.py   values for each slot that may change
    views.py          the items that a draw chooses among, each set with its own tree.py
    samplers/         how a draw chooses; drawing.py makes a batch of the choice
    evictors.py       which items leave; capacity.py and byte_limits.py say how many

An item has a key (its name for ever), a number (its place in the shard's order of arrival) and a
slot (its place in the arrays that have an entry for each item).

Nothing here locks. One thread at a time uses a table: in a shard's process, the event loop's.
"""
