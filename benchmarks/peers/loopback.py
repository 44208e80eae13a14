"""Reverb listens on every interface, so it may only run where loopback is the only one."""

import fcntl
import socket
import struct

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")


def require_only_loopback() -> None:
    """Also brings loopback up, since a new namespace starts with it down."""
    with socket.socket() as handle:

        def flags(name: str) -> int:
            answer = fcntl.ioctl(handle, _GET_FLAGS, _REQUEST.pack(name.encode(), 0))
            return _REQUEST.unpack(answer)[1]

        # Some kernels put tunnels in every namespace, but those are down.
        if others := [
            name for _, name in socket.if_nameindex() if name != "lo" and flags(name) & _UP
        ]:
            raise SystemExit(
                f"Reverb would listen on {', '.join(others)}. Use `make bench`, which runs this "
                "under `unshare --map-root-user --net`."
            )
        if not flags("lo") & _UP:
            fcntl.ioctl(handle, _SET_FLAGS, _REQUEST.pack(b"lo", flags("lo") | _UP))
