"""Finds a service's shards from the address of any one, and checks that they belong together."""

from apex_replay._connection.link import Link
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.net import address
from apex_replay_proto.net.address import Address
from apex_replay_proto.v1 import replay_pb2 as pb


def shard_addresses(
    given: list[Address], answered: Address, first: pb.DescribeResponse
) -> list[Address]:
    """An address for each shard, by index as far as that is known before they answer."""
    if len(given) == first.shard_count:
        return given
    if first.peers:
        return address.parse(list(first.peers))
    base = answered.port - first.shard_index
    if not 1 <= base <= 65536 - first.shard_count:
        raise InvalidInput(
            f"{answered} is shard {first.shard_index} of {first.shard_count}, so the others cannot "
            "be on the ports beside it; give every shard's address, separated by commas"
        )
    return [Address(answered.host, base + index) for index in range(first.shard_count)]


def in_order(links: list[Link]) -> list[Link]:
    """Sorts the user's list by the indices that its shards told. The rest fill the gaps."""
    told: dict[int, Link] = {}
    for link in links:
        index = link.description.shard_index
        if link.description.shard_count == len(links) and told.setdefault(index, link) is not link:
            raise InvalidInput(f"{told[index].address} and {link.address} are both shard {index}")
    others = (link for link in links if link not in told.values())
    return [told.get(index) or next(others) for index in range(len(links))]


def check_member(
    link: Link, found: pb.DescribeResponse, reference: pb.DescribeResponse, same_run: bool
) -> None:
    """Refuses a shard that is not the expected one of the service that `reference` describes."""
    expected = (link.index, reference.shard_count)
    other_service = same_run and found.service_id != reference.service_id
    if (found.shard_index, found.shard_count) != expected or other_service:
        whose = " of another service" if other_service else ""
        raise InvalidInput(
            f"expected shard {link.index} of {reference.shard_count} at {link.address}, but found "
            f"shard {found.shard_index} of {found.shard_count}{whose}. Publish the shards' ports "
            "in order, or give every shard's address, separated by commas."
        )
    for name in pb.TableSettings.DESCRIPTOR.fields_by_name:
        ours, theirs = getattr(reference.settings, name), getattr(found.settings, name)
        if ours != theirs:
            raise InvalidInput(
                f"the shards disagree on {name}: shard {link.index} at {link.address} has "
                f"{theirs}, shard {reference.shard_index} has {ours}. Start them with the same "
                "table options."
            )


def missing_port(link: Link, count: int) -> str:
    first = link.address.port - link.index
    return (
        f"shard {link.index} of {count} does not answer on port {link.address.port}. If the "
        f"service is in a container or behind a tunnel, publish port {link.address.port} as well "
        f"(all of {first}-{first + count - 1}), or give every shard's address"
    )
