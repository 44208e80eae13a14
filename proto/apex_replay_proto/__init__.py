"""What clients and servers share: the wire protocol, schemas, blocks and errors.

Only the stubs in `apex_replay_proto.v1` are public.
"""

VERSION = "0.1.0"

__all__: list[str] = []
