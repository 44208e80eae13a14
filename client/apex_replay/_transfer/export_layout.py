"""Which array of an export is which field.

An export has a manifest, since names alone cannot tell a tuple from a dict. It is UTF-8 JSON in an
array of bytes: {"version": 4, "schema": the protocol's Node, "columns": the array of each field in
order, "priority": the array of priorities, and, unless the dicts are sorted, "key_order": as in the
protocol}. A table of steps adds "episode": the array of each step's episode's name; "position":
that of the steps before it there; and "end": that of the flags of the steps that end their
episodes. The array of a variable field holds its values back to back, and "lengths" has, for each
such field in order, the array of the values' lengths. Versions 1 to 3 have only a part of this, and
are read alike. An array of bfloat16 or float8 is saved as `npz.saved_dtype` says.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf import json_format

from apex_replay_core.codec.nest import ARRAY, DICT, Nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

MANIFEST = "apex_replay_manifest"
PRIORITY = "priority"
EPISODE = "episode"
POSITION = "episode_step"
END = "episode_end"
_VERSION = 4
_NOT_AS_LISTED = "its arrays are not those that its manifest lists"


class FileLayout(NamedTuple):
    schema: Schema
    columns: list[str]  # in the order of the schema's fields
    priority: str
    episode: str | None = None
    position: str | None = None
    end: str | None = None
    lengths: Sequence[str] = ()  # for each variable field

    def arrays(self) -> dict[str, Nest]:
        """One row of each array: the fields, the lengths, and then the others."""
        fields = self.schema.fields
        rows = []
        for _, own, shape, variable in fields:
            rows.append(
                (variable.dtype or "uint8", variable.shape) if variable else (own.name, shape)
            )
        rows += [("int64", fields[field].shape) for field in self.schema.variable]
        rows.append(("float64", ()))
        names = [*self.columns, *self.lengths, self.priority]
        for name, dtype in ((self.episode, "int64"), (self.position, "int64"), (self.end, "bool")):
            if name is not None:
                names.append(name)
                rows.append((dtype, ()))
        return {n: Nest(ARRAY, dtype=d, shape=s) for n, (d, s) in zip(names, rows, strict=True)}

    @classmethod
    def for_export(cls, schema: Schema) -> "FileLayout":
        taken = {MANIFEST}
        columns = []
        wanted = ["/".join(_safe(str(step)) for step in field.path) for field in schema.fields]
        lengths = [f"{wanted[field]}/lengths" for field in schema.variable]
        for field in schema.variable:
            wanted[field] += "/values"
        for name in (
            *wanted,
            *lengths,
            PRIORITY,
            *((EPISODE, POSITION, END) if schema.has_episodes else ()),
        ):
            while name in taken:
                name += "_"
            taken.add(name)
            columns.append(name)
        fields = columns[: len(wanted)]
        lengths = columns[len(wanted) :][: len(lengths)]
        priority, *of_steps = columns[len(wanted) + len(lengths) :]
        return cls(schema, fields, priority, *of_steps)._replace(lengths=lengths)

    def manifest(self) -> bytes:
        schema = json_format.MessageToDict(self.schema.proto)
        fields: dict[str, Any] = {
            "schema": schema,
            "columns": self.columns,
            "priority": self.priority,
        }
        if self.schema.key_order:
            fields["key_order"] = self.schema.key_order
        if self.schema.has_episodes:
            fields |= {"episode": self.episode, "position": self.position, "end": self.end}
        if self.lengths:
            fields["lengths"] = self.lengths
        return json.dumps({"version": _VERSION, **fields}).encode()

    @classmethod
    def from_manifest(cls, data: bytes, arrays: Mapping[str, Nest]) -> "FileLayout":
        """`arrays` has the dtype and shape of one row of each of the file's arrays."""
        try:
            manifest = json.loads(data)
            if manifest["version"] > _VERSION:
                raise InvalidInput("a later apex-replay wrote it; upgrade this one")
            node = json_format.ParseDict(manifest["schema"], pb.Node())
            schema = Schema.from_proto(node, manifest.get("key_order", ()))
            of_steps = [manifest["episode"], manifest["position"]] if schema.has_episodes else []
            if schema.has_episodes and "end" in manifest:
                of_steps.append(manifest["end"])
            layout = cls(schema, manifest["columns"], manifest["priority"], *of_steps)
            layout = layout._replace(lengths=manifest.get("lengths", ()))
            wanted = layout.arrays()
            names = [*layout.columns, *layout.lengths, layout.priority, *of_steps]
            is_whole = len(layout.columns) == len(schema.fields) and len(set(names)) == len(names)
            is_whole &= arrays.keys() == wanted.keys()
            # The priorities may have been edited into another dtype.
            is_whole = is_whole and all(
                arrays[n] == wanted[n] for n in names if n != layout.priority
            )
        except InvalidInput:
            raise
        except (ValueError, TypeError, LookupError, RecursionError, json_format.Error):
            raise InvalidInput(f"{_NOT_AS_LISTED}, which is damaged") from None
        if not is_whole:
            raise InvalidInput(f"{_NOT_AS_LISTED}; {layout._way_to_change()}")
        return layout

    def _way_to_change(self) -> str:
        """Advice for a user who has changed, skipped or renamed an array of an export."""
        schema = self.schema
        is_plain = all(each.kind == DICT for each in schema.nest.containers())
        is_plain &= all(isinstance(step, str) for field in schema.fields for step in field.path)
        is_plain &= self.priority == PRIORITY and self.episode in (None, EPISODE)
        is_plain &= self.position in (None, POSITION) and self.end in (None, END)
        if schema.variable or not is_plain:
            return "import it as it was written, and then copy what you need with Client.scan"
        kind = "--episodes" if schema.has_episodes else "--no-episodes"
        return f"to change, skip or rename any, add --skip {MANIFEST} {kind}"


def _safe(name: str) -> str:
    """A name that stays one harmless part of a path, also if the file is unzipped."""
    return quote(name, safe=" ").replace(".", "%2E") or "%"
