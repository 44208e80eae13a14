"""With `at`, a field is just what indexing the full Sequence would give."""

import pickle

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.codec import kernels
from apex_replay_server import Local
from support import assert_same

AT = {"obs": [0, -1, 3], "obs.wrist": [-2], "mask": [5, 0], "extras": [1, 1]}


def fill(address):
    frames = np.random.default_rng(0).integers(0, 255, (40, 2, 24, 24, 3), np.uint8)

    def observe(t):
        return {"front": frames[t, 0], "wrist": frames[t, 1], "joints": np.full(3, t + 0.5)}

    with ar.StepActor(address) as actor:
        for t in range(30):
            extras = {"say": "a" * t, "ids": ar.Ragged([range(1 + t % 3)])}
            actor.add(observe(t), t, t, observe(t + 1), t in (0, 2, 5, 17), extras=extras)


@pytest.mark.both
def test_rows_are_those_of_the_full_window_with_its_padding(address, client):
    fill(address)
    batch = client.sample(60, window=ar.Sequence(4, 2, at=AT))
    full = client.get(batch, window=ar.Sequence(4, 2))
    assert not full["mask"].all()
    obs = {name: rows[:, [0, -1, 3]] for name, rows in full["obs"].items()}
    obs["wrist"] = full["obs"]["wrist"][:, [-2]]
    ids = full["extras"]["ids"][np.arange(360).reshape(60, 6)[:, [1, 1]]]
    extras = {"say": full["extras"]["say"][:, [1, 1]], "ids": ids}
    assert_same(batch.data, full | {"obs": obs, "mask": full["mask"][:, [5, 0]], "extras": extras})
    assert_same(batch.step_key >= 0, full["mask"])


def test_no_other_frame_is_decoded(monkeypatch):
    decoded = []
    decode = kernels.active.decode_places

    def counting(segments, frames, *rest):
        decoded.append(frames.size)
        decode(segments, frames, *rest)

    with Local() as replay, ar.Client(replay) as client:
        fill(replay)
        window = ar.Sequence(10, whole=True, at={"obs": [0, -1]})
        fields = ["obs.front", "action"]
        client.sample(1, window=window, fields=fields)  # later draws decode straight from the table
        monkeypatch.setattr(kernels.active, "decode_places", counting)
        batch = client.sample(8, window=window, fields=fields)
    assert sum(decoded) == 8 * 2
    assert batch.obs["front"].shape == (8, 2, 24, 24, 3)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ([0], "must be a dict from names"),
        ({"obs": 0}, r"at\['obs'\] is 0, but must be a list of rows"),
        ({"obs": [0.5]}, "must be a list of rows"),
        ({"obs": [True, False]}, "must be a list of rows"),
        ({"obs": []}, "name the others in fields="),
        ({"obs": [2**40]}, r"a row of at\['obs'\]"),
        ({"obs": [5]}, "has 5 rows in this window, so each must be from -5 to 4"),
        ({"action": [-5]}, "has 4 rows in this window"),
        ({"next_obs": [0]}, "take row -1"),
        ({"ob": [0]}, "at has 'ob', but the items have only .*'obs'"),
    ],
)
def test_bad_rows_are_refused(at, message):
    with Local() as replay, ar.Client(replay) as client:
        with ar.StepActor(replay) as actor:
            actor.add(0, 0, 0, 1, True)
        with pytest.raises(ar.InvalidInput, match=message):
            client.sample(1, window=ar.Sequence(4, at=at))


def test_a_window_is_a_value_whatever_its_rows_were():
    at = {"obs": np.array([0, 1]), "action": range(2)}
    window = ar.Sequence(4, at=at)
    at["obs"] = [3]
    same = ar.Sequence(4, at={"action": (0, 1), "obs": [0, 1]})
    assert {window, pickle.loads(pickle.dumps(window))} == {same}
