"""Numbers the episodes of a scan from 0, in the order in which they come up. No I/O."""

import numpy as np

from apex_replay_core.arrays import Bools, Ints


class EpisodeNumbers:
    """Owns the episodes that may go on in a later page. One thread uses it."""

    def __init__(self, gaps_split: bool) -> None:
        """With `gaps_split`, a missing step starts a new episode, as it does for windows.

        That is wrong for a filtered scan, which leaves out steps that the table still has.
        """
        self._gaps_split = gaps_split
        self._count = 0
        # By shard and name: the episode's number, and the position of its next step.
        self._open: dict[tuple[int, int], tuple[int, int]] = {}

    def of(self, shard: int, labels: Ints, ends: Bools) -> Ints:
        """For a shard's next steps. `labels` has each one's episode's name, and its position."""
        order = labels[:, 0].argsort(kind="stable")
        names, positions = labels[order].T
        ends = ends[order]
        is_first = np.ones(len(order), np.bool_)
        is_first[1:] = (names[1:] != names[:-1]) | ends[:-1]
        if self._gaps_split:
            is_first[1:] |= np.diff(positions) != 1
        (firsts,) = is_first.nonzero()
        lengths = np.diff(firsts, append=len(order))
        lasts = firsts + lengths - 1

        in_turn = order[firsts].argsort()
        stretches = np.column_stack(
            [names[firsts], positions[firsts], positions[lasts], ends[lasts]]
        )
        numbers = np.empty(len(firsts), np.int64)
        numbers[in_turn] = [self._number(shard, *each) for each in stretches[in_turn].tolist()]
        found = np.empty(len(order), np.int64)
        found[order] = numbers.repeat(lengths)
        return found

    def _number(self, shard: int, name: int, first: int, last: int, ends: int) -> int:
        number, expected = self._open.pop((shard, name), (-1, 0))
        if number < 0 or (self._gaps_split and first != expected):
            number = self._count
            self._count += 1
        if not ends:
            self._open[shard, name] = number, last + 1
        return number
