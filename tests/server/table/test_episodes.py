"""Episodes, on the C kernels and on their twins, against plain lists of steps."""

import tracemalloc

import numpy as np
import pytest

from apex_replay_core.windows import STRATEGIES, Hindsight
from apex_replay_server.table import kernels
from apex_replay_server.table.episodes import episode_index, run_list
from apex_replay_server.table.episodes import links as episodes_module
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.kernels import twin
from support import native


@pytest.fixture(params=["c", "numpy"])
def each_kernel(request, monkeypatch):
    monkeypatch.setattr(kernels, "active", native(kernels) if request.param == "c" else twin)


class Lists:
    """An Episodes, and its obvious twin. A step is known by the number that it had on arrival."""

    def __init__(self, rng):
        self.rng, self.episodes = rng, Episodes()
        self.oldest, self.steps = 0, []  # the step that has each number, or None for a hole
        self.before, self.after, self.labels = {}, {}, {}
        self.streams = [(0, None)] * 4  # for each name: the next position, and the last step
        self.block_starts, self.gap = [], None
        self.unsorted_from = 0

    def live(self):
        return {s: n for n, s in enumerate(self.steps) if n >= self.oldest and s is not None}

    def add(self):
        first, runs, rng = len(self.steps), [], self.rng
        for name in rng.integers(4, size=rng.integers(1, 6)).tolist():
            (position, last), count = self.streams[name], int(rng.choice([1, 1, 2, 3, 9]))
            runs.append([name, position, count, ends := rng.random() < 0.1])
            for step in range(len(self.steps), len(self.steps) + count):
                self.steps.append(step)
                self.before[step], self.after[last], self.labels[step] = (
                    last,
                    step,
                    [name, position],
                )
                position, last = position + 1, step
            self.streams[name] = (0, None) if ends else (position, last)
        self.block_starts.append(first)
        self.episodes.add(first, np.array(runs, np.int64))

    def merge_and_sort(self):
        """As the store does with its newest blocks."""
        first = max(self.unsorted_from, self.oldest)
        if first < len(self.steps):
            self.episodes.sort_newest(first)
            self.block_starts = [start for start in self.block_starts if start < first] + [first]
        if self.rng.random() < 0.5:  # or else the block is merged again with later ones
            self.unsorted_from = len(self.steps)

    def trim(self, most):
        self.oldest = min(self.oldest + int(self.rng.integers(most + 1)), len(self.steps))
        self.oldest = min(self.live().values(), default=len(self.steps))
        self.episodes.forget_before(self.oldest)

    def delete(self):
        live, share = self.live(), self.rng.choice([0.01, 0.01, 0.05, 0.5])
        if gone := [step for step in live if self.rng.random() < share]:
            lasts, firsts = self.episodes.delete(np.array([live[step] for step in gone]))
            for step in gone:
                self.steps[live.pop(step)] = None
            for found, links in (lasts, self.before), (firsts, self.after):
                assert sorted(found) == sorted(live[links[s]] for s in gone if links.get(s) in live)
            self.trim(0)

    def compact_a_slice(self):
        if self.gap is None or self.gap.start <= self.oldest:
            self.gap = range(len(self.steps), len(self.steps))
            self.unsorted_from = len(self.steps)
        older = [start for start in self.block_starts if start < self.gap.start]
        newer = self.block_starts[len(older) :]
        start, stop = max([*older[-6:][:1], self.oldest]), self.gap.stop
        if start < stop:
            self.episodes.move(range(start, stop))
            kept = [step for step in self.steps[start:stop] if step is not None]
            self.steps[start:stop] = [None] * (stop - start - len(kept)) + kept
            self.gap = range(start, stop - len(kept))
            self.block_starts = older[:-6] + [self.gap.stop] * bool(kept) + newer
            self.trim(0)

    def check(self):
        live, rng, episodes, lists = self.live(), self.rng, self.episodes, {}
        for step, number in live.items():
            lists[number] = lists[live[self.before[step]]] if self.before[step] in live else []
            lists[number].append(number)
        assert episodes.count == len(set(map(id, lists.values())))
        if not live:
            return
        numbers, offset = rng.choice(list(lists), 40), int(rng.integers(-12, 12))
        followed = episodes.follow(numbers, offset, 6).tolist()
        extents = episodes.extent(numbers, 5, 2**62).T.tolist()
        assert episodes.labels(numbers).tolist() == [self.labels[self.steps[n]] for n in numbers]
        runs = episodes.frozen().of(np.array(list(lists))).tolist()
        saved = [[name, position + i] for name, position, count, _ in runs for i in range(count)]
        assert saved == [self.labels[step] for step in live]
        for last, run in zip(np.cumsum([run[2] for run in runs]) - 1, runs, strict=True):
            step = self.steps[list(lists)[last]] if run[3] else None
            assert step is None or self.after.get(step) not in live
        window = Hindsight(1, STRATEGIES[rng.integers(3)], 0.8, "achieved", "desired")
        goals = episodes.with_goals(numbers, window, np.random.default_rng(len(live))).tolist()
        choices, chances = np.random.default_rng(len(live)).random((2, len(numbers)))
        for row, number in enumerate(numbers):
            own = lists[number]
            at, by_place = own.index(number), dict(enumerate(own))
            assert followed[row] == [by_place.get(at + offset + i, -1) for i in range(6)]
            assert extents[row] == [min(at, 5), len(own) - 1 - at]
            allowed = own[{"future": at, "final": -1, "episode": 0}[window.strategy] :]
            goal = allowed[int(choices[row] * len(allowed))] if chances[row] < 0.8 else -1
            assert goals[row] == [number, goal]


@pytest.mark.parametrize("seed", range(6))
def test_steps_follow_each_other_as_in_plain_lists(seed, each_kernel, monkeypatch):
    if seed % 2:  # so that a small table does all that a large one would
        monkeypatch.setattr(episodes_module, "_MOST_RUNS_WALKED", 3)
        monkeypatch.setattr(episode_index, "_SMALLEST_LEVEL", 4)
        monkeypatch.setattr(episode_index, "_ROWS_AT_ONCE", 7)
        monkeypatch.setattr(episode_index, "_LEVEL_RATIO", 2)
        monkeypatch.setattr(run_list, "_SMALLEST_GROUP_ROWS", 2)
        monkeypatch.setattr(run_list, "_MIN_ROWS", 4)
    lists = Lists(rng := np.random.default_rng(seed))
    for _ in range(120):
        lists.add()
        if seed >= 4 and rng.random() < 0.1:
            lists.merge_and_sort()
        if rng.random() < (0.3 if seed % 4 < 2 else 0.02):
            lists.trim(40)
        if rng.random() < (0.4 if seed < 4 else 0.1):
            lists.delete()
        for _ in range(rng.integers(3) if seed < 4 or rng.random() < 0.1 else 0):
            lists.compact_a_slice()
        if rng.random() < 0.5:
            lists.check()


@pytest.mark.parametrize("number", [-1, 1, 5])
def test_a_step_that_is_not_live_is_refused(number, each_kernel):
    episodes = Episodes()
    episodes.add(0, np.array([[7, 0, 5, 0]]))
    episodes.forget_before(2)
    with pytest.raises(ValueError, match="not live"):
        episodes.follow(np.array([3, number]), 0, 2)


@pytest.mark.slow
def test_the_memory_that_it_counts_is_what_it_holds_and_falls_with_the_steps(monkeypatch):
    monkeypatch.setattr(run_list, "_MAPPED_FROM_BYTES", np.inf)  # so that tracemalloc sees them
    streams, episodes = 2000, Episodes()
    runs = np.stack([2**40 + np.arange(streams), *np.zeros((3, streams), np.int64)], axis=1)
    runs[:, 2] = 1
    tracemalloc.start()
    try:
        for step in range(20):
            runs[:, 1] = 1000 + step
            episodes.add(step * streams, runs)
        for oldest in (0, 15 * streams):
            episodes.forget_before(oldest)
            assert 0.8 < tracemalloc.get_traced_memory()[0] / episodes.size_bytes < 1.25
    finally:
        tracemalloc.stop()
    full = episodes.size_bytes
    episodes.delete(19 * streams + np.arange(1000, 2000))  # half of the episodes cannot go on
    assert episodes.size_bytes < 0.8 * full
    episodes.forget_before(20 * streams)
    assert episodes.size_bytes == 0
