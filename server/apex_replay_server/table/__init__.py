"""Internal. The replay memory of one shard. It has no gRPC, threads, files or clock.

A `Table` joins three parts, each of which also works alone:

    index.py      which items are live, their order of age, and the block that holds each
    store.py      the blocks' bytes
    selectors.py  which items a draw takes: proportional, uniform, rank or fifo

Deleted items leave holes in those, which compaction.py closes. saving.py takes a table's contents
out for a disk, and puts them back. capacity.py says how many items a shard may keep, and budget.py
shares its memory among its tables, by what footprint.py counts.

If the items are steps, three more come in:

    episodes.py   which step follows which, with run_list.py and episode_index.py
    whole.py      a selector for each shape of whole window
    windows.py    cuts windows around drawn steps

An item has a key (its name for ever), a number (its place in the shard's order of arrival) and a
slot (its place in the arrays that have an entry for each item).

Nothing here locks. One thread at a time uses a table: in a shard's process, the event loop's.
"""
