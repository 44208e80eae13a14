"""Watching the service. A shard keeps `traffic` and a `survey`, and answers with `observer`.

Whoever watches keeps the answers in a `history`, and makes a `report` and a `health` verdict.
"""
