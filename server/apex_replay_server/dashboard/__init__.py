"""The status page and the metrics, which run in the parent and never in a shard.

One thread asks the shards once a second, and requests are answered from the last answers. So
what a browser does makes no difference to a shard. apex_replay_core.health works out the figures.
"""
