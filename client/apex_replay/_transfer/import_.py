"""Inserts pages of items, whatever the table's ratio says."""

from typing import Any, NamedTuple

import numpy as np

from apex_replay._client import Client
from apex_replay._inputs import nests
from apex_replay._inputs.convert import finite_column, flag_column
from apex_replay._inputs.episode_names import episode_ends
from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.windows import STEP_FIELDS

# The numbers in a StepActor's steps: their dtypes, and the values of any that a file lacks.
_OF_STEP_ACTOR: dict[str, np.generic] = {
    "reward": np.float32(0),
    "terminated": np.bool_(False),
    "truncated": np.bool_(False),
    "step_discount": np.float32(1),
}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Page(NamedTuple):
    items: int
    data: dict[str, Any]
    priorities: Array | None
    is_exported: bool  # so its priorities are a table's, to which epsilon is not added again
    episodes: Ints | None = None  # if the items are steps, the name of each one's episode
    positions: Ints | None = None  # the steps before each in its episode, if that is known


class Import:
    """Owns the table's schema as it was at the start. One thread uses it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        client._inserter.writer.ignore_ratio()  # there may be no learner yet
        client._cluster.describe_live(client._core.deadline())
        self._schema = client._cluster.schema

    def check(self, page: Page) -> None:
        """Raises whatever `insert` would for this page's sake."""
        nest, arrays = nests.flatten_items(self._completed(page))
        schema = Schema(nest, page.episodes is not None)
        if self._schema is not None:
            self._schema.check_same_kind(schema)
            nests.conform(nest, arrays, self._schema.nest, (), "the table", self._client._core.warn)
        if page.priorities is not None:
            finite_column("priorities", page.priorities, page.items)
        if schema.has_episodes:
            episode_ends(schema, arrays)

    def insert(self, page: Page) -> None:
        data, deadline = self._completed(page), self._client._begin()
        self._client._inserter.insert(
            data, page.priorities, page.is_exported, deadline, page.episodes, page.positions
        )

    def _completed(self, page: Page) -> dict[str, Any]:
        """A user's steps with a StepActor's fields and dtypes, unless the table has others."""
        data = dict(page.data)
        is_own = page.episodes is not None and not page.is_exported
        if is_own and {*data, "truncated"}.issuperset(STEP_FIELDS):
            table = {field.path: field for field in self._schema.fields} if self._schema else {}
            for name, default in _OF_STEP_ACTOR.items():
                field = table.get((name,))
                if table and not (field and field.dtype == default.dtype):
                    continue
                array = data.get(name, np.full(page.items, default))
                if default.dtype == np.bool_:
                    data[name] = flag_column(name, array, page.items)
                elif isinstance(array, np.ndarray):
                    flat = finite_column(name, array.reshape(-1), array.size, _FLOAT32_MAX)
                    is_scalar = array.size == page.items and not (field and field.shape)
                    data[name] = flat.astype(np.float32).reshape(-1 if is_scalar else array.shape)
        return data
