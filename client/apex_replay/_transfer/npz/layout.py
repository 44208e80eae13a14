"""Which array of a file is which field.

Any .npz of columns will do: "obs/camera" is the field obs.camera, and "priority" holds priorities.
An exported file also has a manifest, since names alone cannot tell a tuple from a dict. It is UTF-8
JSON in an array of bytes: {"version": 1, "schema": the protocol's Node, "columns": the array of
each field in order, "priority": the array of priorities, and, unless the dicts are sorted,
"key_order": as in the protocol}. A table of steps has version 2, with "episode": the array of each
step's episode's name, and "position": that of the steps before it there. A table with a variable
field, a None or an integer key has version 3. The array of a variable field holds its values back
to back, and "lengths" has, for each such field in order, the array of the values' lengths.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf import json_format

from apex_replay_proto.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.names import EPISODES
from apex_replay_proto.v1 import replay_pb2 as pb

MANIFEST = "apex_replay_manifest"
PRIORITY = "priority"
EPISODE = "episode"
POSITION = "episode_step"
_VERSION = 3


class FileLayout(NamedTuple):
    schema: Schema
    columns: list[str]  # of an export, in the order of the schema's fields; else in the file's
    priority: str | None
    is_exported: bool
    episode: str | None = None
    position: str | None = None
    lengths: Sequence[str] = ()  # of an export, for each variable field

    def arrays(self) -> dict[str, Nest]:
        """One row of each array of an export: the fields, the lengths, and then the others."""
        fields, rows = self.schema.fields, []
        for _, dtype, shape, variable in fields:
            rows.append(
                (variable.dtype or "uint8", variable.shape) if variable else (dtype.name, shape)
            )
        rows += [("int64", fields[field].shape) for field in self.schema.variable]
        of_steps = [name for name in (self.episode, self.position) if name is not None]
        rows += [("float64", ()), *[("int64", ())] * len(of_steps)]
        names = [*self.columns, *self.lengths, self.priority or "", *of_steps]
        return {n: Nest(ARRAY, dtype=d, shape=s) for n, (d, s) in zip(names, rows, strict=True)}

    @classmethod
    def for_export(cls, schema: Schema) -> "FileLayout":
        taken, columns = {MANIFEST}, []
        wanted = ["/".join(_safe(str(step)) for step in field.path) for field in schema.fields]
        lengths = [f"{wanted[field]}/lengths" for field in schema.variable]
        for field in schema.variable:
            wanted[field] += "/values"
        for name in (
            *wanted,
            *lengths,
            PRIORITY,
            *((EPISODE, POSITION) if schema.has_episodes else ()),
        ):
            while name in taken:
                name += "_"
            taken.add(name)
            columns.append(name)
        fields, lengths = columns[: len(wanted)], columns[len(wanted) :][: len(lengths)]
        priority, *of_steps = columns[len(wanted) + len(lengths) :]
        return cls(schema, fields, priority, True, *of_steps)._replace(lengths=lengths)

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
            fields |= {"episode": self.episode, "position": self.position}
        if self.lengths:
            fields["lengths"] = self.lengths
        # The lowest version that will do, so that earlier releases read all that they can.
        version = 3 if set(self.schema.features) - {EPISODES} else 1 + self.schema.has_episodes
        return json.dumps({"version": version, **fields}).encode()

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
            layout = cls(schema, manifest["columns"], manifest["priority"], True, *of_steps)
            layout = layout._replace(lengths=manifest.get("lengths", ()))
            wanted, own = layout.arrays(), [*layout.columns, *layout.lengths]
            is_whole = arrays.keys() == wanted.keys() and len(layout.columns) == len(schema.fields)
            is_whole &= len(set(own)) == len(own) and all(arrays[n] == wanted[n] for n in own)
        except InvalidInput:
            raise
        except (ValueError, TypeError, LookupError, RecursionError, json_format.Error):
            is_whole = False
        if not is_whole:
            raise InvalidInput(
                f"its arrays are not those that its manifest lists; if you changed, skip or "
                f"rename any, add --skip {MANIFEST} to import them as plain columns, which "
                "text, ragged and free-form fields cannot be"
            )
        return layout

    @classmethod
    def from_names(
        cls, arrays: Mapping[str, Nest], priority: str | None, has_episodes: bool
    ) -> "FileLayout":
        if priority is not None and priority not in arrays:
            raise InvalidInput(
                f"it has no array {priority!r} with a row for each item, only "
                f"{', '.join(map(repr, arrays))}"
            )
        priority = priority or (PRIORITY if PRIORITY in arrays else None)
        episode = EPISODE if has_episodes and EPISODE in arrays else None
        position = POSITION if episode and POSITION in arrays else None
        columns = [name for name in arrays if name not in (priority, episode, position)]
        schema = Schema(_nest(_grouped({name: arrays[name] for name in columns})), has_episodes)
        return cls(schema, columns, priority, False, episode, position)

    def nested(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The items' data, from the file's arrays by name."""
        if not self.is_exported:
            return _grouped({name: arrays[name] for name in self.columns})
        data: dict[str, Any] = self.schema.nest.build(arrays[name] for name in self.columns)
        return data


def _grouped(values: Mapping[str, Any]) -> dict[str, Any]:
    """{"obs/camera": x} becomes {"obs": {"camera": x}}. Keys keep their order, at every depth."""
    root: dict[str, Any] = {}
    for name, value in values.items():
        *groups, last = name.split("/")
        node = root
        for depth, group in enumerate(groups, 1):
            if (outer := "/".join(groups[:depth])) in values:
                raise InvalidInput(f"{name!r} lies inside {outer!r}, which is an array itself")
            node = node.setdefault(group, {})
        node[last] = value
    return root


def _nest(node: dict[str, Any] | Nest) -> Nest:
    if isinstance(node, Nest):
        return node
    return dict_nest({name: _nest(child) for name, child in node.items()})


def _safe(name: str) -> str:
    """A name that stays one harmless part of a path, also if the file is unzipped."""
    return quote(name, safe=" ").replace(".", "%2E") or "%"
