"""Internal. Watching the service, for which a shard keeps `traffic` and a `survey`.

Whoever watches keeps their figures in a `history`, and makes a `report` and a `health` verdict.
"""
