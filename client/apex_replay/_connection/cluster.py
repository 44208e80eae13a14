"""A client's view of one table of a service: its shards, which are up, and what they last said.

A shard is down from a failed call until it answers again, which a thread of its own waits for.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from apex_replay._access import Access
from apex_replay._connection import discovery
from apex_replay._connection.link import Link
from apex_replay._connection.redial import describe_when_back
from apex_replay._flow.deadlines import Condition, Deadline, Obstacle, log, start_thread
from apex_replay._inputs.warn_once import WarnOnce
from apex_replay_proto import names
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.net.address import Address
from apex_replay_proto.v1 import replay_pb2 as pb

# How long a shard has to say who it is before it counts as down.
_DESCRIBE_S = 5.0
# As much for one that has just answered as a new run, after which the probe takes over.
_AFTER_RESTART_S = 1.0
_RETRY_PAUSE_S, _REDIAL_S = 0.05, 1.0
# Waits wake this often: for Ctrl-C on Windows, and for changes that nobody announces.
_WAKE_S = 0.1

Result = TypeVar("Result")


def _new_sender() -> pb.Sender:
    name = f"{socket.gethostname()}:{os.getpid()}".encode(errors="replace").decode()
    return pb.Sender(id=secrets.randbits(64) or 1, name=name)


def _has_restarted(link: Link, said: pb.DescribeResponse | None) -> bool:
    return said is not None and said.stats.instance_id != link.description.stats.instance_id


class Cluster:
    def __init__(self, given: list[Address], table: str, access: Access) -> None:
        self.table = table
        self.links: list[Link] = []  # by shard index; empty until the service has been found
        self.schema: Schema | None = None  # as last heard
        self.is_closed = self.is_forked = False
        self.given = given
        self.sender = _new_sender()
        self.warn = WarnOnce()
        self._opened: dict[Address, Link] = {}
        self._access = access
        self._reference = pb.DescribeResponse()
        self._problem = "it has not been tried"
        self._has_seen_all = self._has_guessed_ports = False
        self._dialled_at = time.monotonic()
        self._finding = threading.Lock()
        self._changed = Condition()

    @property
    def settings(self) -> pb.TableSettings:
        return self._reference.settings

    @property
    def is_queue(self) -> bool:
        return self.settings.sampler == names.QUEUE

    @property
    def is_paced(self) -> bool:
        """Whether writers and readers may have to wait for each other."""
        return self.is_queue or self.settings.samples_per_insert > 0

    def note_fork(self) -> None:
        """In a forked child. A client that has not connected yet is as good as new."""
        self.is_forked = bool(self._opened)
        self.sender = _new_sender()

    def live(self) -> list[Link]:
        """The shards to use now.

        If their ports were guessed from one address, there are none until each has answered once:
        one that never does is behind an unpublished port, and to go on would leave out its items.
        """
        links = [link for link in self.links if link.is_up]
        return links if self._has_seen_all or not self._has_guessed_ports else []

    def wait(
        self,
        changed: Condition,
        is_done: Callable[[], object],
        obstacle: Obstacle,
        deadline: Deadline,
    ) -> None:
        """Waits until `is_done()`, or raises if time runs out or the client is closed."""
        with changed:
            while not is_done():
                self.check_open()
                deadline.check(obstacle)
                changed.wait(deadline.remaining_s(_WAKE_S))

    def wait_for_live(self, deadline: Deadline) -> list[Link]:
        self.find(deadline)
        with self._changed:
            self.wait(self._changed, self.live, self.obstacle, deadline)
            return self.live()

    def wait_for_all(self, links: Collection[Link], deadline: Deadline) -> None:
        def down() -> Link | None:
            return next((link for link in links if not link.is_up), None)

        self.wait(self._changed, lambda: not down(), lambda: self.obstacle(down()), deadline)

    def obstacle(self, link: Link | None = None) -> ReplayError:
        """Why `link`, or else the service, cannot be reached."""
        link = link or next((link for link in self.links if not link.is_up), None)
        problem = link.problem if link else self._problem
        if link and self._has_guessed_ports and not self._has_seen_all:
            problem = f"{discovery.missing_port(link, len(self.links))}. {problem}"
        where = ",".join(map(str, self.given))
        return Unavailable(f"waiting for the service at {where}: {problem}")

    def check_open(self) -> None:
        if self.is_closed:
            raise Unavailable("the client is closed")
        if self.is_forked:
            raise InvalidInput(
                "this client connected before the process forked, which gRPC does not survive; "
                "make it in the process that uses it, and start processes with 'spawn'"
            )

    def find(self, deadline: Deadline) -> None:
        """Waits until the service has been found, though some of its shards may be down."""
        while not self.try_to_find(deadline):
            deadline.pause(_RETRY_PAUSE_S, self.obstacle)

    def try_to_find(self, deadline: Deadline) -> bool:
        self.check_open()
        if not self.links and self._finding.acquire(timeout=deadline.remaining_s(_DESCRIBE_S)):
            try:
                if not self.links:
                    self._discover(deadline)
            finally:
                self._finding.release()
        return bool(self.links)

    def heard(self, link: Link, stats: pb.Stats) -> None:
        if stats.instance_id == link.stats.instance_id:
            link.stats = stats
            return
        # A restart may have brought other settings, or another shard, to this address.
        try:
            self.describe([each for each in self.links if each.is_up], Deadline(_AFTER_RESTART_S))
        except ReplayError:
            if stats.instance_id != link.stats.instance_id:
                self.mark_down(link, "it restarted")

    def mark_down(self, link: Link, problem: object) -> None:
        with self._changed:
            link.problem = str(problem)
            if not link.is_up or self.is_closed:
                return
            link.is_up = False
        link.note_failure(problem)
        log.warning("shard %d is down: %s", link.index, problem)
        start_thread("probe", self._probe, link)

    def describe(self, links: Iterable[Link], deadline: Deadline) -> list[Link]:
        """Refreshes what is known of these shards, and returns those that answered."""
        request = pb.DescribeRequest(table=self.table)
        answers = self.call_each("Describe", dict.fromkeys(links, request), deadline)
        for link, description in answers.items():
            try:
                self._accept(link, description, answers)
            except InvalidInput as error:
                self.mark_down(link, error)
        answers = {link: answer for link, answer in answers.items() if link.is_up}
        if first := next((a for a in answers.values() if a.HasField("schema")), None):
            if self.schema is None or self.schema.id != first.stats.schema_id:
                self.schema = Schema.from_proto(first.schema)
            self.schema = self.schema.with_key_order(first.key_order)
        elif answers:
            self.schema = None
        return list(answers)

    def describe_live(self, deadline: Deadline) -> list[Link]:
        while not (links := self.describe(self.wait_for_live(deadline), deadline)):
            deadline.check(self.obstacle)
        return links

    def register(self, schema: Schema, deadline: Deadline) -> None:
        """Fixes the schema on the live shards, from the lowest, unless one has another."""
        links = self.describe_live(deadline)
        fixed = [link.description for link in links if link.description.HasField("schema")]
        for description in fixed:
            Schema.from_proto(description.schema).check_same(schema)
        key_order = fixed[0].key_order if fixed else schema.key_order
        for link in links:
            request = pb.RegisterRequest(table=self.table, schema=schema.proto, key_order=key_order)
            for answer in self.call_each("Register", {link: request}, deadline).values():
                key_order = answer.key_order
        self.schema = schema.with_key_order(key_order)

    def call_each(
        self, method: str, requests: Mapping[Link, Any], deadline: Deadline
    ) -> dict[Link, Any]:
        """Makes the calls side by side. A shard that fails is marked down, and left out."""
        calls = {
            link: link.start(method, request, deadline.for_grpc())
            for link, request in requests.items()
        }
        answers = {}
        try:
            for link, call in calls.items():
                try:
                    answers[link] = call.result()
                except Unavailable as error:
                    self.mark_down(link, error)
        finally:
            for call in calls.values():
                call.cancel()
        return answers

    def call_all(self, method: str, requests: Mapping[Link, Any], deadline: Deadline) -> list[Any]:
        """Makes calls that are safe to repeat, waiting for any shard that is down."""
        answers: dict[Link, Any] = {}
        while left := {link: r for link, r in requests.items() if link not in answers}:
            self.wait_for_all(left, deadline)
            answers |= self.call_each(method, left, deadline)
        for link, answer in answers.items():
            self.heard(link, answer.stats)
        return list(answers.values())

    def persist(self, link: Link, attempt: Callable[[], Result], deadline: Deadline) -> Result:
        """Repeats `attempt`, which calls this shard, until the shard is there for it."""
        while True:
            self.wait_for_all([link], deadline)
            try:
                return attempt()
            except Unavailable as error:
                self.mark_down(link, error)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
        for link in list(self._opened.values()) if not self.is_forked else ():
            link.close()

    def _open(self, address: Address) -> Link:
        with self._changed:
            self.check_open()
            return self._opened.get(address) or self._opened.setdefault(
                address, Link(address, self._access)
            )

    def _discover(self, deadline: Deadline) -> None:
        asked = [self._open(address) for address in self.given]
        answered = self._ask(asked, deadline)
        if not answered:
            self._problem = "; ".join(link.problem for link in asked)
            if time.monotonic() > self._dialled_at + _REDIAL_S:  # see _redial.py
                self._dialled_at = time.monotonic()
                with self._changed:
                    for address in set(self.given):
                        self._opened[address].close()
                        self.check_open()
                        self._opened[address] = Link(address, self._access)
            return
        reference = answered[0].description
        addresses = discovery.shard_addresses(self.given, answered[0].address, reference)
        links = [self._open(address) for address in addresses]
        answered += self._ask([link for link in links if link not in asked], deadline)
        if addresses is self.given:
            links = discovery.in_order(links)
        else:
            # The name dialled may stand for any shard, so a peer's own is better if it works.
            own = links[reference.shard_index]
            if own.description.stats.instance_id != reference.stats.instance_id:
                links[reference.shard_index] = answered[0]
                answered = [link for link in answered if link is not own]
        for index, link in enumerate(links):
            link.index = index
        for link in answered:
            link.index = link.index if link in links else link.description.shard_index
            discovery.check_member(link, link.description, reference, same_run=True)
        self._reference = reference
        self._has_guessed_ports = bool(reference.service_id) and addresses is not self.given
        for link in links:
            if link in answered:
                link.stats, link.is_up = link.description.stats, True
                if (said := link.description).HasField("schema") and self.schema is None:
                    self.schema = Schema.from_proto(said.schema, said.key_order)
            elif not self._has_guessed_ports:
                log.warning("shard %d is down: %s", link.index, link.problem)
        self._has_seen_all = all(link.is_up for link in links)
        self.links = links
        for link in set(links) - set(answered):
            start_thread("probe", self._probe, link)

    def _ask(self, links: list[Link], deadline: Deadline) -> list[Link]:
        # A frozen shard must leave the caller some time with the others.
        timeout_s = min(deadline.remaining_s() / (2 if len(links) > 1 else 1), _DESCRIBE_S)
        request = pb.DescribeRequest(table=self.table)
        calls = [link.start("Describe", request, timeout_s) for link in links]
        answered = []
        for link, call in zip(links, calls, strict=True):
            try:
                link.description = call.result()
                answered.append(link)
            except Unavailable as error:
                link.problem = str(error)
            except ReplayTimeout:
                link.problem = link.problem or f"{link.address} does not answer"
        return answered

    def _accept(
        self, link: Link, description: pb.DescribeResponse, news: Mapping[Link, pb.DescribeResponse]
    ) -> None:
        """Takes what a shard says of itself, or raises if it has restarted as the wrong one.

        `news` is what other shards have said in the same moment.
        """
        with self._changed:
            if _has_restarted(link, description):
                # A service restarted as a whole may have new settings, which then hold.
                others = (o for o in self.links if o is not link and o.is_up)
                said = (o.description for o in others if not _has_restarted(o, news.get(o)))
                reference = next(said, description)
                if description.shard_count != len(self.links):
                    reference = self._reference
                discovery.check_member(link, description, reference, not self._has_seen_all)
                self._reference = reference
                if link.description.shard_count:
                    fate = "its earlier items are gone"
                    if description.has_data_dir:
                        fate = f"has {description.stats.size:,} items from its data directory"
                    log.warning("shard %d restarted, and %s", link.index, fate)
            link.description, link.stats = description, description.stats

    def _probe(self, link: Link) -> None:
        while not self.is_closed:
            try:
                description = describe_when_back(link, self.table, lambda: not self.is_closed)
                self._accept(link, description, {})
            except ReplayError as error:
                if isinstance(error, InvalidInput) and str(error) != link.problem:
                    log.warning("shard %d stays down: %s", link.index, error)
                link.problem = str(error)
                time.sleep(4 * _RETRY_PAUSE_S)
                continue
            log.info("shard %d is up", link.index)
            link.note_return()
            with self._changed:
                link.is_up = True
                self._has_seen_all |= all(other.is_up for other in self.links)
                self._changed.notify_all()
            break
        if self.is_closed:
            link.close()  # it may have taken a new channel since
