"""Keeps a token that was given as text out of pickles, which end up in files."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import NoneType
from typing import Any, Self, SupportsIndex


class Token(str):
    """A token that only a copy in memory, or another process of `multiprocessing`, receives.

    In any other pickle it becomes None, so the client that is loaded reads APEX_REPLAY_TOKEN.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # A process's arguments may be wrapped in a pickle of their own, as SubprocVecEnv's are.
        if get_spawning_popen() is not None:
            return _with_secret(self)
        return NoneType, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return "<token>"


def _with_secret(token: Token) -> tuple[Any, ...]:
    return Token, (str(token),)


# This pickler writes only to other processes: a pool's tasks, and what goes into queues and pipes.
ForkingPickler.register(Token, _with_secret)
