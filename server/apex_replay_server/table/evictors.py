"""Evictors: the rules for which items leave a table that has too many.

The capacity, max_bytes and the shard's budget each say only how many items must go. They all end in
`Parts.evict`, which asks the table's evictor which ones. A new rule is a class in this file, and a
line in `evictor_for`.

The log records the first live key, which covers victims at the old end. It does not yet record any
others. A rule that has such victims must have their keys logged as a deletion (storage/journal.py),
or a restart from a data directory would bring them back.
"""

from typing import Protocol

from apex_replay_core import names
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.views import View


class Evictor(Protocol):
    def victims(self, items: View, count: int) -> range | Ints:
        """The numbers of the `count` items that leave next. The table has at least so many.

        A range must begin at the oldest item, and costs the least to remove. An array must rise,
        and may name any live items. The choice must follow from `items` and their sampler's
        generator alone, or else a snapshot must save what it depends on (draw_state.py).
        """


class Oldest:
    def victims(self, items: View, count: int) -> range:
        return items.index.oldest(count)


def check(settings: pb.TableSettings, schema: Schema) -> None:
    """Refuses a rule that these items cannot have."""
    if schema.has_episodes and settings.evict not in ("", names.EVICT_OLDEST):
        raise InvalidInput(
            f"evict is {settings.evict!r}, which would cut holes in episodes, so steps take only "
            f"{names.EVICT_OLDEST!r}; use that, or store whole items, as an Actor or a "
            "SequenceActor does"
        )


def evictor_for(settings: pb.TableSettings) -> Evictor | None:
    """Asked again whenever a table's options change. With None, no limit ever removes an item."""
    if settings.sampler == names.QUEUE:
        return None
    return Oldest()
