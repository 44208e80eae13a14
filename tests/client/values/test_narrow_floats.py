"""bfloat16 and float8 keep their dtype and every bit. tests/adapters has them from PyTorch."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import kernels
from apex_replay._recording.python_path import PythonPath
from apex_replay._values.convert import cast, to_array
from apex_replay._values.warn_once import never_warn
from apex_replay_core.dtypes import DTYPES, NARROW_NAMES
from apex_replay_server import Local
from apex_replay_server.dashboard import pictures, value_text
from support import native

BF16, E4M3, E5M2 = (DTYPES[name] for name in NARROW_NAMES[:3])


def every_value(dtype, rows=4):
    """All bit patterns, and so every NaN."""
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(rows, -1)


def assert_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def all_kinds():
    data = {name: every_value(DTYPES[name]) for name in NARROW_NAMES}
    data["scalar"] = np.array([0x7F81, 0xFFC1, 0x8000, 1], "u2").view(BF16)
    data["ragged"] = ar.Ragged([row[: 9 * i] for i, row in enumerate(data["bfloat16"][:, ::-1])])
    return data


def assert_all_kinds(client):
    (items,) = client.scan()
    for name, expected in all_kinds().items():
        if name == "ragged":
            assert_bits(items.data[name].values, expected.values)
        else:
            assert_bits(items.data[name], expected)


@pytest.mark.both
def test_items_and_params_keep_every_bit(client):
    client.insert(all_kinds())
    assert_all_kinds(client)
    fields = client.info().fields
    assert (fields["scalar"], fields["ragged"]) == ((BF16, ()), (BF16, (None,)))
    params = {name: every_value(DTYPES[name]).T for name in NARROW_NAMES}
    params["one"] = all_kinds()["scalar"][0]
    client.publish(params)
    for name, got in client.fetch_params().data.items():
        assert_bits(got, np.asarray(params[name]))


def test_they_outlast_a_restart_a_snapshot_and_an_export(tmp_path):
    written = every_value(E4M3)
    with Local(data_dir=tmp_path / "data", writable=[E4M3.name]) as replay:
        with ar.Client(replay) as client:
            keys = client.insert(all_kinds() | {E4M3.name: written[::-1]})
            client.write(keys, {E4M3.name: written})
            client.publish([every_value(BF16)])
            client.snapshot(tmp_path / "snapshot")
            client.export_to(tmp_path / "items.npz")
    for source in ({"data_dir": tmp_path / "data"}, {"restore": tmp_path / "snapshot"}):
        with Local(**source) as replay, ar.Client(replay) as client:
            assert_all_kinds(client)
            assert_bits(client.fetch_params().data[0], every_value(BF16))
    with Local() as replay, ar.Client(replay) as client:
        client.import_from(tmp_path / "items.npz")
        assert_all_kinds(client)
    with np.load(tmp_path / "items.npz", allow_pickle=False) as file:
        assert file["bfloat16"].dtype == [("bfloat16", "<u2")]
        assert_bits(file["bfloat16"].view(BF16), every_value(BF16))


def test_a_users_file_must_name_them(tmp_path):
    obs = np.arange(8).astype(BF16).reshape(4, 2)
    steps = {"action": obs[:, 0], "reward": obs[:, 1], "terminated": np.arange(4) == 3}
    steps |= {"obs": obs, "next_obs": obs + BF16.type(2)}
    np.savez(tmp_path / "bare.npz", **steps)
    named = {k: v.view([("bfloat16", "<u2")]) if v.dtype == BF16 else v for k, v in steps.items()}
    np.savez(tmp_path / "named.npz", **named)
    with Local() as replay, ar.Client(replay) as client:
        with pytest.raises(ar.InvalidInput, match=r'array.view\(\[\("bfloat16", "<u2"\)\]\)'):
            client.import_from(tmp_path / "bare.npz")
        client.import_from(tmp_path / "named.npz", episodes=True)
        (items,) = client.scan()
    assert_bits(items.data["obs"], obs)
    assert items.data["reward"].tolist() == [1, 3, 5, 7]


def add_steps(actor, obs, steps, **more):
    for t in steps:
        actor.add(
            obs[t], obs[t, :2].view(E5M2), BF16.type(1.5), obs[t + 1], t == 2, False,
            extras={"half": obs[t, -1], "bits": obs[t, -1].view("u2")}, **more,
        )  # fmt: skip


@pytest.mark.parametrize(
    "make",
    [
        partial(ar.Actor, n_step=1),
        ar.StepActor,
        partial(ar.SequenceActor, length=3),
    ],
)
def test_actors_keep_every_bit_across_a_saved_state(make):
    obs = every_value(BF16)
    with Local() as replay, Local() as first, make(first) as earlier, make(replay) as actor:
        add_steps(earlier, obs, [0])
        actor.load_state_dict(earlier.state_dict())
        add_steps(actor, obs, [1, 2])
        actor.flush()
        data = next(iter(ar.Client(replay).scan())).data
    if isinstance(actor, ar.SequenceActor):
        assert_bits(data["obs"][0], obs)
        assert_bits(data["action"][0], obs[:3, :2].view(E5M2))
    else:
        assert_bits(data["next_obs"][-2:], obs[2:])
        assert_bits(data["action"][-2:], obs[1:3, :2].view(E5M2))
        assert_bits(data["extras"]["half"][-2:], obs[1:3, -1])


def test_a_rollout_keeps_every_bit():
    obs = every_value(BF16).reshape(4, 2, -1)
    rewards = np.full((3, 2), 1.5, E4M3)
    with Local() as replay, ar.StepActor(replay, num_envs=2, autoreset="next_step") as actor:
        actor.extend(obs[:3], np.arange(6).reshape(3, 2), rewards, obs[1:], np.zeros((3, 2), bool))
        actor.flush()
        data = next(iter(ar.Client(replay).scan())).data
    assert_bits(data["next_obs"][data["action"].argsort()], obs[1:].reshape(6, -1))
    assert data["reward"].tolist() == [1.5] * 6


@pytest.mark.parametrize("stored", [BF16, DTYPES["float32"]])
def test_they_take_the_fast_path_and_give_priorities(stored, monkeypatch):
    native(kernels)
    obs = np.arange(16).astype(BF16).reshape(4, 4)
    with Local() as replay, ar.Actor(replay, n_step=1, gamma=0.5, keep_q_values=True) as actor:
        for t in range(3):
            given = obs.astype(stored) if t == 0 else obs
            q = {"q_values": given[t], "next_q_values": given[t + 1]}
            actor.add(given[t], 1, BF16.type(1.5), given[t + 1], False, False, **q)
            monkeypatch.delattr(PythonPath, "_add_one", raising=False)
        actor.flush()
        (items,) = ar.Client(replay).scan()
    assert_bits(items.data["obs"], obs[:3].astype(stored))
    assert_bits(items.data["q_values"], obs[:3].astype(stored))
    # |1.5 + 0.5 max(Q[t + 1]) - Q[t, 1]|
    np.testing.assert_allclose(items.priority, [4, 2, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (BF16, "u2"),
        ("u2", BF16),
        (BF16, "f2"),
        ("f2", BF16),
        (E4M3, E5M2),
        (E4M3, "?"),
        ("?", E4M3),
    ],
)
def test_an_actor_never_takes_one_dtypes_bits_for_anothers(first, later):
    ones = np.ones(2)
    with Local() as replay, ar.StepActor(replay) as actor:
        for dtype in (first, later):
            actor.add(ones, ones.astype(dtype), 0.0, ones, False, False)
        actor.flush()
        assert_bits(next(iter(ar.Client(replay).scan())).data["action"], np.ones((2, 2), first))


@pytest.mark.both
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_windows_compute_with_their_values(client, dtype):
    obs = every_value(dtype)
    steps = {"obs": obs[:3], "next_obs": obs[1:], "action": np.zeros(3)}
    steps |= {"reward": [1.5, -2, 10], "step_discount": [0.5, 1, 1], "terminated": [0, 0, 1]}
    steps |= {"truncated": [0, 0, 0]}
    keys = client.insert({k: np.asarray(v).astype(dtype) for k, v in steps.items()}, episode=1)
    drawn = client.get(keys, window=ar.NStep(2, gamma=0.9))
    np.testing.assert_allclose(drawn["reward"], [1.5 - 0.45 * 2, -2 + 9, 10], rtol=1e-6)
    np.testing.assert_allclose(drawn["discount"], [0.405, 0, 0], rtol=1e-6)
    assert_bits(drawn["next_obs"], obs[[2, 3, 3]])
    assert_bits(client.get(keys[:1], window=ar.Sequence(3))["obs"][0], obs)


def test_a_flag_that_is_nan_is_no_end():
    steps = dict.fromkeys(("obs", "next_obs", "action", "reward", "truncated"), np.zeros(2, BF16))
    with Local() as replay, ar.Client(replay) as client:
        client.insert(steps | {"terminated": np.full(2, np.nan, BF16)}, episode=1)
        with pytest.raises(ar.InvalidInput, match=r"discount .* is nan"):
            client.sample(2, window=ar.NStep(2, gamma=0.9))


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2])
def test_filters_priorities_and_expiry_go_by_value(dtype):
    scores = np.array([-1.5, 0.1, 0.5, 0.75, np.nan, 96]).astype(dtype)
    with Local() as replay, ar.Client(replay) as client:
        keys = client.insert({"score": scores, "id": np.arange(6)}, np.full(6, 2).astype(dtype))
        client.update(keys[:2], scores[[0, 3]])

        def ids(**where):
            return [i for items in client.scan(where=where) for i in items.data["id"]]

        priorities = next(iter(client.scan())).priority
        np.testing.assert_allclose(priorities, [1.5, 0.75, 2, 2, 2, 2], atol=1e-3)
        assert ids(score=0.1) == [1]
        assert ids(score=scores[2]) == [2]
        assert ids(score=(0, 0.5)) == [1, 2]
        assert ids(score=(-1e30, 1e300)) == [0, 1, 2, 3, 5]
        assert set(client.sample(8, where={"score": (0.75, 1)}).id) == {3}
        assert client.expire("score", 0.5) == 2
        assert client.expire("score", 1e300) == 3
        assert ids() == [4]


def test_a_table_of_float32_goes_on_taking_them(caplog):
    values = every_value(BF16)
    with Local() as replay, ar.Client(replay) as client:
        client.insert({"x": np.zeros(values.shape, "f4"), "rows": ar.Ragged([[]] * 4, "f4")})
        got = client.get(client.insert({"x": values, "rows": ar.Ragged(values)}))
    shifted = values.view("u2").astype("u4") << 16
    assert_bits(got["x"].view("u4"), shifted)
    assert_bits(got["rows"].values.view("u4"), shifted.reshape(-1))
    assert not caplog.records


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.float32(1000), E4M3),
        (np.float32("inf"), E4M3),
        (np.float32(1e6), E5M2),
        (np.int64(257), BF16),
        (np.uint8(17), E4M3),
        (np.uint64(2**63), E4M3),
        (np.uint8(0), DTYPES["float8_e8m0fnu"]),
        (np.complex64(1j), BF16),
        (BF16.type(0.5), DTYPES["int64"]),
        (BF16.type(1e30), DTYPES["float16"]),
    ],
)
def test_a_cast_refuses_what_it_would_change(given, dtype):
    with pytest.raises(ar.InvalidInput, match="cannot hold its value"):
        cast("x", np.asarray(given), dtype, "the table", never_warn)


def test_a_cast_that_rounds_warns():
    warnings = []
    rounded = cast("x", np.array([1.001, np.nan]), BF16, "it", lambda *w: warnings.append(w))
    assert (rounded.dtype, float(rounded[0]), len(warnings)) == (BF16, 1, 1)


@pytest.mark.parametrize("other", [np.array([17], "u1"), np.array([1024], E5M2)])
def test_rows_of_mixed_dtypes_keep_their_values(other):
    rows = [np.array([1.125], E4M3), other]
    assert to_array("x", rows).reshape(-1).tolist() == [1.125, other.item()]
    assert ar.Ragged(rows).values.tolist() == [1.125, other.item()]


def test_the_page_shows_their_values():
    assert value_text.array(np.array([1.5, np.nan], E4M3)).text == "1.5, nan"
    image = np.linspace(0, 1, 400).astype(BF16).reshape(20, 20)
    picture = pictures.picture_of(image)
    assert picture.scale == (0, 1)
    np.testing.assert_array_equal(picture.frames, pictures.picture_of(image.astype("f4")).frames)


@pytest.mark.slow
def test_ml_dtypes_is_imported_only_by_a_program_that_meets_one(tmp_path):
    with Local() as replay, ar.Client(replay) as client:
        client.insert(all_kinds())
        client.snapshot(tmp_path / "snapshot")
    program = """if True:
        import sys, apex_replay as ar
        from apex_replay_server import Local
        with Local() as replay, ar.Client(replay) as client:
            client.insert({"x": [1.0]})
            client.publish([client.sample(1, where={"x": 1}).x])
        assert "ml_dtypes" not in sys.modules
        with Local(restore=sys.argv[1]) as replay, ar.Client(replay) as client:
            assert client.sample(2).ragged.values.dtype.name == "bfloat16"
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "snapshot"], check=True, timeout=120)
