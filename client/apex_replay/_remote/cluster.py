"""A client's connection to one table of a service: its shards, and which of them are up.

A shard is down from a failed call until it answers again, which a thread of its own waits for.
If the service comes back with another number of shards, every link is retired, and new ones follow.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol, TypeVar

from apex_replay._deadlines import WAKE_S, Deadline, Obstacle, deadline_in, log, pause
from apex_replay._guard import Guard
from apex_replay._remote import discovery, probing
from apex_replay._remote.discovery import Given
from apex_replay._remote.grpc_calls import GrpcReply
from apex_replay._remote.grpc_transport import Dial, JobIds
from apex_replay._remote.link import Link
from apex_replay._remote.threads import Condition, start_thread
from apex_replay._table_view import Resharded, TableView, has_several_distributions, new_sender
from apex_replay_core.errors import AccessDenied, InvalidInput, ReplayError, Unavailable
from apex_replay_core.net.address import Address
from apex_replay_core.net.rendezvous import Rendezvous
from apex_replay_proto.v1 import replay_pb2 as pb

# How long shards have to describe themselves after one has answered as a new run.
_AFTER_RESTART_S = 1.0
# How long a reader waits for the other shards, once one has taken other sampling options.
_CHANGE_OF_OPTIONS_S = 2.0
_RETRY_PAUSE_S = 0.05
_CLOSE_S = 1.0


class _HasStats(Protocol):
    @property
    def stats(self) -> pb.Stats: ...


Result = TypeVar("Result")
Answer = TypeVar("Answer", bound=_HasStats)


def _has_restarted(link: Link, said: pb.DescribeResponse | None) -> bool:
    return said is not None and said.stats.instance_id != link.description.stats.instance_id


class Cluster(TableView[Link]):
    """Owns a client's links, and their health. All of the client's threads use it.

    A shard goes up or down, or is found to have restarted, under `_changed`. `_finding` lets one
    thread at a time look for the service; the others wait for it no longer than their deadlines.
    """

    def __init__(self, guard: Guard, given: Given, table: str, dial: Dial, job_ids: JobIds) -> None:
        super().__init__(table, new_sender())
        self.guard = guard
        self.given = given
        self.address = ",".join(map(str, given)) if isinstance(given, list) else str(given)
        # Called, in any thread and with no lock held, when a shard goes up or down, and at close.
        self.listeners: list[Callable[[], None]] = []
        self._job_ids = job_ids  # which `dial`'s transports send
        self._discovery = discovery.Discovery(given, table, dial)
        self._reference = pb.DescribeResponse()  # what every shard must agree with
        self._has_seen_all = False
        self._has_guessed_ports = False
        self._needs_all_at_first = False
        self._options_changed_at = time.monotonic()
        self._finding = threading.Lock()
        self._changed = Condition()
        guard.on_fork.append(self._take_new_name)

    def has_connected(self) -> bool:
        return self._discovery.has_connected

    def addresses(self) -> list[Address]:
        """Of its shards, as far as they are known without a call."""
        if isinstance(self.given, list):
            return [link.address for link in self.shards] or self.given
        try:
            return [place.address for place in self.given.places() if place]
        except ReplayError:
            return []

    def live(self) -> list[Link]:
        """The shards to use now.

        If their ports were guessed from one address, there are none until each has answered once:
        one that never does is behind an unpublished port, and to go on would leave out its items.
        So too in a rendezvous, where one that has not answered is probably still starting.
        """
        links = [link for link in self.shards if link.is_up]
        return links if self._has_seen_all or not self._needs_all_at_first else []

    def waits_for_same_options(self) -> bool:
        is_recent = time.monotonic() < self._options_changed_at + _CHANGE_OF_OPTIONS_S
        return is_recent and has_several_distributions(self.live())

    def obstacle(self, link: Link | None = None) -> ReplayError:
        """Why `link`, or else the service, cannot be reached."""
        link = link or next((link for link in self.shards if not link.is_up), None)
        problem = link.problem if link else self._discovery.problem
        if link and self._has_guessed_ports and not self._has_seen_all:
            problem = f"{discovery.missing_port(link, len(self.shards))}. {problem}"
        return Unavailable(f"waiting for the service at {self.address}: {problem}")

    def check_reachable(self) -> None:
        """Raises if it is of no use to wait for a shard."""
        self.guard.check_connected()
        if self.shards and all(link.is_denied for link in self.shards):
            raise AccessDenied(self.shards[0].problem)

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
                self.check_reachable()
                deadline.check(obstacle)
                changed.wait(deadline.remaining_s(WAKE_S))

    def wait_for_live(self, deadline: Deadline) -> list[Link]:
        self.find(deadline)
        with self._changed:
            self.wait(self._changed, self.live, self.obstacle, deadline)
            return self.live()

    def wait_for_all(self, links: Collection[Link], deadline: Deadline) -> None:
        """Raises Resharded if they will never be back."""

        def down() -> Link | None:
            return next((link for link in links if not link.is_up), None)

        def are_up() -> bool:
            if any(link.is_retired for link in links):
                raise self.resharded()
            return not down()

        self.wait(self._changed, are_up, lambda: self.obstacle(down()), deadline)

    def resharded(self) -> Resharded:
        return Resharded(
            f"the service at {self.address} has come back with a shard count of "
            f"{len(self.shards)} during this call; make the call again"
        )

    def across_reshards(self, attempt: Callable[[list[Link]], Result]) -> Result:
        """Calls `attempt` with the shards, and again with the new ones after any reshard."""
        while True:
            with contextlib.suppress(Resharded):
                return attempt(self.shards)

    def find(self, deadline: Deadline) -> None:
        """Waits until the service has been found, though some of its shards may be down."""
        while not self.try_to_find(deadline):
            pause(deadline, _RETRY_PAUSE_S, self.obstacle)

    def try_to_find(self, deadline: Deadline) -> bool:
        self.guard.check_connected()
        if not self.shards and self._finding.acquire(
            timeout=deadline.remaining_s(discovery.DESCRIBE_S)
        ):
            try:
                if not self.shards and (found := self._discovery.attempt(deadline)):
                    self._take_found(found)
            finally:
                self._finding.release()
        return bool(self.shards)

    def note_stats(self, link: Link, stats: pb.Stats) -> None:
        if stats.instance_id == link.stats.instance_id:
            if stats.law_id != link.stats.law_id:
                self._options_changed_at = time.monotonic()
            link.stats = stats
            if stats.settings_id == link.description.stats.settings_id:
                return
        # It has other settings now; or a restart may have brought those, or another shard, here.
        try:
            self.describe(
                [each for each in self.shards if each.is_up], deadline_in(_AFTER_RESTART_S)
            )
        except ReplayError:
            if stats.instance_id != link.stats.instance_id:
                self.mark_down(link, "it restarted")

    def mark_down(self, link: Link, problem: object) -> None:
        with self._changed:
            if not link.is_up or self.guard.is_closed:
                return
            link.note_problem(problem)
            link.note_down(problem)
        start_thread("probe", probing.probe, self, link)
        log.warning("shard %d is down: %s", link.index, problem)
        self._announce()

    def describe(self, links: Iterable[Link], deadline: Deadline) -> list[Link]:
        """Refreshes what is known of these shards, and returns those that answered."""
        request = pb.DescribeRequest(table=self.table)
        answers = self.call_each(
            links, lambda link: link.transport.describe(request, deadline.remaining_s())
        )
        answered = self.take_descriptions(answers)
        self.note_schema([answers[link] for link in answered])
        return answered

    def describe_live(self, deadline: Deadline) -> list[Link]:
        while not (links := self.describe(self.wait_for_live(deadline), deadline)):
            deadline.check(self.obstacle)
        return links

    def describe_reachable(self, deadline: Deadline) -> list[Link]:
        """As `describe_live`, and it also works while a guessed port has never answered."""
        self.find(deadline)
        deadline = deadline.at_least(1.0)  # a frozen shard may have taken all the time
        while not (links := self.describe([link for link in self.shards if link.is_up], deadline)):
            self.check_reachable()
            pause(deadline, _RETRY_PAUSE_S, self.obstacle)
        return links

    def describe_all(self, deadline: Deadline) -> None:
        """Refreshes what is known of every shard, waiting for any that is down."""
        self.find(deadline)

        def describe(links: list[Link]) -> None:
            self.wait_for_all(links, deadline)
            while len(self.describe(links, deadline)) < len(links):
                self.wait_for_all(links, deadline)

        self.across_reshards(describe)

    def take_descriptions(self, answers: Mapping[Link, pb.DescribeResponse]) -> list[Link]:
        """Returns the shards that are still up. One that has restarted as the wrong one is not."""
        for link, description in answers.items():
            try:
                self._accept(link, description, answers)
            except InvalidInput as error:
                self.mark_down(link, error)
        return [link for link in answers if link.is_up]

    def call_each(
        self, links: Iterable[Link], call: Callable[[Link], GrpcReply[Result]]
    ) -> dict[Link, Result]:
        """Makes the calls side by side. A shard that fails is marked down, and left out."""
        replies = {link: call(link) for link in links}
        answers = {}
        try:
            for link, reply in replies.items():
                try:
                    answers[link] = reply.result()
                except Unavailable as error:
                    self.mark_down(link, error)
        finally:
            for reply in replies.values():
                reply.cancel()
        return answers

    def call_all(
        self, links: Collection[Link], call: Callable[[Link], GrpcReply[Answer]], deadline: Deadline
    ) -> list[Answer]:
        """Makes calls that are safe to repeat, waiting for any shard that is down."""
        answers: dict[Link, Answer] = {}
        while left := [link for link in links if link not in answers]:
            self.guard.check_connected()
            self.wait_for_all(left, deadline)
            answers |= self.call_each(left, call)
        for link, answer in answers.items():
            self.note_stats(link, answer.stats)
        return list(answers.values())

    def persist(self, link: Link, attempt: Callable[[], Result], deadline: Deadline) -> Result:
        """Repeats `attempt`, which calls this shard, until the shard is there for it."""
        while True:
            self.guard.check_connected()
            self.wait_for_all([link], deadline)
            try:
                return attempt()
            except Unavailable as error:
                self.mark_down(link, error)

    def close(self) -> None:
        """For the backend, once the guard is closed."""
        if not self.guard.is_forked:
            self._announce()
            self.listeners = []  # which refer back to this
            # If a signal handler or Ctrl-C has cut into grpcio, closing a channel may never end.
            try:
                start_thread("close", self._discovery.close).join(_CLOSE_S)
            except RuntimeError:
                # Early versions of Python 3.12 start no thread at exit. grpcio would then wait for
                # one for ever when its channel was collected, so that must never happen.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._discovery))

    # For the thread that waits for a shard that is down

    def needs(self, link: Link) -> bool:
        return not (self.guard.is_closed or link.is_retired)

    def mark_up(self, link: Link, description: pb.DescribeResponse) -> None:
        """Raises InvalidInput if it has come back as the wrong shard."""
        self._accept(link, description, {})
        link.note_return()
        with self._changed:
            link.is_up = not link.is_retired
            self._has_seen_all |= all(other.is_up for other in self.shards)
        log.info("shard %d is up", link.index)
        self._announce()

    def note_new_start(self) -> None:
        """The whole service is starting again, so `live` waits for all of it."""
        with self._changed:
            self._has_seen_all = all(link.is_up for link in self.shards)

    def find_again(self, link: Link, through: Address | None) -> None:
        """Replaces all links, unless another one's thread has. Raises if that must wait."""
        with self._finding:
            if not self.needs(link):
                return
            if not (found := self._discovery.attempt(deadline_in(None), through)):
                raise Unavailable(self._discovery.problem)
            old = self.shards
            log.warning("the service has gone from %d shards to %d", len(old), len(found.links))
            self._take_found(found)
        # A call that was planned just before may still begin, and must fail as a shard's would.
        time.sleep(_CLOSE_S)
        for each in old:
            each.transport.close()

    def _take_new_name(self) -> None:
        """Each forked copy of a client is a sender of its own."""
        self.sender = new_sender()

    def _announce(self) -> None:
        self._changed.announce()
        for listener in self.listeners:
            listener()

    def _take_found(self, found: discovery.FoundService) -> None:
        up = [link for link in found.links if link.is_up]
        down = [link for link in found.links if not link.is_up]
        with self._changed:
            self._reference = found.reference
            self.settings = found.reference.settings
            self._has_guessed_ports = found.has_guessed_ports
            self._needs_all_at_first = found.has_guessed_ports or isinstance(self.given, Rendezvous)
            self._has_seen_all = not down
            for link in up:
                self._note_job(link)
            self.note_schema([link.description for link in up])
            self.replace_shards(found.links)  # last: other threads take it to mean all is ready
        for link in down:
            start_thread("probe", probing.probe, self, link)
            if not self._needs_all_at_first:
                log.warning("shard %d is down: %s", link.index, link.problem)
        self._announce()

    def _accept(
        self, link: Link, description: pb.DescribeResponse, news: Mapping[Link, pb.DescribeResponse]
    ) -> None:
        """Takes what a shard says of itself, or raises if it has restarted as the wrong one.

        `news` is what other shards have said in the same moment.
        """
        with self._changed:
            if link.is_retired:
                return
            if _has_restarted(link, description):
                # A service restarted as a whole may have new settings, which then hold.
                others = (o for o in self.shards if o is not link and o.is_up)
                said = (o.description for o in others if not _has_restarted(o, news.get(o)))
                reference = next(said, description)
                if description.shard_count != len(self.shards):
                    reference = self._reference
                discovery.check_member(link, description, reference, not self._has_seen_all)
                self._reference = reference
                self.settings = reference.settings
                if link.description.shard_count:
                    fate = "its earlier items are gone"
                    if description.has_data_dir:
                        fate = f"has {description.stats.size:,} items from its data directory"
                    log.warning("shard %d restarted, and %s", link.index, fate)
            elif description.settings != link.description.settings:
                self._reference = description
                self.settings = description.settings
                self._options_changed_at = time.monotonic()
            link.note_description(description)
            self._note_job(link)

    def _note_job(self, link: Link) -> None:
        self._job_ids[link.place.name] = " ".join(link.description.job_ids)
