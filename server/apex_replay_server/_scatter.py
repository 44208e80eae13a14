"""Turns the options of a whole service into those of each shard, on the machines chosen for it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from apex_replay_proto.address import Address
from apex_replay_proto.errors import InvalidInput
from apex_replay_server._memory_limit import shard_max_bytes
from apex_replay_server._options import Options, load


class Node(NamedTuple):
    host: str
    free_port: int  # the first of as many as there are shards


def check(options: Options) -> None:
    if options.service.peers:
        raise InvalidInput("peers and shard_index are set for each shard here; give only shards")
    if options.service.http_port == 0:
        raise InvalidInput("http_port is 0, but here shard i takes http_port + i; give a number")


def peers(options: Options, nodes: list[Node]) -> list[Address]:
    """Sorted, so that another run on the same machines finds each shard's data where it was."""
    first_ports = {node.host: options.service.port or node.free_port for node in nodes}
    hosts = sorted(node.host for node in nodes)
    return [Address(host, first_ports[host] + index) for index, host in enumerate(hosts)]


def keywords(options: Options, peers: list[Address], index: int) -> dict[str, Any]:
    """For the Server of one shard."""
    given = options.service.model_dump(exclude_unset=True)
    paths = {  # a worker's folder is not the caller's
        name: Path(os.path.expanduser(value)).absolute()
        for name, value in given.items()
        if isinstance(value, Path)
    }
    http_port = options.service.http_port
    return (given | paths) | {
        "http_port": http_port and http_port + index,
        "host": given.get("host", peers[index].host),
        "port": peers[index].port,
        "shards": 1,
        "peers": [str(peer) for peer in peers],
        "shard_index": index,
        "tables": {
            name: table.model_dump(exclude_unset=True) for name, table in options.tables.items()
        },
    }


def with_memory_shared(keywords: dict[str, Any]) -> dict[str, Any]:
    """On the shard's machine. Left alone, each Server there would plan on all of the memory."""
    service, tables = load(keywords, {})
    hosts = [peer.rpartition(":")[0] for peer in service.peers]
    together = service.model_copy(update={"shards": hosts.count(hosts[keywords["shard_index"]])})
    shares = shard_max_bytes(Options(together, tables))
    return keywords | {
        "tables": {
            name: table | {"max_bytes": table.get("max_bytes") or shares[name] * len(hosts)}
            for name, table in keywords["tables"].items()
        }
    }
