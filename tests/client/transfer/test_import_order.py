"""An export's steps come back in their order of age, so that the oldest still leave first."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local


def ages_before_and_after(tmp_path, rounds, run, width):
    """Two streams take turns with `run` steps each, in episodes of three turns."""
    with Local() as first, Local() as second, ar.Client(first) as old, ar.Client(second) as new:
        for turn in range(rounds):
            age = np.arange(2 * run) + 2 * run * turn
            names = np.repeat([turn // 3, 1000 + turn // 3], run)
            old.insert({"age": age, "obs": np.zeros((2 * run, width), np.uint8)}, episode=names)
        old.export_to(tmp_path / "steps.npz")
        new.import_from(tmp_path / "steps.npz")
        return [np.concatenate([page.data["age"] for page in c.scan()]) for c in (old, new)]


@pytest.mark.parametrize(("rounds", "run", "width"), [(12, 1, 1), (9, 40, 1000)])
def test_small_steps_and_long_runs_keep_their_exact_order(tmp_path, rounds, run, width):
    before, after = ages_before_and_after(tmp_path, rounds, run, width)
    assert after.tolist() == before.tolist() == list(range(2 * rounds * run))


def test_large_steps_in_short_runs_keep_the_order_of_their_episodes_first_steps(tmp_path):
    _, after = ages_before_and_after(tmp_path, 6, 1, 1000)
    assert after.tolist() == [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]
