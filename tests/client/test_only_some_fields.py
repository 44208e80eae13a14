"""`fields=` on draws and gets."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.codec import blocks
from support import assert_same, key_order

pytestmark = pytest.mark.both


def steps(ids):
    def obs(at):
        pixels = (at[:, None] + np.arange(700)).astype(np.uint8)
        return {"wrist": pixels, "arm": (at.astype(np.float32), at * 2), "front": pixels[:, ::-1]}

    return {
        "obs": obs(ids),
        "action": ids,
        "reward": np.ones(len(ids), np.float32),
        "next_obs": obs(ids + 1),
        "terminated": np.zeros(len(ids), bool),
        "truncated": np.zeros(len(ids), bool),
        "extras": {"note": [f"step {at}" for at in ids], "tokens": ar.Ragged([ids[:2]] * len(ids))},
    }


def test_a_batch_has_just_the_named_fields_in_the_tables_order(client):
    keys = client.insert(steps(np.arange(30)))
    names = ["extras.note", "obs.arm[1]", "obs.wrist", "action"]
    for data in client.sample(9, fields=names).data, client.get(keys[::-4], fields=names):
        whole = steps(data["action"])
        expected = {
            "obs": {"wrist": whole["obs"]["wrist"], "arm": (None, whole["obs"]["arm"][1])},
            "action": whole["action"],
            "extras": {"note": whole["extras"]["note"]},
        }
        assert_same(data, expected)
        assert key_order(data) == key_order(expected)


def test_a_windows_own_fields_can_be_kept_or_left_out(client):
    client.insert(steps(np.arange(30)), episode="one")
    sequence = ar.Sequence(3, whole=True, at={"obs": [0, -1]})
    data = client.sample(5, window=sequence, fields=["action", "obs.front"]).data
    assert list(data) == ["obs", "action"]
    for row, later in (0, 0), (1, 3):
        assert_same(
            data["obs"]["front"][:, row], steps(data["action"][:, 0] + later)["obs"]["front"]
        )
    assert_same(
        client.sample(5, window=sequence, fields="mask").data, {"mask": np.ones((5, 3), bool)}
    )
    data = client.sample(5, window=ar.NStep(1, 0.5), fields=["discount", "extras.tokens"]).data
    tokens = ar.Ragged([np.arange(2)] * 5)
    assert_same(data, {"extras": {"tokens": tokens}, "discount": np.full(5, 0.5, np.float32)})


@pytest.mark.service_only
def test_the_other_fields_are_not_sent(client, monkeypatch):
    client.insert(steps(np.arange(30)))
    sizes = []
    decode = blocks.decode

    def counting(schema, block, *rest):
        sizes.append(block.size_bytes)
        decode(schema, block, *rest)

    monkeypatch.setattr(blocks, "decode", counting)
    client.sample(10, fields=["action", "reward"])
    assert sum(sizes) == 10 * (8 + 4)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["action", "obs.camera"], r"fields has 'obs.camera', but the items have only 'action'"),
        (["mask"], r"fields has 'mask', but"),
        ([], r"fields is \[\], but must be a list of one or more names"),
        ([3], r"fields is \[3\], but must be a list"),
    ],
)
def test_a_wrong_name_is_refused_and_nothing_is_drawn(client, fields, message):
    keys = client.insert(steps(np.arange(3)))
    with pytest.raises(ar.InvalidInput, match=message):
        client.sample(2, fields=fields)
    with pytest.raises(ar.InvalidInput, match=message):
        client.get(keys, fields=fields)
    assert client.info().sampled == 0
