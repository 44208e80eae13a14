"""What a client knows of a table: its settings, which shards are up, and what each last said."""

import math
import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from apex_replay._sampling import pacing
from apex_replay_core import names
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class Resharded(Unavailable):
    """The service has come back with another number of shards since this call began."""


class ShardView:
    """What is known of one shard. Any thread may read it, and only its backend changes it."""

    def __init__(self, index: int = 0, location: str = "") -> None:
        self.index = index
        self.location = location  # where the client reaches it, for people to read
        self.is_up = False
        self.is_retired = False  # down for good: the service now has another number of shards
        self.down_since = -math.inf
        self.description = pb.DescribeResponse()
        self.stats = pb.Stats()  # from the latest answer of any kind


def has_several_distributions(shards: Iterable[ShardView]) -> bool:
    """Whether these shards of one table have masses that cannot be compared."""
    return len({shard.stats.law_id for shard in shards}) > 1


def new_sender() -> pb.Sender:
    """How a client names itself to the shards."""
    name = f"{socket.gethostname()}:{os.getpid()}".encode(errors="replace").decode()
    return pb.Sender(id=secrets.randbits(64) or 1, name=name)


Shard = TypeVar("Shard", bound=ShardView)


class TableView(Generic[Shard]):
    """What code with no I/O reads. A backend keeps it up to date, and so does the simulation.

    Any thread may read it with no lock: values are replaced, and never changed in place.
    """

    def __init__(self, table: str, sender: pb.Sender) -> None:
        self.table = table
        self.sender = sender
        # By index; empty until the service has been found. A reshard replaces the list and all
        # of its shards, so read it once where its length matters.
        self.shards: list[Shard] = []
        self.retired: list[Shard] = []  # those from before a reshard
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

    @property
    def most_shards(self) -> int:
        """The most that it has had. A key from before a reshard may name any of those."""
        count = len(self.shards)
        if self.retired:
            return max(count, 1 + max(shard.index for shard in self.retired))
        return count

    def replace_shards(self, shards: list[Shard]) -> None:
        """Retires any shards that it had."""
        old = self.shards
        for shard in old:
            shard.is_up = False
        self.retired = [*self.retired, *old]
        self.shards = shards
        for shard in old:  # last, so that whoever sees this finds the new ones
            shard.is_retired = True

    def has_shard(self, shard: ShardView) -> bool:
        """Whether it is this table's, or was when a call to it began."""
        return shard in self.shards or shard in self.retired

    def live(self) -> list[Shard]:
        """The shards to use now."""
        return [shard for shard in self.shards if shard.is_up]

    def shard_sizes(self) -> list[int]:
        """By index, as last heard, for requests that may trim. A lone shard needs none."""
        return [shard.stats.size for shard in self.shards] if len(self.shards) > 1 else []

    def instance_ids(self) -> list[int]:
        """By index. A shard has a new one after each restart."""
        return [shard.stats.instance_id for shard in self.shards]

    def may_have_data_dir(self) -> bool:
        return not self.shards or any(shard.description.has_data_dir for shard in self.shards)

    def waits_for_same_options(self) -> bool:
        """Whether some shards have just taken other sampling options, and the rest may follow."""
        return False

    def obstacle(self) -> ReplayError:
        """Why the service, or a shard of it, cannot be reached."""
        return Unavailable("waiting for the service")

    def totals(self, shards: list[Shard]) -> pacing.Totals:
        return pacing.Totals.of(self.settings, [shard.stats for shard in shards])

    def describe_ratio(self, live: list[Shard]) -> str:
        return pacing.describe(self.settings, self.totals(live), len(live), len(self.shards))

    def note_schema(self, descriptions: Sequence[pb.DescribeResponse]) -> None:
        """Takes the schema of the first of these shards that has one."""
        if first := next((each for each in descriptions if each.HasField("schema")), None):
            schema = self.schema
            if schema is None or schema.proto != first.schema:
                schema = Schema.from_proto(first.schema)
            self.schema = schema.with_key_order(first.key_order)
        elif descriptions:
            self.schema = None
