"""What a run tests. Those with a data directory can be stopped, killed and started again."""

import contextlib
import itertools
import os
import shutil

import apex_replay as ar
from apex_replay_server import Local, Server
from support import eventually, kill_shard


class _Service:
    has_disk = True

    def __init__(self, folder, seed):
        self._paths = (folder / str(number) for number in itertools.count())
        # A table with no seed compacts a slice at a time, between other calls.
        self.seed = None if os.environ.get("MODEL_UNSEEDED") else seed
        self.data_dir = self.new_path()
        self.snapshot_path = self.new_path()
        self.replay = None

    def new_path(self):
        return next(self._paths)

    def stop(self):
        if self.replay:
            replay, self.replay = self.replay, None
            replay.close()


class InProcess(_Service):
    is_local, shard_counts, shards = True, (1,), 1

    def start(self, **options):
        self.address = self.replay = Local(data_dir=self.data_dir, seed=self.seed, **options)

    def kill(self, rng, clients):
        """The directory, as it is between two calls, is what a kill then would have left."""
        self.data_dir = shutil.copytree(self.data_dir, self.new_path())
        self.stop()


class InMemory(InProcess):
    """With no data directory, a Local has quicker ways to insert and to draw."""

    has_disk = False

    def start(self, **options):
        self.address = self.replay = Local(seed=self.seed, **options)


class Sharded(_Service):
    is_local, shard_counts, shards = False, (1, 2, 3), 2

    def start(self, **options):
        self.replay = Server(
            port=0, shards=self.shards, data_dir=self.data_dir, seed=self.seed, **options
        )
        self.address = self.replay.address

    def kill(self, rng, clients):
        """The service starts those shards again, and its clients go on."""
        for shard in rng.sample(range(self.shards), rng.randint(1, self.shards)):
            kill_shard(self.replay, shard)
        for client in clients:
            eventually(lambda own=client: _reaches_every_shard(own), timeout_s=60)


def _reaches_every_shard(client):
    with contextlib.suppress(ar.Unavailable):
        return all(shard.up for shard in client.info().shards)
