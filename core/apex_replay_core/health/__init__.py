"""The figures that shards report, kept in a `history` and made into a `report` and a
`verdict`. The status page and `Client.watch` share them. No I/O.
"""
