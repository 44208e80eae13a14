"""With a Local's snapshot and its actors' states, a resumed run is the one that never stopped."""

import contextlib
import copy
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.steps import Extent
from apex_replay_server import Local
from support import add_counting, assert_same, contents

SEEDS = int(os.environ.get("APEX_RESUME_SEEDS", "24"))
QUICK_SEEDS = 1
ACTORS = {
    "1-step": lambda replay, **more: ar.Actor(replay, n_step=1, **more),
    "3-step": lambda replay, **more: ar.Actor(replay, n_step=3, gamma=0.9, **more),
    "sequences": lambda replay, **more: ar.SequenceActor(
        replay, length=4, period=2, burn_in=1, **more
    ),
    "steps": ar.StepActor,
}
TABLES = [
    {},
    {"capacity": 40, "hard_capacity": 50, "trim_every": 1000},
    {"sampler": "rank", "capacity": 200},
    {"samples_per_insert": 0.25, "ratio_tolerance": 8, "min_size": 2},
    {"sampler": "fifo", "capacity": 8},  # which takes no StepActor
]


@pytest.fixture(autouse=True)
def with_no_other_thread(monkeypatch):
    """Other tests' services leave threads, for which a Local's calls would wait."""
    monkeypatch.setattr("threading.active_count", lambda: 1)


class Walk:
    """Environments whose observations count up from a new thousand in each episode."""

    def __init__(self, seed, envs, mode, form):
        self.rng = np.random.default_rng(seed)
        self.envs, self.mode, self.form = envs, mode, form
        self.episodes = 0
        self.obs = np.array([self.start() for _ in range(envs or 1)])
        self.has_ended = np.zeros(len(self.obs), bool)

    def start(self):
        self.episodes += 1
        return 1000 * self.episodes

    def reset(self):
        self.obs = np.array([self.start() for _ in self.obs])
        self.has_ended[:] = False

    def shaped(self, numbers):
        if self.form == "text":
            texts = [f"cell {number}" for number in numbers]
            return {"text": texts if self.envs else texts[0], "at": self.rows(numbers)}
        if self.form == "stack":
            frames = (numbers[:, None] + np.arange(3)).astype(np.float32)
            return self.rows(frames[:, :, None].repeat(256, axis=2))
        return self.rows(numbers)

    def rows(self, array):
        return array.copy() if self.envs else array[0]

    def step(self):
        obs, count = self.obs, len(self.obs)
        is_reset = self.has_ended & (self.mode == "next_step")
        ended = (self.rng.random(count) < 0.08) & ~is_reset
        truncated = ended & (self.rng.random(count) < 0.5)
        reward = np.where(is_reset, 0, self.rng.random(count))
        last = obs + 1
        self.obs = np.array(
            [
                self.start() if reset or (end and self.mode != "next_step") else own
                for own, end, reset in zip(last, ended, is_reset, strict=True)
            ]
        )
        self.has_ended = ended
        more = {}
        if self.mode == "same_step":
            more["info"] = {"final_obs": self.shaped(last)}
        next_obs = last if self.mode == "disabled" else self.obs
        action, reward, terminated, truncated = map(
            self.rows, (obs % 2, reward, ended & ~truncated, truncated)
        )
        return (
            self.shaped(obs),
            action,
            reward,
            self.shaped(next_obs),
            terminated,
            truncated,
        ), more


class Run:
    """A training loop whose every choice comes from its seed."""

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        self.folder = folder
        self.kind = rng.choice(list(ACTORS))
        self.table = rng.choice(TABLES[:-1] if self.kind == "steps" else TABLES)
        self.priorities = rng.choice(["none", "none", "given", "q_values", "function"])
        envs = rng.choice([None, None, 3])
        mode = rng.choice(["disabled", "disabled", "next_step", "same_step"])
        form = rng.choice(["number", "number", "text", "stack"])
        self.options = {"num_envs": envs, "autoreset": mode}
        if self.priorities == "function":
            self.options["priority_fn"] = lambda data: (
                1 + data["reward"].reshape(len(data["reward"]), -1).sum(axis=1)
            )
        count = rng.choice([1, 1, 2])
        self.walks = [Walk([seed, index], envs, mode, form) for index in range(count)]
        has_window = self.kind == "steps" and rng.random() < 0.6
        self.window = ar.Sequence(3, burn_in=1) if has_window else None
        self.read_chance = rng.choice([0.005, 0.2, 1])
        self.seen = []
        self.keys = None
        self.open(seed=seed, **self.table)

    def open(self, **options):
        self.replay = Local(**options)
        self.client = ar.Client(self.replay, timeout=0.01)
        make = ACTORS[self.kind]
        self.actors = [make(self.replay, timeout=0.01, **self.options) for _ in self.walks]

    def turn(self):
        rng = self.rng
        for walk, actor in reversed(list(zip(self.walks, self.actors, strict=True))):
            if rng.random() < 0.01:
                actor.end_episode()
                walk.reset()
            step, more = walk.step()
            values = walk.rng.random((len(walk.obs), 2))
            if self.priorities == "given":
                more["priority"] = walk.rows(values[:, 0])
            elif self.priorities == "q_values" and self.kind in ("1-step", "3-step"):
                more["q_values"] = walk.rows(values)
            while not self.try_to(actor.add, *step, **more):
                self.seen.append(np.array("held"))
                self.read()
        if rng.random() < self.read_chance:
            self.read()

    def try_to(self, call, *arguments, **keywords):
        """A wait on a Local with no other thread fails at once."""
        try:
            return call(*arguments, **keywords) or True
        except ar.ReplayTimeout:
            return None

    def read(self):
        if batch := self.try_to(self.client.sample, 2, window=self.window):
            self.seen.append((batch.data, batch.probability, batch.weight))
            if self.table.get("sampler") != "fifo":
                self.client.update(batch.key, np.array([self.rng.random() * 3 for _ in batch.key]))

    def stop(self, how):
        """`how` has "s" for the snapshot and "d" for the states, in order, and "r" to resume."""
        states = []
        for action in how:
            if action == "s":
                self.client.snapshot(self.folder, force=True)
            elif action == "d":
                states = [pickle.loads(pickle.dumps(each.state_dict())) for each in self.actors]
            else:
                self.close()
                self.open(restore=self.folder)
                for actor, state in zip(self.actors, states, strict=True):
                    actor.load_state_dict(state)

    def close(self):
        with contextlib.suppress(ar.ReplayTimeout):  # a full queue takes no more
            self.replay.close()

    def finish(self):
        info = self.client.info()
        self.seen.append(np.array([info.inserted, info.size]))
        if info.size:
            found = contents(self.replay)
            self.seen.append((found.data, found.priorities))
        self.close()
        return self.seen


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.mark.parametrize("seed", [*range(QUICK_SEEDS), *map(slow, range(QUICK_SEEDS, SEEDS))])
def test_a_run_that_stops_draws_what_one_that_never_stopped_does(seed, tmp_path):
    rng = random.Random(-seed - 1)
    steady, stopped = Run(seed, None), Run(seed, tmp_path / "replay")
    turns = 300 if steady.read_chance < 0.1 else 70
    stops = {
        rng.randrange(turns): rng.choice(["sdr", "sdr", "dsr", "sd", "sdrsdr"]) for _ in range(4)
    }
    for turn in range(turns):
        steady.turn()
        stopped.stop(stops.get(turn, ""))
        stopped.turn()
    expected, got = steady.finish(), stopped.finish()
    assert len(got) == len(expected)
    for index, (own, other) in enumerate(zip(got, expected, strict=True)):
        assert_same(own, other, f"read {index}")


def first_obs(replay):
    data = contents(replay).data
    return sorted((data["obs"][:, 1] if "mask" in data else data["obs"]).tolist())


def starts(kind, steps):
    return list(range(0, steps, 2 if kind == "sequences" else 1))


@pytest.mark.parametrize(
    ("kind", "complete"), [("1-step", 9), ("3-step", 7), ("sequences", 6), ("steps", 9)]
)
def test_a_snapshot_with_no_state_holds_every_complete_item(kind, complete, tmp_path):
    with Local() as replay:
        add_counting(actor := ACTORS[kind](replay), 9)
        ar.Client(replay).snapshot(tmp_path / "first")
        actor.close()
    with Local(restore=tmp_path / "first") as replay:
        ar.Client(replay).snapshot(tmp_path / "second")
    with Local(restore=tmp_path / "second") as replay:
        assert first_obs(replay) == starts(kind, complete)


# a: add a step, s: snapshot, d: state_dict, f: flush, c: close, i: read the table.
# After "|" come the restore, and l: load_state_dict.
@pytest.mark.parametrize(
    "order", ["sd|il", "ds|il", "dfs|l", "dis|l", "dcs|l", "dsc|l", "saad|l", "saad|il"]
)
@pytest.mark.parametrize("kind", ["3-step", slow("sequences"), slow("steps")])
def test_each_item_counts_once_in_any_order(kind, order, tmp_path):
    steps, state = 7, None
    for half in order.split("|"):
        with Local(restore=tmp_path if state else None) as replay:
            client, actor = ar.Client(replay), ACTORS[kind](replay)
            add_counting(actor, 0 if state else steps)
            for action in half:
                if action == "a":
                    add_counting(actor, 1, start=steps)
                    steps += 1
                elif action == "d":
                    state = actor.state_dict()
                elif action == "s":
                    client.snapshot(tmp_path)
                elif action == "l":
                    actor.load_state_dict(state)
                    add_counting(actor, 14 - steps, start=steps, episode=14)
                    actor.flush()
                    assert first_obs(replay) == starts(kind, 14)
                    assert client.info().episodes == (kind == "steps") * (1 + ("cs" in order))
                else:
                    {"f": actor.flush, "c": actor.close, "i": client.info}[action]()


def test_a_data_directory_that_got_the_close_has_each_item_once(tmp_path):
    with Local(data_dir=tmp_path) as replay, ar.Actor(replay, n_step=3) as actor:
        add_counting(actor, 5)
        state = actor.state_dict()
    for steps in (9, 9):  # the second time, the table is further on than the state
        with Local(data_dir=tmp_path) as replay, ar.Actor(replay, n_step=3) as actor:
            before = first_obs(replay)
            actor.load_state_dict(state)
            add_counting(actor, 4, start=5, episode=steps)
            actor.flush()
            assert first_obs(replay) == sorted([*before, 5, 6, 7, 8])
    assert before == list(range(9))


@pytest.mark.parametrize("mode", [slow("disabled"), "next_step", slow("same_step")])
@pytest.mark.parametrize("envs", [None, 3])
def test_new_environments_end_the_episodes_as_truncated(envs, mode):
    with Local() as replay:
        walk, state, cut = Walk(0, envs, mode, "number"), None, []
        for _ in range(25):
            actor = ar.StepActor(replay, num_envs=envs, autoreset=mode)
            if state:
                actor.load_state_dict(state)
            for _ in range(3):
                step, more = walk.step()
                actor.add(*step, **more)
            state = actor.state_dict()
            actor._sender._recorder = None  # as if the process were killed
            is_open = ~walk.has_ended & (walk.obs % 1000 > 0)
            cut += (walk.obs[is_open] - 1).tolist()
            walk.reset()
        actor = ar.StepActor(replay, num_envs=envs, autoreset=mode)
        actor.load_state_dict(state)
        actor.close()
        data = contents(replay).data
    assert (data["next_obs"] == data["obs"] + 1).all()
    assert len(set(data["obs"])) == len(data["obs"]) >= 60 * (envs or 1)
    assert len(cut) > 15
    assert set(cut) <= set(data["obs"][data["truncated"]])


def test_an_environment_that_was_about_to_reset_may_start_where_it_stopped():
    options = {"n_step": 1, "num_envs": 2, "autoreset": "next_step"}
    with Local() as replay, ar.Actor(replay, **options) as actor:
        actor.add([1, 7], [0, 0], [1, 1], [0, 8], [True, False])
        state = actor.state_dict()
    with Local() as replay, ar.Actor(replay, **options) as actor:
        actor.load_state_dict(state)
        actor.add([0, 5], [0, 0], [0, 0], [1, 6], [False, False])
        actor.flush()
        assert first_obs(replay) == [0, 1, 5, 7]


@pytest.mark.slow
def test_a_wrong_mode_is_refused_at_the_same_step_however_often_the_actor_stops():
    def steps_until_refused(stops):
        walk = Walk(3, 2, "same_step", "number")
        options = {"num_envs": 2, "autoreset": "next_step"}
        replay = Local()
        actor = ar.Actor(replay, **options)
        for count in range(500):
            (obs, action, reward, next_obs, *ends), _ = walk.step()
            # Every episode starts at 0, and earns nothing.
            try:
                actor.add(obs % 1000, action, 0 * reward, next_obs % 1000, *ends)
            except ar.InvalidInput as error:
                return count, str(error)
            if stops:
                state = actor.state_dict()
                actor = ar.Actor(replay := Local(), **options)
                actor.load_state_dict(state)
        return None

    count, why = steps_until_refused(stops=False)
    assert "same-step" in why
    assert steps_until_refused(stops=True) == (count, why)


def test_blocks_that_once_shared_a_request_count_once_if_only_some_are_sent_again():
    def killed(actor):
        state = actor.state_dict()
        actor._guard.holders.clear()
        actor.close()
        return state

    with Local() as replay:
        actor = ar.Actor(replay, n_step=1)
        for start in (0, 4):
            add_counting(actor, 4, start=start)
            actor._sender.seal_if_free(Extent.FLUSH)
        for block in actor._sender.writer._unsettled:
            block.receipts.append((7, 1))  # as a service's writer does
        state = killed(actor)
    with Local(samples_per_insert=1, ratio_tolerance=2, min_size=1) as replay:
        actor = ar.Actor(replay, n_step=1)
        actor.load_state_dict(state)
        assert first_obs(replay) == [0, 1, 2, 3]
        state = killed(actor)
        with ar.Actor(replay, n_step=1) as actor:
            actor.load_state_dict(state)
        assert first_obs(replay) == list(range(8))


def assert_plain(value):
    assert type(value) in (dict, list, str, bytes, int, float, bool, type(None))
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            assert_plain(part)


@pytest.fixture
def state():
    with Local() as replay, ar.Actor(replay, n_step=3) as actor:
        add_counting(actor, 2)
        return actor.state_dict()


def test_a_state_is_plain_values(state):
    assert_plain(state)


@pytest.mark.parametrize("kind", ["3-step", "sequences", "steps"])
def test_a_stored_state_of_version_1_loads(kind):
    """Each is of an actor that had taken the first 7 of these steps."""
    path = Path(__file__).parents[2] / "fixtures" / "actor-states-1.json"
    state = json.loads(path.read_text())[kind]
    with Local() as resumed, Local() as steady:
        with ACTORS[kind](resumed) as actor:
            actor.load_state_dict(state | {"data": bytes.fromhex(state["data"])})
            add_counting(actor, 3, start=7, extras=str)
        with ACTORS[kind](steady) as actor:
            add_counting(actor, 10, extras=str)
        assert_same(contents(resumed).data, contents(steady).data)


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda state: None, "must be a result of Actor.state_dict"),
        (lambda state: state | {"kind": "StepActor"}, "same class"),
        (lambda state: state | {"version": 2}, "upgrade"),
        (lambda state: {"kind": "Actor", "version": 1}, "has no 'data'"),
        (lambda state: state | {"data": flipped(state["data"])}, "damaged"),
        (lambda state: state | {"data": state["data"][:-1]}, "damaged"),
        (lambda state: state | {"data": "text"}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(state, change, why):
    with Local() as replay, ar.Actor(replay, n_step=3) as actor:
        with pytest.raises(ar.InvalidInput, match=why):
            actor.load_state_dict(change(copy.deepcopy(state)))
        actor.load_state_dict(state)
        add_counting(actor, 1, start=2)
        assert first_obs(replay) == [0]


@pytest.mark.parametrize(
    "other",
    [
        {"n_step": 2},
        {"gamma": 0.5},
        {"keep_q_values": True},
        {"reward_shape": 2},
        {"autoreset": "next_step"},
        {"num_envs": 1, "autoreset": "disabled"},
    ],
)
def test_other_options_are_refused_by_name(state, other):
    with Local() as replay, ar.Actor(replay, **{"n_step": 3} | other) as actor:
        with pytest.raises(ar.InvalidInput, match=f"^{next(iter(other))} is .* same options"):
            actor.load_state_dict(state)
        assert actor._sender.recorder is None


def test_the_state_of_another_table_s_actor_is_refused(tmp_path):
    with Local(tables={"a": {}, "b": {}}) as replay:
        add_counting(actor := ar.Actor(replay, n_step=3, table="a"), 6)
        ar.Client(replay, table="a").snapshot(tmp_path)
        state = actor.state_dict()
    with Local(restore=tmp_path) as replay:
        with ar.Actor(replay, n_step=3, table="b") as actor:
            with pytest.raises(ar.InvalidInput, match=r"^table is 'b', .* table='a'"):
                actor.load_state_dict(state)
        with ar.Actor(replay, n_step=3, table="a") as actor:
            actor.load_state_dict(state)
        assert [ar.Client(replay, table=name).info().size for name in "ab"] == [6, 0]


@pytest.mark.parametrize("where", ["local", slow("service")])
def test_two_open_actors_of_a_table_cannot_share_a_state(state, where, serve):
    with Local() as local, Local() as elsewhere, ar.Actor(elsewhere, n_step=3) as other:
        replay = local if where == "local" else serve().address
        other.load_state_dict(state)
        with ar.Actor(replay, n_step=3) as second:
            with ar.Actor(replay, n_step=3) as first:
                first.load_state_dict(state)
                with pytest.raises(ar.InvalidInput, match="a state of its own"):
                    second.load_state_dict(state)
            second.load_state_dict(state)
        assert first_obs(replay) == [0, 1]


def test_a_state_may_outlive_an_actor_that_was_dropped():
    with Local() as replay:
        add_counting(actor := ar.Actor(replay, n_step=3), 5)
        state = actor.state_dict()
        actor = ar.Actor(replay, n_step=3)
        actor.load_state_dict(state)
        actor.close()
        assert first_obs(replay) == list(range(5))


def test_an_actor_with_steps_or_a_table_with_other_fields_refuses_a_state(state):
    with Local() as replay, ar.Actor(replay, n_step=3) as actor:
        actor.add(0.5, 0, 0, 1.5, True)
        with pytest.raises(ar.InvalidInput, match="already has steps"):
            actor.load_state_dict(state)
        actor.flush()
        assert first_obs(replay) == [0.5]
        with pytest.raises(ar.InvalidInput, match="obs is int64"):
            ar.Actor(replay, n_step=3).load_state_dict(state)
