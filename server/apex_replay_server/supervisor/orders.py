"""Takes all of this machine's shards through a change of their tables, or none of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from apex_replay_core.errors import Unavailable
from apex_replay_server.config import consent
from apex_replay_server.config.consent import Fits, Sizes
from apex_replay_server.config.handshake import Order
from apex_replay_server.config.plan import TablePlan
from apex_replay_server.supervisor.process import ShardProcess

_APPLY_S = 10.0


def consent_to_start(shards: Sequence[ShardProcess]) -> None:
    """Lets shards that have read their data directory go on, unless any would lose something."""

    def measure(sizes: Sizes) -> list[Fits]:
        for shard in shards:
            shard.give_during_start(Order("measure", sizes=sizes))
        return [shard.wait_for_fits() for shard in shards]

    plan = shards[0].plan
    fits = [shard.wait_for_fits() for shard in shards]
    consent.decide(fits, measure, plan.shard_count, plan.allow_drop)
    for shard in shards:
        shard.give_during_start(Order("apply"))


@contextlib.contextmanager
def prepared(
    shards: Sequence[ShardProcess], tables: dict[str, TablePlan], allow_drop: bool
) -> Iterator[None]:
    """The `with` block must end with `apply`. After an error, the shards abandon the change."""

    def ask_all(order: Order) -> list[Fits]:
        for shard in shards:
            shard.give(order)
        return [shard.wait_for_answers() for shard in shards]

    def measure(sizes: Sizes) -> list[Fits]:
        return ask_all(Order("measure", sizes=sizes))

    for shard in shards:
        shard.check_free()
    try:
        # More items may come while the shards prepare, so there is a second decision after that.
        for order in Order("check", tables), Order("prepare"):
            consent.decide(ask_all(order), measure, shards[0].plan.shard_count, allow_drop)
        yield
    except BaseException as error:
        for shard in shards:
            shard.give(Order("abandon"))
        if isinstance(error, Exception):  # Ctrl-C must not wait
            for shard in shards:
                with contextlib.suppress(Unavailable):
                    shard.wait_for_answers()
        raise


def apply(shards: Sequence[ShardProcess], tables: dict[str, TablePlan]) -> None:
    """A shard that dies from now on is restarted with these tables."""
    for shard in shards:
        shard.plan = dataclasses.replace(shard.plan, tables=tables)
        shard.give(Order("apply"))


def wait_until_applied(shards: Sequence[ShardProcess]) -> None:
    """A shard that is slow has its order, and follows as soon as it can."""
    for shard in shards:
        with contextlib.suppress(Unavailable):
            shard.wait_for_answers(_APPLY_S)
