"""The cards of the highest priorities: their pictures, their words, and what they leave out."""

import json

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_cli import units
from apex_replay_server import Server
from apex_replay_server.dashboard import pictures, value_text
from watching import get, state_when

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.integers(256, size=shape, dtype="u1")


def channels_last(array):
    return np.moveaxis(array, 0, -1)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize(
    ("shape", "count", "last"),
    [
        ((84, 84), 1, lambda a: a[..., None]),
        ((1, 84, 84), 1, channels_last),
        ((64, 64, 1), 1, lambda a: a),
        ((4, 84, 80), 4, lambda a: a[-1, ..., None]),
        ((84, 80, 4), 4, lambda a: a[..., -1:]),
        ((84, 80, 16), 16, lambda a: a[..., -1:]),
        ((32, 64, 48), 32, lambda a: a[-1, ..., None]),
        ((210, 160, 3), 1, lambda a: a[::2, ::2]),
        ((3, 20, 30), 1, channels_last),
        ((9, 20, 30), 3, lambda a: channels_last(a[-3:])),
        ((2, 20, 30, 3), 2, lambda a: a[-1]),
        ((5, 3, 20, 30), 5, lambda a: channels_last(a[-1])),
        ((3, 1, 20, 30), 3, lambda a: channels_last(a[-1])),
        ((3, 20, 30, 1), 3, lambda a: a[-1]),
        ((81, 4, 20, 30, 1), 324, lambda a: a[-1, -1]),
    ],
)
def test_frames_are_found_in_any_layout(shape, count, last, dtype):
    pixels = noise(*shape)
    picture = pictures.picture_of((pixels / 255 if "f" in dtype else pixels).astype(dtype))
    assert (picture.frame_count, len(picture.frames)) == (count, min(count, 4))
    np.testing.assert_array_equal(picture.frames[-1], last(pixels))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((81, 376), "f4"), ((4, 128), "u1"), ((0, 20, 20), "u1"), ((20, 20), "c8"), ((), "f4")],
)
def test_other_arrays_are_no_pictures(shape, dtype):
    assert pictures.picture_of(np.ones(shape, dtype)) is None


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("alpha", [255, 128, 255 * np.tri(20, 30)])
def test_rgba_is_shown_in_its_colours(alpha, axis, is_float):
    rgba = noise(20, 30, 4)
    rgba[..., 3] = alpha
    picture = pictures.picture_of(np.moveaxis(rgba / 255 if is_float else rgba, -1, axis))
    assert picture.has_alpha
    np.testing.assert_array_equal(picture.frames, [rgba[..., :3]])


@pytest.mark.parametrize(
    "stack",
    [
        255 * (noise(4, 20, 30) > 200).astype("u1"),
        noise(4, 20, 30) * np.array([0, 0, 0, 1], "u1")[:, None, None],
        noise(4, 20, 30) * np.array([1, 1, 1, 0], "u1")[:, None, None],
        np.full((4, 20, 30), 87, "u1"),
    ],
    ids=["black and white", "padded at the start", "padded at the end", "blank"],
)
def test_a_stack_of_four_is_not_taken_for_rgba(stack):
    np.testing.assert_array_equal(pictures.picture_of(stack).frames, stack[..., None])


@pytest.mark.parametrize(
    ("values", "dtype", "scale", "shades"),
    [
        ([0.2, 0.6], "f4", (0, 1), [51, 153]),
        ([-0.6, 0.6], "f8", (-1, 1), [51, 204]),
        ([10, 200], "f4", (0, 255), [10, 200]),
        ([0.984375, 1], "f4", (0.984375, 1), [0, 255]),
        ([-1e308, 1e308], "f8", (-1e308, 1e308), [0, 255]),
        ([500, 4000], "u2", (500, 4000), [0, 255]),
        ([0, 5], "u1", (0, 5), [0, 255]),
        ([100, 110], "u1", None, [100, 110]),
        ([False, True], "?", (0, 1), [0, 255]),
        ([1, 1], "f4", (0, 1), [255, 255]),
        ([900, 900], "f4", (900, 900), [0, 0]),
        ([2, 4, np.nan, np.inf, -np.inf], "f4", (2, 4), [0, 255, 0, 255, 0]),
        ([np.nan, np.nan], "f4", (0, 1), [0, 0]),
    ],
)
def test_values_of_any_range_are_visible(values, dtype, scale, shades):
    picture = pictures.picture_of(np.resize(np.array(values, dtype), (20, 20)))
    assert picture.scale == scale
    assert picture.frames[0].ravel()[: len(shades)].tolist() == shades
    assert picture.is_finite == np.isfinite(values).all()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1000.0, "1000"),
        (9999.7, "10000"),
        (-123456.7, "-123457"),
        (999999999.9, "1000000000"),
        (1.5e12, "1.5e12"),
        (float(np.float32(0.99)), "0.99"),
        (0.970299, "0.9703"),
        (0.0001, "0.0001"),
        (-1e-7, "-1e-7"),
        (-0.0, "0"),
        (-np.inf, "-inf"),
        (np.nan, "nan"),
        (2**63 - 1, "9223372036854775807"),
        (True, "true"),
        (1000 - 0.5j, "1000-0.5j"),
    ],
)
def test_numbers_read_naturally(value, expected):
    assert value_text.number(value) == expected


def test_status_spells_numbers_naturally_too():
    assert list(map(units.rate, [0.004, 3.917, 12345.6])) == ["0.004", "3.92", "12,346"]
    spelled = [units.real(12345.6), units.real(0.5), units.real(108, 2), units.real(1e60)]
    assert spelled == ["12,350", "0.5", "110", "1e+60"]


def cameras(count):
    return {f"camera{index}": noise(1, 20, 30, 3) for index in range(count)}


ITEMS = {
    "many": {
        "extras": {f"f{index}": [index] for index in range(12)},
        "obs": {"goal": [[0.5, 2]], "joints": np.arange(17.0)[None]},
        "reward": [1000.0],
    },
    "two_cameras": {"obs": cameras(2), "next_obs": cameras(2)},
    "ten_cameras": cameras(10),
    "words": {
        "blank": [""],
        "blob": [b"ab"],
        "grid": ["SF\nFG"],
        "long": ["x" * 1000],
        "nothing": np.zeros((1, 0)),
        "tall": ["a\n" * 20],
        "tokens": ar.Ragged([[1] * 7]),
        "turns": [["", "hello", "bye"]],
    },
    "large": {
        "obs": np.zeros((2, 1500, 1500), "u1"),
        "reward": [1.0, 2.0],
        "essay": ["x" * 2000] * 2,
        "task": ["go", "stop"],
    },
}


@pytest.fixture(scope="module")
def server():
    with Server(port=0, http_port=0, tables={table: {} for table in ITEMS}) as server:
        for table, data in ITEMS.items():
            with ar.Client(server.address, table=table) as client:
                client.insert(data, [2, 1] if table == "large" else None)
        yield server


def cards(server, table="replay"):
    return state_when(server, lambda state: state["top_items"], table)["top_items"]


def words(card):
    return {each["name"]: (each["text"], each["note"]) for each in card["values"]}


def opened(fields):
    return [each["name"] for each in fields if each["is_open"]]


def test_every_field_is_listed_and_the_obs_and_the_reward_come_first(server):
    (card,) = cards(server, "many")
    assert len(words(card)) == 15
    assert len(opened(card["values"])) == 10
    assert list(words(card).items())[:3] == [
        ("obs.goal", ("0.5, 2", "")),
        ("obs.joints", ("0, 1, 2, 3", "… of 17")),
        ("reward", ("1000", "")),
    ]


def test_every_camera_is_drawn_or_listed(server):
    (card,) = cards(server, "two_cameras")
    assert opened(card["pictures"]) == ["obs.camera0", "obs.camera1"]
    assert len({each["last_frame"] for each in card["pictures"]}) == 4
    (card,) = cards(server, "ten_cameras")
    assert [each["name"] for each in card["pictures"] + card["values"]] == list(cameras(10))
    assert len(card["pictures"]) == 8


def test_text_keeps_its_lines_and_says_what_is_left_out(server):
    assert words(cards(server, "words")[0]) == {
        "blank": ("", "empty"),
        "blob": ("", "2 bytes"),
        "grid": ("SF\nFG", ""),
        "long": ("x" * 300, "… of 1,000 characters"),
        "nothing": ("", "empty"),
        "tall": ("a\n" * 12, "… of 40 characters"),
        "tokens": ("", "length 7"),
        "turns": ("hello", "(1 of 3 values)"),
    }


def test_an_item_that_is_too_large_says_so_and_keeps_its_small_fields(server):
    whole, cut = cards(server, "large")
    assert (whole["reason"], opened(whole["pictures"])) == ("", ["obs"])
    assert "at most 4 MiB" in cut["reason"]
    assert words(cut) == {
        "obs": ("", "not shown"),
        "reward": ("2", ""),
        "essay": ("", "not shown"),
        "task": ("stop", ""),
    }


def test_a_page_is_not_sent_the_items_that_it_has(server):
    def answer(table, known):
        return json.loads(
            get(server.http_url, f"/page/state?table={table}&top_items_id={known}").body
        )

    known = state_when(server, lambda state: state["top_items"], "many")["top_items_id"]
    again = answer("many", known)
    assert ("top_items" in again) == (again["top_items_id"] != known)  # they are renewed every 5 s
    assert answer("words", known)["top_items"]


@pytest.mark.slow
def test_a_cold_item_says_why_it_has_no_fields(serve, tmp_path):
    server = serve(http_port=0, data_dir=tmp_path, max_bytes="8M", max_disk_bytes="1G")
    with ar.Client(server.address) as client:
        for priority in [9, *[1] * 98, 8]:
            client.insert({"obs": noise(2, 320, 320)}, [priority, 1])
    oldest, newest, *_ = cards(server)
    assert oldest["reason"].startswith("Only on disk")
    assert (newest["reason"], opened(newest["pictures"])) == ("", ["obs"])
