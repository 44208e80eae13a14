"""Internal. What clients and servers share: the wire protocol, schemas, blocks and errors.

Any of its Python may change in any release. The .proto files in `v1` are public, and so are the
errors, under their names in `apex_replay`.
"""

VERSION = "0.1.0"

__all__: list[str] = []
