"""What a client knows of a table: its settings, which shards are up, and what each last said."""

import math
from collections.abc import Iterable
from typing import Generic, TypeVar

from apex_replay._remote import pacing
from apex_replay_core import names
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class ShardView:
    """What is known of one shard. Any thread may read it, and only its Cluster changes it."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.is_up = False
        self.down_since = -math.inf
        self.stats = pb.Stats()


def has_several_laws(shards: Iterable[ShardView]) -> bool:
    """Whether these shards of one table have masses that cannot be compared."""
    return len({shard.stats.law_id for shard in shards}) > 1


Shard = TypeVar("Shard", bound=ShardView)


class TableView(Generic[Shard]):
    """The part of a Cluster that code with no I/O reads. A simulation fills one in by itself.

    Any thread may read it with no lock: values are replaced, and never changed in place.
    """

    def __init__(self, table: str, sender: pb.Sender) -> None:
        self.table, self.sender = table, sender
        self.shards: list[Shard] = []  # by index; empty until the service has been found
        self.settings = pb.TableSettings()
        self.schema: Schema | None = None  # as last heard

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.table,)

    @property
    def is_queue(self) -> bool:
        return self.settings.sampler == names.QUEUE

    @property
    def is_paced(self) -> bool:
        """Whether writers and readers may have to wait for each other."""
        return self.is_queue or self.settings.samples_per_insert > 0

    def live(self) -> list[Shard]:
        """The shards to use now."""
        return [shard for shard in self.shards if shard.is_up]

    def shard_sizes(self) -> list[int]:
        """By index, as last heard, for requests that may trim. A lone shard needs none."""
        return [shard.stats.size for shard in self.shards] if len(self.shards) > 1 else []

    def waits_for_law(self) -> bool:
        """Whether some shards have just taken another law, and the rest may be about to."""
        return False

    def obstacle(self) -> ReplayError:
        """Why the service, or a shard of it, cannot be reached."""
        return Unavailable("waiting for the service")

    def totals(self, shards: list[Shard]) -> pacing.Totals:
        return pacing.Totals.of(self.settings, [shard.stats for shard in shards])

    def describe_ratio(self, live: list[Shard]) -> str:
        return pacing.describe(self.settings, self.totals(live), len(live), len(self.shards))
