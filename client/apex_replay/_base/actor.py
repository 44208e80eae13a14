"""The methods that the three kinds of actor share."""

import math
from typing import Any

from apex_replay._access import Service
from apex_replay._base.client import BaseClient
from apex_replay._local.params import LocalWatcher
from apex_replay._params import Params
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.recorder import ItemMaker, PriorityFn
from apex_replay._recording.step_info import StepInfo
from apex_replay._recording.step_sender import Step, StepSender
from apex_replay._remote.params.watcher import Watcher
from apex_replay._values.convert import finite_column, whole_option
from apex_replay_core.arrays import Floats
from apex_replay_core.errors import InvalidInput

_MAX_ENVS = 1 << 16
# The discount and Q-values of a step that gives none.
PLAIN_NUMBERS = (1.0, math.nan, math.nan, math.nan)


def _autoreset_of(envs: int | None, mode: Any) -> Autoreset | None:
    """None for a single environment that its caller resets."""
    if envs is None and mode is None:
        return None
    autoreset = Autoreset(envs, mode)
    return None if envs is None and autoreset.mode == "disabled" else autoreset


def discounts(discount: Any, envs: int | None) -> Floats | float:
    """The argument `discount` of `add`, checked."""
    if type(discount) is float and 0 <= discount <= 1:
        return discount
    column = finite_column("discount", discount, envs or 1, broadcast=True)
    outside = (column < 0) | (column > 1)
    if outside.any():
        raise InvalidInput(f"discount is {column[outside.argmax()]}, but must be from 0 to 1")
    return column if envs else float(column[0])


class BaseActor(BaseClient):
    """Owns a StepSender and a Watcher, which do their own locking."""

    def __init__(
        self,
        address: Service,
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
        self._is_vector, self._autoreset = num_envs is not None, _autoreset_of(num_envs, autoreset)
        super().__init__(address, table, token, tls, timeout)
        self._sender = StepSender(self._core, maker, num_envs or 1, self._autoreset, priority_fn)
        self._watcher = (LocalWatcher if self._cluster.is_local else Watcher)(
            self._cluster, self._core.fail
        )

    @property
    def possible_duplicates(self) -> int:
        """Items sent to a second shard because the first went silent, and may have kept them."""
        return self._sender.writer.backlog.progress.possible_duplicates

    def end_episode(self, mask: Any = None) -> None:
        """Says that the caller is about to reset: open episodes end here, as truncated.

        `mask` has one bool for each environment, and picks some of them.
        """
        self._core.check()
        self._sender.end_episodes(True if mask is None else mask)

    def flush(self) -> None:
        """Waits until every finished item is stored. Unfinished ones keep waiting for steps."""
        self._core.check()
        self._sender.flush(self._core.deadline())
        self._core.check()

    def poll_params(self) -> Params | None:
        """The latest published params, if they have not been returned before. Never waits.

        With a service, the first call starts fetching them in the background, and returns None.
        """
        self._core.check_for_reading()
        fetched = self._watcher.poll()
        return Params(*fetched) if fetched else None

    def wait_for_params(self) -> Params:
        """As `poll_params`, but waits up to `timeout` until there are some to return."""
        deadline = self._core.deadline()
        while not (params := self.poll_params()):
            self._watcher.wait(lambda: self._watcher.has_news() or self._core.failure, deadline)
        return params

    def _read_info(self, info: Any) -> StepInfo | None:
        """None for a single environment that its caller resets, whose info has no bearing."""
        return None if self._autoreset is None else self._autoreset.read(info)

    def _rows(self, info: StepInfo | None) -> int | None:
        """The number of rows of a step; None for a single environment."""
        return len(info.envs) if info and self._is_vector else None

    def _add(self, step: Step, info: StepInfo | None) -> None:
        self._sender.add(step, info, self._rows(info))
