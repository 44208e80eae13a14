"""Finds a service's shards, from the address of any one or in a rendezvous.

It also checks that the shards belong together.

A channel backs off for up to two minutes from a name that does not resolve, and the kernel ever
longer from a host that does not answer. So each search also tries a new channel every second.
"""

import re
import time
from typing import NamedTuple

from apex_replay._deadlines import Deadline
from apex_replay._remote.grpc_transport import Dial
from apex_replay._remote.link import Link
from apex_replay_core import VERSION
from apex_replay_core.errors import InvalidInput, ReplayTimeout, Unavailable
from apex_replay_core.net import address
from apex_replay_core.net.address import Address, Place
from apex_replay_core.net.rendezvous import Rendezvous
from apex_replay_proto.v1 import replay_pb2 as pb

# How long a shard has to say who it is before it counts as down.
DESCRIBE_S = 5.0
NEW_CHANNEL_EVERY_S = 1.0

# What a client's `address` says.
Given = list[Address] | Rendezvous


class FoundService(NamedTuple):
    links: list[Link]  # by index; those that answered are up
    reference: pb.DescribeResponse  # of the first that answered
    has_guessed_ports: bool


class Discovery:
    """Owns every link that a client has opened. One thread at a time calls `attempt`.

    `close` may come from any other, with no lock: whichever of the two runs last closes a new link.
    """

    def __init__(self, given: Given, table: str, dial: Dial) -> None:
        self.given = given
        self.problem = "it has not been tried"
        self.has_connected = False
        self._table = table
        self._dial = dial
        self._tried: dict[Place, Link] = {}  # since the service was last found
        self._found: list[Link] = []
        self._dialled_at = time.monotonic()
        self._is_closed = False

    def attempt(self, deadline: Deadline, through: Address | None = None) -> FoundService | None:
        """None if nothing answers. The links are new each time that it finds the service.

        `through` is where a shard is known to be, which is then asked in place of those given.
        """
        began_at = time.monotonic()
        asked = self._links_to_ask(through)
        if not (answered := self._ask(asked, deadline)):
            self._note_silence(asked)
            return None
        reference = answered[0].description
        _check_release(answered[0], reference)
        links = asked
        has_guessed_ports = False
        if isinstance(self.given, list):
            links = self._complete(self.given, asked, answered, deadline)
            has_guessed_ports = bool(reference.service_id) and not _is_list_of_all(
                self.given, answered[0]
            )
        for index, link in enumerate(links):
            link.index = index
        for link in answered:
            link.index = link.index if link in links else link.description.shard_index
            check_member(link, link.description, reference, same_run=True)
        for link in links:
            link.is_up = link in answered
            link.down_since = began_at
        self._found = [*self._found, *links]
        self._close_tried(but=links)
        self._tried = {}
        return FoundService(links, reference, has_guessed_ports)

    def close(self) -> None:
        self._is_closed = True
        for link in [*self._tried.values(), *self._found]:
            link.transport.close()

    def _links_to_ask(self, through: Address | None) -> list[Link]:
        if isinstance(self.given, list):
            return [self._open(Place(each)) for each in ([through] if through else self.given)]
        try:
            places = self.given.all_places()
        except Unavailable as error:
            self.problem = str(error)
            return []
        links = list(map(self._open, places))
        self._close_tried(but=links)  # they were for files that an earlier job had left
        return links

    def _note_silence(self, asked: list[Link]) -> None:
        if not asked:
            return
        self.problem = "; ".join(link.problem for link in asked)
        if time.monotonic() > self._dialled_at + NEW_CHANNEL_EVERY_S:
            self._dialled_at = time.monotonic()
            for link in set(asked):
                link.replace_transport(link.new_transport())
                self._check_open(link)

    def _complete(
        self, given: list[Address], asked: list[Link], answered: list[Link], deadline: Deadline
    ) -> list[Link]:
        """A link for each shard, by index. It asks the new ones, and updates `answered`."""
        first = answered[0]
        reference = first.description
        is_listed = _is_list_of_all(given, first)
        addresses = given if is_listed else _shard_addresses(first.address, reference)
        links = [self._open(Place(each)) for each in addresses]
        answered += self._ask([link for link in links if link not in asked], deadline)
        if is_listed:
            return _in_order(links)
        # The name dialled may stand for any shard, so a peer's own is better if it works.
        own = links[reference.shard_index]
        if own.description.stats.instance_id != reference.stats.instance_id:
            links[reference.shard_index] = first
            if own in answered:
                answered.remove(own)
        return links

    def _open(self, place: Place) -> Link:
        if place not in self._tried:
            self.has_connected = True
            self._tried[place] = Link(place, self._dial)
        self._check_open(self._tried[place])
        return self._tried[place]

    def _close_tried(self, but: list[Link]) -> None:
        for link in [link for link in self._tried.values() if link not in but]:
            link.transport.close()
            del self._tried[link.place]

    def _check_open(self, link: Link) -> None:
        if self._is_closed:
            link.transport.close()
            raise Unavailable("the client is closed")

    def _ask(self, links: list[Link], deadline: Deadline) -> list[Link]:
        # A frozen shard must leave the caller some time with the others.
        timeout_s = min(deadline.remaining_s() / (2 if len(links) > 1 else 1), DESCRIBE_S)
        request = pb.DescribeRequest(table=self._table)
        replies = [link.transport.describe(request, timeout_s) for link in links]
        answered = []
        for link, reply in zip(links, replies, strict=True):
            try:
                link.note_description(reply.result())
                answered.append(link)
            except Unavailable as error:
                link.note_problem(error)
            except ReplayTimeout:
                link.note_problem(link.problem or f"{link.address} does not answer")
        return answered


def _is_list_of_all(given: list[Address], answered: Link) -> bool:
    return len(given) == answered.description.shard_count and answered.address in given


def _shard_addresses(answered: Address, first: pb.DescribeResponse) -> list[Address]:
    """An address for each shard, by index."""
    if first.peers:
        return address.parse(list(first.peers))
    if not first.service_id and first.shard_count > 1:
        raise InvalidInput(
            f"{answered} is one of {first.shard_count} peers that meet in a rendezvous; connect "
            'to "file:DIR", with the folder that they were given'
        )
    base = answered.port - first.shard_index
    if not 1 <= base <= 65536 - first.shard_count:
        raise InvalidInput(
            f"{answered} is shard {first.shard_index} of {first.shard_count}, so the others cannot "
            "be on the ports beside it; give every shard's address, separated by commas"
        )
    return [Address(answered.host, base + index) for index in range(first.shard_count)]


def _in_order(links: list[Link]) -> list[Link]:
    """Sorts the user's list by the indices that its shards told. The rest fill the gaps."""
    told: dict[int, Link] = {}
    for link in links:
        index = link.description.shard_index
        if link.description.shard_count == len(links) and told.setdefault(index, link) is not link:
            raise InvalidInput(f"{told[index].address} and {link.address} are both shard {index}")
    others = (link for link in links if link not in told.values())
    return [told.get(index) or next(others) for index in range(len(links))]


def _check_release(link: Link, found: pb.DescribeResponse) -> None:
    """The protocol only grows, so a service of this release or of any later one fits."""

    def major_and_minor(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:2]]

    if major_and_minor(found.version) < major_and_minor(VERSION):
        raise InvalidInput(
            f"the shard at {link.address} runs apex-replay {found.version:.20}, which is older "
            f"than this client's {VERSION}. Upgrade the service, or install its release here."
        )


def check_member(
    link: Link, found: pb.DescribeResponse, reference: pb.DescribeResponse, same_run: bool
) -> None:
    """Refuses a shard that is not the expected one of the service that `reference` describes."""
    _check_release(link, found)
    expected = (link.index, reference.shard_count)
    other_service = same_run and found.service_id != reference.service_id
    if (found.shard_index, found.shard_count) != expected or other_service:
        whose = " of another service" if other_service else ""
        raise InvalidInput(
            f"expected shard {link.index} of {reference.shard_count} at {link.address}, but found "
            f"shard {found.shard_index} of {found.shard_count}{whose}. Publish the shards' ports "
            "in order, or give every shard's address, separated by commas."
        )
    if found.peers != reference.peers:
        raise InvalidInput(
            f"the shard at {link.address} is of another service: its peers are "
            f"{','.join(found.peers) or 'none'}, but those of shard {reference.shard_index} are "
            f"{','.join(reference.peers) or 'none'}. Give each job ports of its own, and all of a "
            "job's shards the same list of peers."
        )
    if found.may_change_settings or reference.may_change_settings:
        return  # new settings may reach one after the other
    for name in pb.TableSettings.DESCRIPTOR.fields_by_name:
        ours = getattr(reference.settings, name)
        theirs = getattr(found.settings, name)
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
