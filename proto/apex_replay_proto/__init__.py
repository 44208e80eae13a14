"""Internal. What clients and servers share: the wire protocol, schemas, blocks and errors.

Its Python may change in any release, but for the stubs that `v1` names and the errors, which are
public under their names in `apex_replay`.
"""

VERSION = "0.3.0.dev0"

__all__: list[str] = []
