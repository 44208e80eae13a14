"""Variable fields through the three actors and the windows.

The oracle is the same run with numbers in their place: each value is a function of its number.
"""

import gymnasium as gym
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.recorder import Recorder
from apex_replay_core import limits
from apex_replay_server import Local
from support import assert_same, contents, no_timed_sealing, sealing_every

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service, pytest.mark.core]


def variable(numbers, wrap=ar.Objects):
    """0, which is what padding has, gives the empty value of each kind."""
    flat = np.reshape(numbers, -1).tolist()

    def shaped(values):
        return np.fromiter(values, object).reshape(np.shape(numbers))

    return {
        "number": numbers,
        "text": shaped("é" * n for n in flat),
        "points": ar.Ragged([np.full((n % 5, 2), n) for n in flat], "int16", (2,)),
        "meta": wrap(shaped({"n": n} if n else None for n in flat)),
    }


def given(numbers, envs):
    data = variable(np.reshape(numbers, -1))
    picture = np.repeat(data["number"][:, None], 600, axis=1).astype(np.uint8)
    if envs:
        return data | {"picture": picture, "text": tuple(data["text"])}
    return data | {"number": numbers, "text": data["text"][0], "picture": picture[0]}


def check(data):
    for name in {"obs", "next_obs", "action", "extras", "state"} & data.keys():
        own = dict(data[name])
        assert (own.pop("picture") == own["number"][..., None] % 256).all()
        assert_same(own, variable(own["number"], lambda values: values), name)


def run(actor, envs, **more):
    for step in range(1, 60):
        now = step + 100 * np.arange(envs) if envs else np.int64(step)
        obs, action, next_obs = (given(n, envs) for n in (now, 2 * now, now + 1))
        if step % 17 == 0:  # an episode ends, and the next starts elsewhere
            next_obs = given(now + 50, envs)
        others = {name: given(3 * now, envs) for name in ("extras", *more)}
        actor.add(obs, action, 1.0, next_obs, step % 17 == 0, **others)


@pytest.mark.slow
@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("kind", [ar.Actor, ar.SequenceActor, ar.StepActor])
def test_each_value_stays_with_its_step(client, address, kind, envs):
    options = {"num_envs": envs, "autoreset": "disabled"} if envs else {}
    if is_sequence := kind is ar.SequenceActor:
        options |= {"length": 4, "period": 2, "burn_in": 2}

    def priority_fn(data):
        check(data)
        return np.ones(len(data["reward"]))

    with sealing_every(7), kind(address, priority_fn=priority_fn, **options) as actor:
        run(actor, envs, **({"state": 1} if is_sequence else {}))
        assert len(actor._sender._recorder._values._values) < 400  # of the 1,300 that went in
    data = contents(address).data
    check(data)
    assert len(data["reward"]) == (31 if is_sequence else 59) * (envs or 1)
    assert data["truncated"].reshape(len(data["reward"]), -1).any(axis=1).sum() <= 3 * (envs or 1)
    for window in [ar.NStep(3), ar.Sequence(5, 2)] if kind is ar.StepActor else []:
        check(client.sample(99, window=window).data)


def test_windows_of_any_data_and_of_steps_encoded_in_different_ways(client):
    for start, size in ((1, 1), (2, 9), (11, 2)):
        numbers = np.arange(start, start + size)
        stack = np.repeat((numbers[:, None] + np.arange(4))[..., None], 200, axis=2).astype("u1")
        client.insert({"obs": given(numbers, size), "stack": stack}, episode="only")
    batch = client.sample(40, window=ar.Sequence(6, 3))
    check(batch.data)
    assert batch.obs["points"].lengths.shape == (40 * 9,)


def test_hindsight_takes_a_text_as_a_goal(client, address):
    def obs(at):
        return {"achieved_goal": "room " * at, "desired_goal": "exit"}

    def reward(achieved, goal, info):
        assert (info["path"].lengths == [text.count("room") for text in achieved]).all()
        return achieved == goal

    with ar.StepActor(address) as actor:
        for at in range(4):
            actor.add(
                obs(at), 0, 0, obs(at + 1), at == 3, extras={"path": ar.Ragged([range(at + 1)])}
            )
    batch = client.sample(40, window=ar.Hindsight(reward, strategy="final", share=1))
    assert set(batch.obs["desired_goal"]) == {"room " * 4}
    assert (batch.reward == batch.terminated).all()


def test_a_changed_text_alone_ends_an_episode(client, address):
    with ar.StepActor(address) as actor:
        for mission in ("left", "left", "right"):
            actor.add({"mission": mission, "x": 0}, 0, 0, {"mission": mission, "x": 0}, False)
    assert client.info().episodes == 2


SPACE = gym.spaces.Dict(
    mission=gym.spaces.Text(20, min_length=0, charset="ab é字"),
    stacked=gym.spaces.Sequence(gym.spaces.Box(0, 1, (3,)), stack=True),
    listed=gym.spaces.Sequence(gym.spaces.Discrete(9)),
    graph=gym.spaces.Graph(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(4)),
)


class Sampled(gym.Env):
    """Its observations are samples of SPACE, of which some graphs have no edge."""

    observation_space, action_space = SPACE, gym.spaces.Text(3)

    def __init__(self):
        self.seen = []

    def reset(self, **_):
        nodes = len(self.seen) % 3 + 1
        graph = SPACE["graph"].sample(num_nodes=nodes, num_edges=nodes - 1)
        self.seen.append(SPACE.sample() | {"graph": graph})
        return self.seen[-1], {}

    def step(self, action):
        return self.reset()[0], 1.0, len(self.seen) % 4 == 0, False, {}


def wrapped(rows):
    graph = gym.spaces.GraphInstance(
        ar.Ragged(row["graph"].nodes for row in rows),
        ar.Ragged((row["graph"].edges for row in rows), "int64"),
        ar.Ragged((row["graph"].edge_links for row in rows), "int32", (2,)),
    )
    sequences = {name: ar.Ragged(row[name] for row in rows) for name in ("stacked", "listed")}
    return {"mission": [row["mission"] for row in rows], "graph": graph, **sequences}


def test_gymnasium_spaces_round_trip(client, address):
    SPACE.seed(0)
    env = Sampled()
    with ar.StepActor(address) as actor:
        obs = env.reset()[0]
        for _ in range(20):
            next_obs, *rest, _ = env.step(action := env.action_space.sample())
            one, other = (wrapped([o]) | {"mission": o["mission"]} for o in (obs, next_obs))
            actor.add(one, action, rest[0], other, *rest[1:])
            obs = next_obs
    assert_same(contents(address).data["obs"], wrapped(env.seen[:-1]))
    assert client.sample(1).obs["graph"]._fields == ("nodes", "edges", "edge_links")


def test_a_vector_environments_last_observation_needs_no_wrapping(address):
    SPACE.seed(1)
    envs = gym.vector.SyncVectorEnv([Sampled] * 2, autoreset_mode="SameStep")

    def wrap(obs):
        rows = list(gym.vector.utils.iterate(envs.observation_space, obs))
        return wrapped(rows) | {"mission": obs["mission"]}

    with no_timed_sealing(), ar.StepActor.for_env(address, envs) as actor:
        obs = envs.reset()[0]
        for _ in range(3):
            next_obs, reward, *flags, info = envs.step(action := envs.action_space.sample())
            actor.add(wrap(obs), action, reward, wrap(next_obs), *flags, info=info)
            obs = next_obs
    seen = [obs for env in envs.envs for obs in env.seen[1:4]]
    assert_same(contents(address).data["next_obs"], wrapped(seen))


@pytest.mark.parametrize(
    "later", [np.ones((3, 2)), ((1, 2), (3, 4), (5, 6))], ids=["array", "tuple"]
)
def test_a_length_that_changes_shows_how_to_wrap_it(address, later):
    first = later[:2] if isinstance(later, np.ndarray) else (1, 2)
    with ar.Actor(address) as actor, pytest.raises(ar.InvalidInput, match=r"ar.Ragged\(\[row\]\)"):
        actor.add(first, 0, 0, later if isinstance(later, np.ndarray) else (1, 2, 3), False)


def test_a_step_whose_sequences_could_pass_the_limit_is_refused_at_once(address):
    with ar.SequenceActor(address, length=80) as actor:
        with pytest.raises(ar.InvalidInput, match="the limit for an item"):
            actor.add(0, bytes(limits.ITEM_BYTES // 79), 0, 0, False)
        actor.add(0, b"small", 0, 0, True)
    assert contents(address).data["action"][0, 0] == b"small"


def test_large_values_are_sealed_before_they_pile_up(address, monkeypatch):
    monkeypatch.setattr("apex_replay._recording.recorder._SEAL_VALUE_BYTES", 10_000)
    monkeypatch.setattr(Recorder, "is_due", lambda *_: False)
    with ar.Actor(address, n_step=1) as actor:
        for step in range(50):
            actor.add(0, bytes([step]) * 4000, 0, 0, False)
            assert len(actor._sender._recorder._values._values) < 7


def test_an_episode_may_go_on_from_an_end_whose_values_have_been_sent():
    with Local() as replay:
        with ar.StepActor(replay) as actor:
            actor.add("hall", 0, 1.0, "stairs", True)
            actor.flush()
            actor.add("stairs", 0, 1.0, "attic", False)
        assert list(contents(replay).data["obs"]) == ["hall", "stairs"]
