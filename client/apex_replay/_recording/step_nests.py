"""The containers, dtypes and shapes of an actor's steps, which its first step fixes. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from apex_replay._recording.arguments import Step
from apex_replay._recording.spaces import Spaces, with_dtypes_of
from apex_replay._values import nests
from apex_replay_core.codec.nest import Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


class StepNests(NamedTuple):
    obs: Nest
    carried: dict[str, Nest]  # the step's other nests, such as its action

    @classmethod
    def of(cls, first: Step, table: Schema | None, spaces: Spaces) -> Self:
        """In the dtypes of the `table`, if it has a schema, or else in those of the `spaces`."""
        obs = _nest_of("obs", first.obs, first.rows, table, spaces)
        carried = {
            name: _nest_of(name, value, first.rows, table, spaces)
            for name, value in first.carried.items()
        }
        if "next_q_values" in carried:
            carried["next_q_values"] = carried["q_values"]
        return cls(obs, carried)

    def state(self) -> dict[str, Any]:
        schema = Schema(dict_nest({"obs": self.obs, **self.carried}))
        return {"schema": schema.serialized, "key_order": schema.key_order}

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> Self:
        schema = Schema.from_proto(pb.Node.FromString(state["schema"]), state["key_order"])
        found = {str(name): nest for name, nest in schema.nest.children_by_key().items()}
        return cls(found.pop("obs"), found)


def _nest_of(name: str, value: Any, rows: int | None, table: Schema | None, spaces: Spaces) -> Nest:
    if value is None:
        raise InvalidInput(f"{name} is None, which may stand only for a part of a dict or a tuple")
    found = (
        nests.flatten(value, (name,)) if rows is None else nests.flatten_rows(value, (name,), rows)
    )
    if table is None:
        return with_dtypes_of(spaces, name, *found)
    if known := table.nest.children_by_key().get(name):
        found = nests.matched_by_name(*found, known, (name,), "the table")
    return nests.with_dtypes(*found, (name,), table.fields)
