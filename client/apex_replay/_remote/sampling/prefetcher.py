"""Decides when to ask the shards for batches, and who gets them. No I/O, threads or clock.

A driver tells the Prefetcher what callers do, calls `begin_request` once `wake_at` has come, makes
that request, and reports how it went:

    begin_request -> note_heads -> note_batches
          |              |
          +--------------+-> note_failure

The rules that it keeps:
- A batch goes only to a caller who asks with the Spec that it was drawn by.
- One Spec is drawn ahead: the learner's own, or that with a `where` which its calls keep giving.
  Any other is drawn once a caller waits for it, by the masses as they are then, and goes first.
- A caller who asks for several batches gets all of them or none.
- Updates ride on requests. Only one unanswered request has any, so shards apply them in order.
- Under a ratio, each request is planned from the answer to the last.
- On a queue, under max_uses and with fresh_first, there is only one request at a time, and the
  batches that are ready are always this reader's next. So they are given up all together.
- Uses that were counted for rows which will never be handed out are given back at once. So are
  those of the batches that are ready, if a shard recalls them for a snapshot or a stop.
"""

import math
from collections.abc import Iterable, Sequence

from apex_replay._remote.sampling.demands import Demand, Request
from apex_replay._remote.sampling.depth import AHEAD_S, MIN_AHEAD, Depth, most_per_round
from apex_replay._remote.sampling.queue_lease import QueueLease
from apex_replay._remote.sampling.update_queue import UpdateQueue
from apex_replay._sampling.place import Marks
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Drawn
from apex_replay._table_view import ShardView

# Masses that were heard longer ago than this are heard again before a batch is split by them.
_FRESH_S = 0.25
_PAUSE_S = 0.5  # a learner that takes no batch for this long has paused
_REPORT_USES_S = 0.5  # see Reader.draws_ahead in replay.proto
_FOLLOWED_FROM = 4  # so many calls in a row with one `where` have it drawn ahead


class Prefetcher:
    """Owns a client's ready batches, its requests and its updates. Its driver holds one lock.

    A `caller` is a number for each thread that waits. A signal handler may call `finish` in the
    middle of any method that the user's thread runs.
    """

    def __init__(self, reader: Reader, spec: Spec, prefetch: int | None) -> None:
        """`prefetch` is the most batches of `spec` to draw ahead; None adapts to the learner."""
        self.updates = UpdateQueue(reader)
        self.depth = Depth()
        self.requests: list[Request] = []  # those under way
        self.answered_at = -math.inf  # when a shard last answered
        self._reader = reader
        self._prefetch = prefetch
        self._own_spec = spec
        self._ahead = Demand(spec)
        self._last_spec = spec
        self._calls_alike = 0  # in a row, with `_last_spec`
        self._callers: dict[int, Demand] = {}
        self._counts: dict[int, int] = {}  # how many each caller waits for, of those drawn ahead
        self._at_once = 1  # how many batches the learner last asked for
        self._lease = QueueLease()
        self._taken_at = -math.inf
        self._training_s = AHEAD_S  # a running mean of the learner's time between batches
        self._draws_ahead = False  # from the first wait for the learner's own Spec
        self._has_failed = False  # nothing is drawn until a caller waits again
        self._is_finished = False
        self._has_surplus = False  # a shard counts uses that this reader has given up
        self._report_uses_at = math.inf  # while a shard may count uses as leased to this reader

    # What callers do.

    def take(self, spec: Spec, now: float) -> Drawn | None:
        """A batch that was drawn ahead. Without one, call `wait_for`."""
        self.note_call(1, now)
        if not (spec is self._last_spec is self._own_spec is self._ahead.spec):
            self._follow(spec)
        return self._hand_out(self._ahead, now) if spec == self._ahead.spec else None

    def note_call(self, batches: int, now: float) -> None:
        """The learner has come for so many."""
        idle_s = (now - self._taken_at) / self._at_once
        self._at_once = batches
        self._training_s += (min(idle_s, AHEAD_S) - self._training_s) * (1 - 0.75**batches)
        if idle_s > _PAUSE_S:
            self._drop_old_batches()

    def wait_for(self, caller: int, spec: Spec, now: float) -> Drawn | None:
        """Call it after each change, until it gives the batch; and in any case `stop_waiting`."""
        demand = self._demand_of(caller, [spec])
        return self._hand_out(demand, now) if demand else None

    def wait_for_several(self, caller: int, specs: Sequence[Spec], now: float) -> list[Drawn]:
        """As `wait_for`, after `note_call`. Until it has a batch for each Spec, it gives none."""
        count = len(specs)
        if caller not in self._callers:
            self._follow(specs[0])
        demand = self._demand_of(caller, specs)
        # As in `_hand_out`, there is no call from here on.
        if not (demand and demand.ready[count - 1 :]) or now > self._lease.lapses_at:
            return []
        drawn = demand.ready[:count]
        del demand.ready[:count]
        self._reader.progress.used += count * demand.spec.batch_size
        self._reader.used = drawn[-1].place or self._reader.used
        self._taken_at = now
        return drawn

    def _follow(self, spec: Spec) -> None:
        """Chooses what to draw ahead, at the start of each call."""
        self._calls_alike = self._calls_alike + 1 if spec == self._last_spec else 1
        self._last_spec = spec
        own = self._own_spec
        # Once the filter moves on, its batches are wasted. That must cost no samples or uses.
        is_followed = (
            self._calls_alike >= _FOLLOWED_FROM
            and spec._replace(where=own.where) == own
            and not (self._reader.is_paced or self._keeps_order())
        )
        ahead = spec if is_followed else own
        if ahead != self._ahead.spec and self._ahead not in self._callers.values():
            self.stop_drawing_ahead()
            self._ahead = Demand(ahead)

    def _demand_of(self, caller: int, specs: Sequence[Spec]) -> Demand | None:
        """None if the caller may take no batch yet."""
        if (demand := self._callers.get(caller)) is None:
            is_ahead = self._prefetch != 0 and specs.count(self._ahead.spec) == len(specs)
            demand = self._callers[caller] = self._ahead if is_ahead else Demand(specs[0], specs)
        if demand is self._ahead:
            self._counts[caller] = len(specs)
            self._draws_ahead = True
        self._has_failed = False
        if self._has_surplus and demand is not self._ahead:
            return None  # this caller may make no further request, and other readers need the items
        return demand

    def stop_waiting(self, caller: int) -> None:
        """Forgets what was drawn for this caller alone, and any request that Ctrl-C cut short."""
        if any(request.maker == caller and request.batches for request in self.requests):
            self._note_surplus()
        self.requests = [request for request in self.requests if request.maker != caller]
        self._counts.pop(caller, None)
        demand = self._callers.pop(caller, self._ahead)
        if demand is not self._ahead:
            self._give_up(demand)

    def discard(self) -> None:
        """Drops every batch that has been drawn or asked for. A queue gets them back."""
        for demand in [self._ahead, *self._callers.values()]:
            self._drop(demand)

    def go_to(self, marks: Marks) -> None:
        """Serves the fresh items that follow these marks next."""
        self.discard()
        self._reader.used = self._reader.used._replace(marks=marks)
        self._reader.kept = self._reader.used

    def stop_drawing_ahead(self) -> None:
        """Gives up the batches that are drawn ahead, until a caller waits for another."""
        self._draws_ahead = self._ahead in self._callers.values()
        self._give_up(self._ahead)

    def finish(self) -> None:
        """From now on, requests only carry updates."""
        self._is_finished = True
        self._reader.progress.sequence += 1  # for the call that gives a queue its items back
        self.discard()

    def has_reported(self, used: int) -> bool:
        """Whether a queue knows that the user has had this many items. True for other tables."""
        return self._lease.has_reported(used)

    def has_given_back(self) -> bool:
        """Whether the shards have heard of every use that this reader has given up."""
        is_stale = any(request.is_stale for request in self.requests)
        return self._is_finished or not (self._has_surplus or is_stale)

    def is_learner_active(self, now: float) -> bool:
        return now < self._taken_at + _PAUSE_S

    # What the driver does.

    def wake_at(self, maker: int | None = None) -> float:
        """When to begin the next request, unless something else happens first.

        A `maker` is a caller with no background threads, who makes their own batch's requests.
        """
        demand, batches = self._due(maker)
        ask_at = demand.ask_at if batches else math.inf
        if self.requests and not self._may_ask(demand if batches else None, maker):
            return math.inf
        if self._has_surplus and not self._is_finished:
            return -math.inf
        if maker is not None:
            return ask_at
        renew_at = math.inf
        if not self._is_finished:
            renew_at = min(self._lease.due_at(self._reader.progress), self._report_uses_at)
        return min(ask_at, renew_at, self.updates.due_at())

    def begin_request(self, now: float, maker: int | None = None) -> Request | None:
        """None if no request is due. Raises if the batch or an update does not fit the table."""
        reader = self._reader
        if self._draws_ahead:
            self.depth = self._depth_now()
        if now > self._lease.lapses_at:  # the queue may have given the ready items to another
            self.discard()
        if now < self.wake_at(maker):
            return None
        demand, wanted = self._due(maker)
        if wanted > (self.depth.per_round if demand is self._ahead else 1):
            wanted = min(wanted, most_per_round(reader, demand.spec))
        if demand is self._ahead and 1 < self._at_once <= wanted:
            # If a call's batches are all of one round, they are stacked with no copy.
            wanted -= (len(demand.ready) + self._coming(demand) + wanted) % self._at_once
        if self._has_surplus and now < demand.ask_at:
            wanted = 0
        # Updates alone must get through, even if the shards refuse the window or the filter.
        spec = demand.spec if wanted else demand.spec.plain()
        reader.progress.sequence += 1
        request = Request(demand, spec, reader.live(), maker, sequence=reader.progress.sequence)
        if request.shards:
            if demand is not self._ahead and self._keeps_order():
                self.stop_drawing_ahead()  # since those batches would have to come first
            fresh_s = _FRESH_S if demand is self._ahead else math.inf
            is_fresh = now - demand.heard_at < fresh_s
            request.batches = reader.batches(request.shards, spec, wanted, is_fresh)
            request.is_awaited = is_fresh and demand in self._callers.values()
            request.held_s = max(now - demand.held_since, 0.0)
            request.updates = self.updates.take(request.shards)
            if reader.is_queue and maker is None:  # only background threads can renew a lease
                self._lease.begin_request(reader.progress, now)
        self._report_uses_at = math.inf
        if reader.holds_uses and (request.batches or reader.kept.rows != reader.used.rows):
            self._report_uses_at = now + _REPORT_USES_S
        request.gives_back = self._has_surplus
        self.requests.append(request)
        return request

    def note_heads(
        self, request: Request, unanswered: Sequence[ShardView], was_kept: bool, now: float
    ) -> None:
        """Each shard has applied its updates and begun to answer, or else is `unanswered`."""
        request.is_answered = True
        request.is_complete = not unanswered
        if self._reader.are_uses_recalled:
            self._reader.are_uses_recalled = False
            self.stop_drawing_ahead()
        if request.updates:
            self.updates.end_request(unanswered)
        if len(unanswered) < len(request.shards):
            self.answered_at = now
            if request.spec == request.demand.spec:
                request.demand.heard_at = now
        if request.batches:
            is_held = not was_kept
        else:
            is_held = bool(unanswered) or self._reader.is_held(request.shards, request.spec)
        # After a draw that failed, the request that gives its uses back must not end the pause.
        if request.spec == request.demand.spec and (request.batches or not request.gives_back):
            request.demand.note_held(is_held, now)

    def note_batches(self, request: Request, drawn: list[Drawn], now: float) -> None:
        """Ends a request. `drawn` is empty if its plan did not hold, or a shard failed."""
        if request not in self.requests:
            return
        self.requests.remove(request)
        if self._reader.is_queue and request.maker is None:
            if request.is_complete:
                self._lease.note_answer(now)
            else:
                self._lease.note_no_answer()
        if request.gives_back:
            self._has_surplus = False
        if request.batches and not drawn:
            request.demand.note_held(True, now)
            if len(request.shards) > 1 or not request.is_complete:  # so some shard may have drawn
                self._note_surplus()
        elif drawn and request.is_stale:
            self._note_surplus()
            self._note_wasted(drawn if request.is_wasted else (), request.spec)
        elif drawn:
            request.demand.ready += drawn
            request.demand.note_ready()
            self._reader.progress.kept += len(drawn) * request.spec.batch_size
            self._reader.kept = drawn[-1].place or self._reader.kept
            if request.is_merged:
                self._note_surplus()

    def note_failure(self, request: Request | None, has_service: bool = True) -> bool:
        """Ends a request, or the attempt to begin one. Returns whether to tell the user."""
        is_news = True
        if request:
            self.requests.remove(request)
            if request.batches:
                self._note_surplus()
            else:  # or the same failure could repeat for ever
                self._has_surplus = False
            is_news = not (request.follows_failure or (request.is_answered and self._is_finished))
            if request.updates and not request.is_answered:
                # They may be the cause, so they go again only if another request has the blame.
                self.updates.end_request([] if is_news else request.shards)
        if is_news:
            self._has_failed = True
            self._draws_ahead = False
            for other in self.requests:
                other.follows_failure = True
            if not has_service:
                self.updates.clear()
        return is_news

    def _depth_now(self) -> Depth:
        spec = self._ahead.spec
        depth = Depth.of(self._reader, spec, self._prefetch, self._training_s, self._at_once)
        # A filter that has not lasted long may soon move on.
        most = max(self._calls_alike // 2, 1) * self._at_once
        if spec == self._own_spec or depth.batches <= most:
            return depth
        return Depth.of(self._reader, spec, most, self._training_s, self._at_once)

    def _hand_out(self, demand: Demand, now: float) -> Drawn | None:
        # Python runs signal handlers only at calls, and there is none here. So a handler's close()
        # can neither take this batch away after the check, nor give it back to the queue too.
        if not demand.ready or now > self._lease.lapses_at:
            return None
        drawn = demand.ready[0]
        del demand.ready[0]
        self._reader.progress.used += demand.spec.batch_size
        if drawn.place is not None:
            self._reader.used = drawn.place
        self._taken_at = now
        return drawn

    def _drop(self, demand: Demand) -> None:
        for request in self.requests:
            if request.demand is demand:
                request.is_stale = True
        if demand.ready:  # if order matters, no other demand has any
            demand.ready.clear()
            demand.note_ready()
            self._reader.progress.kept = self._reader.progress.used
            self._reader.kept = self._reader.used
            self._note_surplus()

    def _give_up(self, demand: Demand) -> None:
        """As `_drop`, for batches of a table that goes on as it was."""
        self._note_wasted(demand.ready, demand.spec)
        for request in self.requests:
            if request.demand is demand:
                request.is_wasted = True
        self._drop(demand)

    def _note_wasted(self, batches: Iterable[Drawn], spec: Spec) -> None:
        """They will be drawn again, and a ratio must not count them twice."""
        for drawn in batches:
            self._reader.note_wasted(spec.batch_size, drawn.table)

    def _note_surplus(self) -> None:
        if self._reader.holds_uses:
            self._has_surplus = True
            for request in self.requests:
                request.gives_back = False

    def _keeps_order(self) -> bool:
        return self._reader.keeps_order(self._ahead.spec)

    def _drop_old_batches(self) -> None:
        """Batches that were fetched for a fast loop are out of date once it has paused."""
        if self._prefetch is not None or self._reader.is_paced:
            return
        if not self._keeps_order():
            del self._ahead.ready[:-MIN_AHEAD]
        elif len(self._ahead.ready) > MIN_AHEAD:
            self._drop(self._ahead)
        self._training_s = AHEAD_S
        self.depth = Depth(MIN_AHEAD)

    def _due(self, maker: int | None) -> tuple[Demand, int]:
        """Which demand to ask for next, and how many batches."""
        ahead = self._ahead
        if self._has_failed or self._is_finished:
            return ahead, 0
        if self._callers and (on_demand := [d for d in self._callers.values() if d is not ahead]):
            if self._keeps_order():  # a caller who has any batches must take them first
                on_demand = [d for d in on_demand if d.ready] or on_demand
            if maker is not None:
                on_demand = [d for d in on_demand if d is self._callers.get(maker)]
            unserved = [d for d in on_demand if d.lacking() and not self._coming(d)]
            first = min(unserved, key=lambda d: d.ask_at, default=ahead)
            return first, first.lacking() if unserved else 0
        depth = self.depth
        held = len(ahead.ready) + self._coming(ahead)
        lacking = sum(self._counts.values()) - held
        room = max(depth.batches - held, lacking)
        if self._draws_ahead and lacking > 0:
            return ahead, min(max(lacking, depth.per_round), room)
        # It pays to wait until there is room for a whole round.
        return ahead, depth.per_round if self._draws_ahead and room >= depth.per_round else 0

    def _coming(self, demand: Demand) -> int:
        coming = 0
        for request in self.requests:
            if request.demand is demand:
                coming += request.batches
        return coming

    def _may_ask(self, demand: Demand | None, maker: int | None) -> bool:
        """Whether a request for `demand`, or for no batch, may join those that are under way."""
        if self._keeps_order():
            return False
        unanswered = [request for request in self.requests if not request.is_answered]
        if not unanswered:
            return True
        if maker is not None:
            return not self._reader.is_paced
        ahead = self._ahead
        if demand is not ahead or not self.depth.overlaps or ahead.held_since < math.inf:
            return False
        return all(request.batches and request.demand is ahead for request in unanswered)
