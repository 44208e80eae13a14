"""What Actor and SequenceActor share around their Recorder: when to seal, and sending."""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from apex_replay._base.client import BaseClient
from apex_replay._connection.deadlock_check import WRITER, DeadlockCheck
from apex_replay._connection.interrupts import uninterrupted
from apex_replay._flow.deadlines import Deadline, start_thread
from apex_replay._flow.pending_block import PendingBlock
from apex_replay._inputs import env_options, nests, step_info
from apex_replay._inputs.autoreset import Autoreset
from apex_replay._inputs.convert import flag, flag_column, whole_option
from apex_replay._inputs.step_info import StepInfo
from apex_replay._params import Params, Watcher
from apex_replay._trajectory.recorder import ItemMaker, PriorityFn, Recorder
from apex_replay._writing.writer import Writer
from apex_replay_proto.codec.schema import Nest, Schema
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable

MAX_WINDOW = 10_000
_MAX_ENVS = 1 << 16
# Steps that may wait for seconds are looked at seldom, as a process may have hundreds of actors.
_TICK_S, _SLOW_TICK_S = 0.1, 0.5
# The first step waits this long for the table's schema, to be refused at once if it does not fit.
_FIRST_LOOK_S = 2.0
# Discount, and no Q-values: the numbers of a step that has nothing to say about them.
PLAIN_NUMBERS = (1.0, math.nan, math.nan, math.nan)
# Background threads take turns to seal, though none waits long for its turn. A hundred at once
# would spend their time passing the GIL around, while holding up the callers of `add`.
_sealing = threading.Lock()


@contextlib.contextmanager
def _held(lock: threading.Lock, timeout_s: float) -> Iterator[bool]:
    """Yields whether the lock was got in time."""
    is_held = lock.acquire(timeout=timeout_s)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()


def _autoreset_of(envs: int | None, mode: Any) -> Autoreset | None:
    """None for a single environment that its caller resets."""
    if envs is None and mode is None:
        return None
    autoreset = Autoreset(envs, mode)
    return None if envs is None and autoreset.mode == "disabled" else autoreset


def _needs_autoreset(autoreset: Autoreset, terminated: Any, truncated: Any) -> bool:
    """Within an episode, a single environment's steps are the same in every mode."""
    if autoreset.is_vector or autoreset.is_after_end():
        return True
    return flag("terminated", terminated) or flag("truncated", truncated)


class BaseActor(BaseClient):
    def __init__(
        self,
        address: str | Sequence[str],
        maker: ItemMaker,
        num_envs: int | None,
        autoreset: Any,
        priority_fn: PriorityFn | None,
        table: str,
        token: Any,
        tls: Any,
        timeout: float | None,
    ) -> None:
        if priority_fn is not None and not callable(priority_fn):
            raise InvalidInput(f"priority_fn is {priority_fn!r:.60}, but must be a function")
        if num_envs is not None:
            num_envs = whole_option("num_envs", num_envs, 1, _MAX_ENVS)
        self._envs, self._is_vector = num_envs or 1, num_envs is not None
        self._autoreset = _autoreset_of(num_envs, autoreset)
        super().__init__(address, table, token, tls, timeout)
        self._maker, self._priority_fn = maker, priority_fn
        self._party = DeadlockCheck(self._cluster, WRITER, self._hurry)
        self._party.is_expected = True
        # At random, or actors that start together would fill one shard first.
        first_lane = secrets.randbelow(1 << 32)
        self._writer = Writer(
            self._cluster, self._timeout_s, self._party, first_lane, self._refused
        )
        self._watcher = Watcher(self._cluster, self._fail)
        self._lock = threading.Lock()  # guards the recorder
        self._recorder: Recorder | None = None
        self._refused_schema: Schema | None = None
        self._is_due = self._is_leaving = False
        self._waiting_since = 0.0
        self._ticker: threading.Thread | None = None
        self._closing = threading.Event()

    @classmethod
    def for_env(cls, address: str | Sequence[str], env: Any, **options: Any) -> Self:
        """An actor with the num_envs and autoreset of a Gymnasium environment, vector or not."""
        return cls(address, **env_options.options_for(env, options))

    @property
    def possible_duplicates(self) -> int:
        """Items sent to a second shard because the first went silent, and may have kept them."""
        return self._writer.possible_duplicates

    def end_episode(self, mask: Any = None) -> None:
        """Says that the caller is about to reset: open episodes end here, as truncated.

        `mask` has one bool for each environment, and picks some of them.
        """
        self._check()
        self._end_episodes(True if mask is None else mask)

    def flush(self) -> None:
        """Waits until every finished item is stored. Unfinished ones keep waiting for steps."""
        self._check()
        self._flush(self._deadline())
        self._check()

    def poll_params(self) -> Params | None:
        """The latest published params, if they have not been returned before. Never waits.

        The first call starts fetching them in the background, and returns None.
        """
        self._check()
        return self._watcher.poll()

    def wait_for_params(self) -> Params:
        """As `poll_params`, but waits up to `timeout` until there are some to return."""
        deadline = self._deadline()
        while not (params := self.poll_params()):
            self._watcher.wait(lambda: self._watcher.has_news() or self._failure, deadline)
        return params

    def _add_ordinary(self, step: tuple[Any, ...], info: Any) -> bool:
        """Takes the step if the shortcut does. `step` is its arguments."""
        if info is not None and self._autoreset and not step_info.is_silent(info):
            return False
        with self._lock:
            if not (recorder := self._usable_recorder()):
                return False
            self._party.thread = threading.get_ident()
            is_taken = not self._is_due and recorder.shortcut(recorder.seal_at, step)
            if not is_taken and self._make_room(recorder):
                is_taken = recorder.shortcut(recorder.seal_at, step)
            if not is_taken:
                return False
            recorder.last_next_obs = step[3]
        return True

    def _read_info(self, info: Any) -> StepInfo | None:
        """None for a single environment that its caller resets, whose info has no bearing."""
        return None if self._autoreset is None else self._autoreset.read(info)

    def _rows(self, info: StepInfo | None) -> int | None:
        """The number of rows of a step; None for a single environment."""
        return len(info.envs) if info and self._is_vector else None

    def _add(
        self,
        step: tuple[Any, Any, Mapping[str, Any], Any, Any, Any, Any, Any],
        info: StepInfo | None,
    ) -> None:
        """`step` is the arguments of `Recorder.add_one`."""
        self._party.thread = threading.get_ident()
        with self._lock:
            if not (recorder := self._usable_recorder()):
                recorder = self._new_recorder(step[0], step[2], self._rows(info))
            else:
                self._make_room(recorder)
            if self._autoreset and info and _needs_autoreset(self._autoreset, *step[4:6]):
                recorder.add_many(*step, self._autoreset, info)
            else:
                recorder.add_one(*step)
            self._recorder = recorder

    def _make_room(self, recorder: Recorder) -> bool:
        """Seals, if it is time to. Before a step is taken, so that a failure leaves it untaken."""
        if is_time := self._is_due or recorder.is_full():
            self._seal(recorder, False, self._deadline())
        return is_time

    def _usable_recorder(self) -> Recorder | None:
        """None before the first step, and after the service has refused the steps' schema."""
        recorder = self._recorder
        return recorder if recorder and recorder.schema is not self._refused_schema else None

    def _new_recorder(self, obs: Any, carried: Mapping[str, Any], rows: int | None) -> Recorder:
        def nest_of(name: str, value: Any) -> Nest:
            if rows is None:
                return nests.flatten(value, (name,))[0]
            return nests.flatten_rows(value, (name,), rows)[0]

        carried_nests = {name: nest_of(name, value) for name, value in carried.items()}
        if "next_q_values" in carried_nests:
            carried_nests["next_q_values"] = carried_nests["q_values"]
        recorder = Recorder(
            self._maker,
            self._envs,
            nest_of("obs", obs),
            carried_nests,
            self._table_schema(),
            self._autoreset,
            self._cluster.warn,
        )
        recorder.hold_at_most(self._writer.grain)
        self._ticker = self._ticker or start_thread("seal", self._tick)
        self._waiting_since = time.monotonic()
        return recorder

    def _table_schema(self) -> Schema | None:
        deadline = Deadline(self._deadline().remaining_s(_FIRST_LOOK_S))
        try:
            if self._cluster.links:
                self._cluster.check_open()
                self._cluster.describe(self._cluster.live(), deadline)
            else:
                self._cluster.try_to_find(deadline)
        except ReplayTimeout:
            return None
        return self._cluster.schema

    def _seal(self, recorder: Recorder, is_flush: bool, deadline: Deadline) -> None:
        self._cluster.check_open()
        self._writer.wait(
            lambda: self._writer.has_room() or self._failure, deadline, not self._is_leaving
        )
        self._check()
        parcels, forget = recorder.seal(is_flush, self._writer.block_items, self._priority_fn)
        with uninterrupted():
            forget()
            for parcel in parcels:
                self._writer.submit(parcel)
        recorder.hold_at_most(self._writer.grain)
        self._is_due, self._waiting_since = False, time.monotonic()

    def _end_episodes(self, mask: Any) -> None:
        envs = np.flatnonzero(flag_column("mask", mask, self._envs))
        with self._lock:
            if self._recorder is not None:
                self._recorder.log.cut(envs)
            if self._autoreset is not None:
                self._autoreset.were_reset(envs)

    def _flush(self, deadline: Deadline) -> None:
        with self._lock:
            if recorder := self._usable_recorder():
                self._seal(recorder, True, deadline)
        self._writer.wait(
            lambda: self._writer.is_empty() or self._failure, deadline, not self._is_leaving
        )

    def _hurry(self, is_flush: bool) -> bool:
        """For when this actor's own thread waits for a batch. True if items are on their way."""
        with self._lock:
            recorder = self._usable_recorder()
            if recorder and (is_flush or recorder.has_news()) and self._writer.has_room():
                self._seal(recorder, is_flush, self._deadline())
        return not self._writer.is_empty()

    def _refused(self, parcel: PendingBlock) -> None:
        error = parcel.error
        if isinstance(error, InvalidInput):
            if parcel.schema is self._refused_schema:
                return
            # The steps in hand are of the same schema, so the actor starts afresh.
            self._refused_schema = parcel.schema
            error = InvalidInput(
                f"the service refused this actor's steps, which are dropped: {error}"
            )
        if error is not None:
            self._fail(error)

    def _tick(self) -> None:
        """Finds the service if it was not there at first, and sends steps that would go stale."""
        while not self._closing.wait(self._tick_s()):
            try:
                if not self._cluster.links and self._failure is None:
                    self._cluster.try_to_find(Deadline(None))
                self._writer.deal()
                self._seal_if_ripe()
            except Unavailable:
                continue
            except Exception as error:
                self._fail(error)

    def _tick_s(self) -> float:
        can_wait = self._cluster.links and self._recorder and self._recorder.wait_s
        return _SLOW_TICK_S if can_wait and not self._cluster.is_paced else _TICK_S

    def _seal_if_ripe(self) -> None:
        if not (recorder := self._usable_recorder()) or self._failure:
            return
        if not recorder.has_news():
            self._waiting_since = time.monotonic()
        if (
            not recorder.is_ripe(time.monotonic() - self._waiting_since)
            or not self._writer.has_room()
        ):
            return
        # priority_fn is the user's code, and only ever runs in the user's thread.
        self._is_due = True
        if self._priority_fn is not None:
            return
        with _held(_sealing, _SLOW_TICK_S), _held(self._lock, 0) as is_held:
            if is_held and self._is_due and recorder is self._recorder:
                self._seal(recorder, False, Deadline(None))

    def _finish(self, deadline: Deadline) -> None:
        # The learners may be gone, and what is left counts as in flight, so the ratio lets it in.
        self._is_leaving, self._writer.keeps_ratio = True, False
        # An earlier failure must not keep the remaining steps from being sent.
        earlier, self._failure = self._failure, None
        try:
            self._end_episodes(True)
            self._flush(deadline)
        except ReplayError:
            if earlier is None:
                raise
        self._failure = earlier or self._failure

    def _hand_over(self) -> None:
        self._party.is_expected = False

    def _stop(self) -> None:
        self._closing.set()
        self._writer.stop()
        self._watcher.stop()
