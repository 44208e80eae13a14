"""Polls the shards once a second, and makes the page's state and the metrics from the answers."""

import copy
import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from apex_replay_core.health.advice import Needs
from apex_replay_core.health.history import LONGEST_GAP_S, History, ShardPoll
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.dashboard import item_cards, metrics, probes, state
from apex_replay_server.dashboard.probes import Answer, Probe

log = logging.getLogger("apex_replay_server")

_INTERVAL_S = 1.0
_TOP_ITEMS_INTERVAL_S = 5.0
# If every shard of a cluster always asked all the others, the cost would grow with their square.
_ASK_PEERS_FOR_S = 3600.0


class Poller:
    """Owns the probes, the shards' last answers, the histories, and a thread that polls.

    That thread, or a caller of `refresh`, uses the probes under `_asking`. It changes the answers,
    histories and caches under `_lock`, and the HTTP thread reads them under the same lock.
    """

    def __init__(
        self,
        tables: Mapping[str, replay_pb2.TableSettings],
        shards: Sequence[Probe],
        local: Collection[int],
        needs: Needs,
    ) -> None:
        """`shards` are all of the service's, and `local` the indices of this machine's."""
        self._histories = {name: History(settings) for name, settings in tables.items()}
        self._shards = shards
        self._local = local
        self._needs = needs
        self._answers: dict[int, Answer] = {}
        self._run_id = secrets.token_hex(8)  # by which an open page sees that the service restarted
        self._top_items: dict[str, list[item_cards.Card]] = {}
        self._top_items_id = self._run_id
        # Caches of what has been made from the last answers.
        self._statuses: dict[str, state.TableStatus] = {}
        self._bodies: dict[object, bytes] = {}
        self._viewed_at = self._top_items_at = -math.inf
        self._lock = threading.Lock()
        self._asking = threading.Lock()  # a probe has one call under way at a time
        self._stopping = threading.Event()
        self.refresh()
        self._thread = threading.Thread(target=self._run, name="apex-replay poller", daemon=True)
        self._thread.start()

    @property
    def tables(self) -> list[str]:
        return list(self._histories)

    def metrics(self) -> bytes:
        def make() -> bytes:
            local = {index: self._answers[index] for index in self._local}
            return metrics.text(self._histories, local, len(self._shards))

        return self._cached("metrics", make)

    def state(self, table: str, span_s: int, top_items_id: str) -> bytes:
        """`top_items_id` names the item cards that the page has. Cards are too large to resend."""

        def make() -> bytes:
            if time.time() - self._histories[table].polled_at > LONGEST_GAP_S:
                return b"null"  # the peers are about to be asked
            self._statuses = self._statuses or {
                n: state.TableStatus.of(h) for n, h in self._histories.items() if h.polls
            }
            shown = state.page_state(self._statuses, table, span_s, self._needs)
            shown["run_id"] = self._run_id
            shown["top_items_id"] = latest_id
            if not has_latest:
                shown["top_items"] = top_items
            return json.dumps(shown, separators=(",", ":"), allow_nan=False).encode()

        self._viewed_at = time.monotonic()
        with self._lock:
            latest_id = f"{table}-{self._top_items_id}"
            top_items = self._top_items.get(table)
        has_latest = top_items_id == latest_id
        return self._cached((table, span_s, latest_id, has_latest), make)

    def refresh(self) -> None:
        """Asks the shards now. Once it returns, no answer is older than this call."""
        with self._asking:
            self._ask()

    def close(self) -> None:
        self._stopping.set()
        for shard in self._shards:
            shard.cancel()
        self._thread.join()
        for shard in self._shards:
            shard.close()

    def _cached(self, key: object, make: Callable[[], bytes]) -> bytes:
        with self._lock:
            if key not in self._bodies:
                self._bodies[key] = make()
            return self._bodies[key]

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL_S - time.time() % _INTERVAL_S):
            try:
                self.refresh()
            except Exception:
                log.exception("the status page failed to read the shards")

    def _note_settings(self, answers: Sequence[Answer]) -> None:
        """This machine's shards may have taken other options, or more tables."""
        with self._lock:
            for answer in answers:
                if isinstance(answer, str):
                    continue
                for seen in answer.tables:
                    settings = copy.deepcopy(
                        seen.settings
                    )  # a part would keep the answer in memory
                    self._histories.setdefault(seen.table, History(settings)).settings = settings

    def _ask(self) -> None:
        now = time.monotonic()
        wants_all = now < self._viewed_at + _ASK_PEERS_FOR_S
        asked = list(range(len(self._shards)) if wants_all else self._local)
        was_viewed_since = self._viewed_at > self._top_items_at
        wants_top = was_viewed_since and now >= self._top_items_at + _TOP_ITEMS_INTERVAL_S
        request = monitor_pb2.ObserveRequest(top_items=item_cards.TOP_ITEMS if wants_top else 0)
        answers = probes.ask([self._shards[index] for index in asked], request)
        self._note_settings(
            [a for index, a in zip(asked, answers, strict=True) if index in self._local]
        )
        polls = {
            table: [
                ShardPoll.of(self._shards[index].address, answer, table)
                for index, answer in zip(asked, answers, strict=True)
            ]
            for table in self._histories
        }
        top_items = {}
        if wants_top:
            self._top_items_at = now
            top_items = {table: item_cards.highest(own) for table, own in polls.items()}
        with self._lock:
            self._answers = dict(zip(asked, answers, strict=True))
            self._statuses = {}
            self._bodies = {}
            if wants_top:
                self._top_items = top_items
                self._top_items_id = secrets.token_hex(8)
            for table, own in polls.items():
                if len(asked) == len(self._shards):
                    self._histories[table].add(own, time.time())
                else:  # the metrics count this machine's losses, whether or not a page is open
                    for index, poll in zip(asked, own, strict=True):
                        self._histories[table].note_restarts(index, poll, time.time())
