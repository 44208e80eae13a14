"""Turns the options of a whole service into those of each shard, on the machines chosen for it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import address
from apex_replay_core.net.address import Address
from apex_replay_server.config.options import Options, OptionSources, resolve, with_stored
from apex_replay_server.storage import directory


class Node(NamedTuple):
    host: str
    free_port: int  # the first of as many as there are shards
    stored_shards: list[tuple[int, int]]  # the index and count of each in its data directory


def check(options: Options) -> None:
    if options.service.rendezvous:
        raise InvalidInput("rendezvous is not offered here; pass the server's address through Ray")
    if options.service.peers:
        raise InvalidInput("peers and shard_index are set for each shard here; give only shards")
    if options.service.reload:
        raise InvalidInput("reload is not offered here, as the shards' machines lack the file")
    if options.service.http_port == 0:
        raise InvalidInput("http_port is 0, but here shard i takes http_port + i; give a number")


def peers(options: Options, nodes: list[Node]) -> list[Address]:
    """Sorted, so that another run on the same machines finds each shard's data where it was."""
    first_ports = {node.host: options.service.port or node.free_port for node in nodes}
    hosts = sorted(node.host for node in nodes)
    return [Address(host, first_ports[host] + index) for index, host in enumerate(hosts)]


def check_stored(options: Options, nodes: list[Node], peers: list[Address]) -> None:
    """Refuses to resume a run if a shard would start empty, its items being on another machine."""
    stored = {node.host: node.stored_shards for node in nodes}
    count = len(peers)
    data_dir = options.service.data_dir
    # A shard itself refuses a directory that was written for another count.
    is_resumed = any(found == count for shards in stored.values() for _, found in shards)
    if not is_resumed or options.service.salvage or options.service.restore:
        return
    for index, peer in enumerate(peers):
        if (index, count) not in stored[peer.host]:
            raise InvalidInput(
                f"data_dir holds an earlier run, but on {peer.host}, the node of shard {index}, "
                f"{data_dir} has no {directory.shard_name(index, count)}. Copy that folder there, "
                "choose the earlier nodes with resources, or use shared storage. If the folder is "
                "lost, salvage=True starts that shard empty."
            )


def source(options: Options, peers: list[Address], index: int) -> OptionSources:
    """For one shard, to be read by `own_options`."""
    given = options.service.model_dump(exclude_unset=True)
    paths = {  # a worker's folder is not the caller's
        name: Path(os.path.expanduser(value)).absolute()
        for name, value in given.items()
        if isinstance(value, Path)
    }
    http_port = options.service.http_port
    own = {
        "http_port": http_port and http_port + index,
        "host": given.get("host", peers[index].host),
        "port": peers[index].port,
        "shards": 1,
        "peers": [str(peer) for peer in peers],
        "shard_index": index,
    }
    return _with_keywords(options.source, paths | own)


def own_options(source: OptionSources, is_restart: bool) -> Options:
    """On the shard's machine, whose data directory has a say, and whose environment has none."""
    if is_restart:  # the user's consent was for the first start
        source = _with_keywords(source, {"salvage": False, "allow_drop": False})
    options = resolve(with_stored(source, is_restart))
    hosts = [peer.host for peer in address.parse(options.service.peers)]
    return options._replace(neighbours=hosts.count(hosts[source.keywords["shard_index"]]) - 1)


def _with_keywords(source: OptionSources, keywords: dict[str, Any]) -> OptionSources:
    return source._replace(keywords={**source.keywords, **keywords})
