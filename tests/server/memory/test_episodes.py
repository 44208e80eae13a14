"""Episodes, on the C kernels and on their twins, against plain lists of steps."""

import numpy as np
import pytest

from apex_replay_proto.windows import STRATEGIES, Hindsight
from apex_replay_server.memory import kernels
from apex_replay_server.memory.episodes import Episodes
from apex_replay_server.memory.kernels import twin
from support import native


@pytest.fixture(params=["c", "numpy"], autouse=True)
def _kernels(request, monkeypatch):
    monkeypatch.setattr(kernels, "active", native(kernels) if request.param == "c" else twin)


@pytest.mark.parametrize("seed", range(5))
def test_steps_follow_each_other_as_in_plain_lists(seed):
    rng, episodes, oldest = np.random.default_rng(seed), Episodes(), 0
    streams, lists = [(name, []) for name in range(4)], []  # lists: each step's episode, by number
    for _ in range(120):
        first, runs = len(lists), []
        for stream in rng.integers(4, size=rng.integers(1, 6)):
            (name, steps), count, ends = streams[stream], rng.integers(1, 5), rng.random() < 0.1
            runs.append([name, len(steps), count, ends])
            steps += range(len(lists), len(lists) + count)
            lists += [steps] * count
            streams[stream] = (name + 4, []) if ends else (name, steps)
        episodes.add(first, np.array(runs, np.int64))
        episodes.forget_before(oldest := int(rng.integers(oldest, min(oldest + 12, len(lists)))))

        numbers, offset = rng.integers(oldest, len(lists), 70), int(rng.integers(-12, 12))
        followed = episodes.follow(numbers, offset, 6).tolist()
        extents = episodes.extent(numbers, 5, 2**62).T.tolist()
        window = Hindsight(1, STRATEGIES[rng.integers(3)], 0.8, "achieved", "desired")
        goals = episodes.with_goals(numbers, window, np.random.default_rng(first)).tolist()
        choices, chances = np.random.default_rng(first).random((2, len(numbers)))
        for row, number in enumerate(numbers):
            live = [step for step in lists[number] if step >= oldest]
            at, by_place = live.index(number), dict(enumerate(live))
            assert followed[row] == [by_place.get(at + offset + i, -1) for i in range(6)]
            assert extents[row] == [min(at, 5), len(live) - 1 - at]
            allowed = live[{"future": at, "final": -1, "episode": 0}[window.strategy] :]
            goal = allowed[int(choices[row] * len(allowed))] if chances[row] < 0.8 else -1
            assert goals[row] == [number, goal]
        assert episodes.count == len(set(map(id, lists[oldest:])))


@pytest.mark.parametrize("number", [-1, 1, 5])
def test_a_step_that_is_not_live_is_refused(number):
    episodes = Episodes()
    episodes.add(0, np.array([[7, 0, 5, 0]]))
    episodes.forget_before(2)
    with pytest.raises(ValueError, match="not live"):
        episodes.follow(np.array([3, number]), 0, 2)
