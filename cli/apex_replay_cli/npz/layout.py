"""Which array of a file is which field.

Any .npz of columns will do: "obs/camera" is the field obs.camera, and "priority" holds priorities.
An exported file also has a manifest, since names alone cannot tell a tuple from a dict. It is UTF-8
JSON in an array of bytes: {"version": 1, "schema": the protocol's Node, "columns": the array of
each field in order, "priority": the array of priorities}.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf import json_format

from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.schema import Nest, Schema, dict_nest
from apex_replay_proto.v1 import replay_pb2 as pb

MANIFEST = "apex_replay_manifest"
PRIORITY = "priority"
_VERSION = 1


class FileLayout(NamedTuple):
    schema: Schema
    columns: list[str]
    priority: str | None
    is_exported: bool

    @classmethod
    def for_export(cls, schema: Schema) -> "FileLayout":
        taken, columns = {MANIFEST}, []
        wanted = ["/".join(_safe(str(step)) for step in field.path) for field in schema.fields]
        for name in (*wanted, PRIORITY):
            while name in taken:
                name += "_"
            taken.add(name)
            columns.append(name)
        return cls(schema, columns[:-1], columns[-1], is_exported=True)

    def manifest(self) -> bytes:
        schema = json_format.MessageToDict(self.schema.proto)
        fields = {"schema": schema, "columns": self.columns, "priority": self.priority}
        return json.dumps({"version": _VERSION, **fields}).encode()

    @classmethod
    def from_manifest(cls, data: bytes, arrays: Mapping[str, Nest]) -> "FileLayout":
        """`arrays` has the dtype and shape of one row of each of the file's arrays."""
        try:
            manifest = json.loads(data)
            if manifest["version"] > _VERSION:
                raise InvalidInput("a later apex-replay wrote it; upgrade this one")
            schema = Schema.from_proto(json_format.ParseDict(manifest["schema"], pb.Node()))
            layout = cls(schema, manifest["columns"], manifest["priority"], is_exported=True)
            found = [(arrays[name].dtype, arrays[name].shape) for name in layout.columns]
            is_whole = arrays.keys() == {*layout.columns, layout.priority}
        except InvalidInput:
            raise
        except (ValueError, TypeError, LookupError, RecursionError, json_format.Error):
            found, is_whole = [], False
        if not is_whole or found != [(field.dtype.name, field.shape) for field in schema.fields]:
            raise InvalidInput(
                f"its arrays are not those that its manifest lists; if you changed or skip any, "
                f"add --skip {MANIFEST} to import them as plain columns"
            )
        return layout

    @classmethod
    def from_names(cls, arrays: Mapping[str, Nest], priority: str | None) -> "FileLayout":
        if priority is not None and priority not in arrays:
            raise InvalidInput(f"it has no array {priority!r}, only {', '.join(map(repr, arrays))}")
        priority = priority or (PRIORITY if PRIORITY in arrays else None)
        root: dict[str, Any] = {}
        for name in sorted(arrays.keys() - {priority}):
            *folders, last = name.split("/")
            node = root
            for folder in folders:
                node = node.setdefault(folder, {})
                if not isinstance(node, dict):
                    raise InvalidInput(f"{name!r} lies inside {folder!r}, which is an array itself")
            node[last] = arrays[name]
        nest = _nest(root)
        columns = ["/".join(map(str, field.path)) for field in nest.fields()]
        return cls(Schema(nest), columns, priority, is_exported=False)


def _nest(node: dict[str, Any] | Nest) -> Nest:
    if isinstance(node, Nest):
        return node
    return dict_nest({name: _nest(child) for name, child in node.items()})


def _safe(name: str) -> str:
    """A name that stays one harmless part of a path, also if the file is unzipped."""
    return quote(name, safe=" ").replace(".", "%2E") or "%"
