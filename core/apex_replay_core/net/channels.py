"""Opens channels to shards, for clients and for the status page alike."""

from collections.abc import Mapping

import grpc

from apex_replay_core.net import grpc_options


def tls(authority: str | None, identity: tuple[str, str] | None) -> grpc.ChannelCredentials:
    """Trusts `authority`, or else the public ones. `identity` is a key and its certificate."""
    pems = (authority, *(identity or (None, None)))
    return grpc.ssl_channel_credentials(*(pem.encode() if pem else None for pem in pems))


def dial(
    address: str, tls: grpc.ChannelCredentials | None, overrides: Mapping[str, object]
) -> grpc.Channel:
    target = f"dns:///{address}"  # or a host called "unix" or "dns" would be taken for a scheme
    options = list({**dict(grpc_options.CLIENT_OPTIONS), **overrides}.items())
    if tls:
        return grpc.secure_channel(target, tls, options)
    return grpc.insecure_channel(target, options)
