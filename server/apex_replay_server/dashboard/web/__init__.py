"""Internal. The status page and the metrics, which run in the parent and never in a shard.

One thread asks the shards once a second, and requests are answered from what it last heard. So
what a browser does makes no difference to a shard.
"""
