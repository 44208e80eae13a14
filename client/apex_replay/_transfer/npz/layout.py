"""Which array of a file is which field.

Any .npz of columns will do: "obs/camera" is the field obs.camera, and "priority" holds priorities.
An exported file also has a manifest, since names alone cannot tell a tuple from a dict. It is UTF-8
JSON in an array of bytes: {"version": 1, "schema": the protocol's Node, "columns": the array of
each field in order, "priority": the array of priorities, and, unless the dicts are sorted,
"key_order": as in the protocol}. A table of steps has version 2, with "episode": the array of each
step's episode's name, and "position": that of the steps before it there.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf import json_format

from apex_replay_proto.codec.schema import Nest, Schema, dict_nest
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

MANIFEST = "apex_replay_manifest"
PRIORITY = "priority"
EPISODE = "episode"
POSITION = "episode_step"
_VERSION = 2


class FileLayout(NamedTuple):
    schema: Schema
    columns: list[str]  # of an export, in the order of the schema's fields; else in the file's
    priority: str | None
    is_exported: bool
    episode: str | None = None
    position: str | None = None

    @property
    def added(self) -> list[str]:
        """The arrays that are not fields."""
        return [name for name in (self.priority, self.episode, self.position) if name is not None]

    @classmethod
    def for_export(cls, schema: Schema) -> "FileLayout":
        taken, columns = {MANIFEST}, []
        wanted = ["/".join(_safe(str(step)) for step in field.path) for field in schema.fields]
        for name in (*wanted, PRIORITY, *((EPISODE, POSITION) if schema.has_episodes else ())):
            while name in taken:
                name += "_"
            taken.add(name)
            columns.append(name)
        priority, *of_steps = columns[len(wanted) :]
        return cls(schema, columns[: len(wanted)], priority, True, *of_steps)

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
        # The lowest version that will do, so that earlier releases read all that they can.
        return json.dumps({"version": 2 if self.schema.has_episodes else 1, **fields}).encode()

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
            found = [(arrays[name].dtype, arrays[name].shape) for name in layout.columns]
            is_whole = arrays.keys() == {*layout.columns, layout.priority, *of_steps}
        except InvalidInput:
            raise
        except (ValueError, TypeError, LookupError, RecursionError, json_format.Error):
            found, is_whole = [], False
        if not is_whole or found != [(field.dtype.name, field.shape) for field in schema.fields]:
            raise InvalidInput(
                f"its arrays are not those that its manifest lists; if you changed, skip or "
                f"rename any, add --skip {MANIFEST} to import them as plain columns"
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
