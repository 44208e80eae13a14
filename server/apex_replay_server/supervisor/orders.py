"""Takes all of this machine's shards through a change of their tables, or none of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from apex_replay_proto.errors import Unavailable
from apex_replay_server.config.handshake import Order
from apex_replay_server.config.plan import TablePlan
from apex_replay_server.supervisor.process import ShardProcess

_APPLY_S = 10.0


@contextlib.contextmanager
def prepared(shards: Sequence[ShardProcess], tables: dict[str, TablePlan]) -> Iterator[None]:
    """The `with` block must end with `apply`. After an error, the shards abandon the change."""
    for shard in shards:
        shard.check_free()
    try:
        for order in Order("check", tables), Order("prepare", tables):
            for shard in shards:
                shard.give(order)
            for shard in shards:
                shard.wait_for_answers()
        yield
    except BaseException as error:
        for shard in shards:
            shard.give(Order("abandon"))
        for shard in shards if isinstance(error, Exception) else ():  # Ctrl-C must not wait
            with contextlib.suppress(Unavailable):
                shard.wait_for_answers()
        raise


def apply(shards: Sequence[ShardProcess], tables: dict[str, TablePlan]) -> None:
    """A shard that dies from now on is restarted with these tables."""
    for shard in shards:
        shard.plan = dataclasses.replace(shard.plan, tables=tables)
        shard.give(Order("apply"))


def wait_until_applied(shards: Sequence[ShardProcess]) -> None:
    """One that is slow has its order, and follows as soon as it can."""
    for shard in shards:
        with contextlib.suppress(Unavailable):
            shard.wait_for_answers(_APPLY_S)
