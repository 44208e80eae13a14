"""A Minari dataset becomes the steps that a StepActor would have written."""

import json
import tempfile
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.vec_env import VecTransposeImage

import apex_replay as ar
from apex_replay_adapters import minari as adapter
from apex_replay_adapters.minari import import_dataset
from apex_replay_adapters.sb3 import ReplayBuffer
from apex_replay_server import Local
from sb3_tasks import OBSERVATIONS, assert_same_rows, distinct_rows, model_of, noise
from support import assert_same, rows, run_command

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(is set to None|env_spec)")]

BOX, TEXT = spaces.Box(-1, 1, (3,)), spaces.Text(9, charset="abcö ")
SPACES = {
    "box": (BOX, BOX),
    "text": (TEXT, TEXT),
    "dict": (
        spaces.Dict(
            {
                "arm": spaces.Dict({"joints": BOX}),
                "mission": TEXT,
                "pair": spaces.Tuple([BOX, spaces.Discrete(3)]),
            }
        ),
        spaces.Discrete(4),
    ),
}
# Each episode's length, and its last step's flags. The last one is unfinished.
EPISODES = [(5, True, False), (1, False, True), (9, False, False)]


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def columns(values):
    if isinstance(values[0], dict):
        return {key: columns([each[key] for each in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(columns, zip(*values, strict=True)))
    return list(values) if isinstance(values[0], str) else np.array(values)


def record(name, actor=None, last_reward=0.1):
    """Makes the dataset, and gives the same steps to the actor."""
    (observations, actions), buffers = SPACES[name], []
    observations.seed(0), actions.seed(0)
    for length, terminated, truncated in EPISODES:
        obs, acts = (
            [observations.sample() for _ in range(length + 1)],
            [actions.sample() for _ in range(length)],
        )
        is_last, rewards = np.arange(length) == length - 1, np.arange(length) / 3
        rewards[-1] = last_reward if length == 9 else 1
        flags = {"terminations": [*is_last & terminated], "truncations": [*is_last & truncated]}
        buffers.append(
            EpisodeBuffer(
                observations=columns(obs), actions=columns(acts), rewards=[*rewards], **flags
            )
        )
        for step in (
            zip(obs, acts, rewards, obs[1:], *flags.values(), strict=False) if actor else ()
        ):
            actor.add(*step)
    return minari.create_dataset_from_buffers(
        f"test/{name}-v0", buffers, observation_space=observations, action_space=actions
    )


@pytest.mark.parametrize("name", SPACES)
def test_the_steps_are_a_step_actors_and_mix_with_them(name):
    replay, shown = Local(tables={"online": {}, "demos": {}}), []
    with ar.StepActor(replay, table="online") as actor:
        record(name, actor)
    assert (
        import_dataset(replay, f"test/{name}-v0", "demos", progress=lambda *a: shown.append(a))
        == 15
    )
    online, demos = (ar.Client(replay, table=table) for table in ("online", "demos"))
    assert_same(next(demos.scan()).data, next(online.scan()).data)
    assert demos.info().episodes == 3
    assert [fraction for phase, fraction, _ in shown if phase == "reading"] == [1 / 3, 2 / 3, 1]
    assert shown[-1] == ("imported", 1, "15 steps of 3 episodes")
    with ar.Learner(replay, table={"online": 1, "demos": 1}, window=ar.NStep(3)) as learner:
        assert learner.sample().table.mean() == 0.5


def test_the_command_imports_whatever_the_ratio_says(serve):
    record("dict")
    address = serve(shards=2, samples_per_insert=1000, ratio_tolerance=1000).address
    done = run_command("import", address, "--minari", "test/dict-v0")
    assert (done.returncode, done.stdout) == (0, "imported 15 steps of 3 episodes\n"), done.stderr
    assert "inserting" in done.stderr
    done = run_command("import", address, "--minari", "test/none-v0")
    assert (done.returncode, "no Minari dataset 'test/none-v0'" in done.stderr) == (2, True)


def test_some_episodes_of_a_dataset_and_its_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    dataset = record("box").filter_episodes(lambda episode: len(episode) > 1)
    assert import_dataset(Local(), dataset) == 14
    assert "100%" in capsys.readouterr().err


def test_a_bad_episode_is_named_and_nothing_is_imported():
    message = "episode 2: step 8 has the reward nan. Nothing was imported"
    with pytest.raises(ar.InvalidInput, match=message):
        import_dataset(replay := Local(), record("box", last_reward=np.nan))
    assert ar.Client(replay).info().size == 0


def without(name):
    def damage(folder):
        with h5py.File(folder / "main_data.hdf5", "a") as file:
            del file[name]

    return damage


def with_few_actions(folder):
    without("episode_2/actions")(folder)
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file["episode_2/actions"] = np.zeros((2, 3), np.float32)


def with_no_spaces(folder):
    metadata = json.loads((folder / "metadata.json").read_text())
    del metadata["observation_space"]
    (folder / "metadata.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "main_data.hdf5").write_bytes(b"x" * 99), "read episode 0 of"),
        (lambda folder: (folder / "main_data.hdf5").unlink(), "cannot read 'test/box-v0'"),
        (lambda folder: (folder / "metadata.json").write_text("{"), "cannot read 'test/box-v0'"),
        (with_no_spaces, "cannot read 'test/box-v0'"),
        (without("episode_2"), "cannot read episode 2 of 'test/box-v0'"),
        (without("episode_1/rewards"), "cannot read episode 1 of 'test/box-v0'"),
        (with_few_actions, "episode 2: .*action"),
    ],
)
def test_a_damaged_dataset_is_named_and_nothing_is_imported(damage, message):
    damage(Path(record("box").storage.data_path))
    with pytest.raises(ar.InvalidInput, match=f"{message}.*Nothing was imported"):
        import_dataset(replay := Local(), "test/box-v0")
    assert ar.Client(replay).info().size == 0


def test_an_import_pushes_out_no_item_unasked():
    dataset, replay, shown = record("box"), Local(capacity=20), []
    import_dataset(replay, dataset)
    with pytest.raises(ar.InvalidInput, match=r"has room for 5.*keep_newest=True"):
        import_dataset(replay, dataset)
    assert ar.Client(replay).info().inserted == 15
    small, progress = Local(capacity=10), lambda *given: shown.append(given[2])
    assert import_dataset(small, dataset, keep_newest=True, progress=progress) == 10
    assert shown[-1] == "the newest 10 of 15 steps of 3 episodes"


def test_steps_get_the_highest_priority_and_a_mismatch_names_the_dataset():
    import_dataset(replay := Local(epsilon=0), dataset := record("box"))
    client = ar.Client(replay)
    client.update(next(client.scan()).key[:1], [7])
    import_dataset(replay, dataset)
    assert next(client.scan()).priority[15:].tolist() == [7] * 15
    with pytest.raises(ar.InvalidInput, match="test/text-v0") as raised:
        import_dataset(replay, record("text"))
    assert tempfile.gettempdir() not in str(raised.value)


def generated(random, observations, actions):
    """A dataset of episodes with random lengths and ends."""
    buffers = []
    observations.seed(int(random.integers(99))), actions.seed(int(random.integers(99)))
    for length in random.integers(1, 8, random.integers(3, 9)):
        is_last, flags = np.arange(length) == length - 1, random.random(2) < 0.5
        buffers.append(
            EpisodeBuffer(
                observations=columns([observations.sample() for _ in range(length + 1)]),
                actions=columns([actions.sample() for _ in range(length)]),
                rewards=[*random.normal(size=length)],
                terminations=[*is_last & flags[0]],
                truncations=[*is_last & flags[1]],
            )
        )
    own = {"observation_space": observations, "action_space": actions}
    return minari.create_dataset_from_buffers("test/generated-v0", buffers, **own)


@pytest.mark.parametrize("seed", range(6))
def test_the_table_has_minaris_own_episodes(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(adapter, "_FILE_STEPS", [4, 1000][seed % 2])
    dataset = generated(random, *list(SPACES.values())[seed % 3])
    dataset = dataset.filter_episodes(lambda episode: episode.id != 1)
    replay = Local()
    assert import_dataset(replay, dataset) == dataset.total_steps
    client, start = ar.Client(replay), 0
    stored = next(client.scan()).data
    for episode in dataset.iterate_episodes():
        own = rows(stored, slice(start, start := start + len(episode)))
        ends = np.arange(len(episode)) == len(episode) - 1
        expected = {
            "obs": rows(episode.observations, slice(-1)),
            "action": episode.actions,
            "reward": episode.rewards.astype(np.float32),
            "next_obs": rows(episode.observations, slice(1, None)),
            "terminated": episode.terminations,
            "truncated": episode.truncations | ends & ~episode.terminations,
        }
        np.testing.assert_equal({name: own[name] for name in expected}, expected)
    assert client.info().episodes == len(dataset)


@pytest.mark.parametrize(
    ("observations", "bounds"), [("box", (-2, 2)), ("image", (0, 0.4)), ("dict", (-1, 1))]
)
def test_an_sb3_buffer_gets_the_steps_as_its_model_would_store_them(observations, bounds):
    actions = spaces.Box(*bounds, (2,))
    dataset = generated(np.random.default_rng(0), OBSERVATIONS[observations], actions)
    ours, theirs = (
        model_of(noise(observations, actions), sb3.SAC, replay_buffer_class=kind)
        for kind in (ReplayBuffer, None)
    )
    import_dataset(ours.replay_buffer, dataset)
    for episode in dataset.iterate_episodes():
        seen = episode.observations
        if observations == "image":
            seen = VecTransposeImage.transpose_image(seen)
        for t, action in enumerate(theirs.policy.scale_action(episode.actions)):
            obs, next_obs = rows(seen, [t]), rows(seen, [t + 1])
            end = (episode.rewards[t], episode.terminations[t], [{}])
            theirs.replay_buffer.add(obs, next_obs, action, *end)
    assert ours.replay_buffer.size() == theirs.replay_buffer.size()
    assert_same_rows(*(distinct_rows(each.replay_buffer, draws=600) for each in (ours, theirs)))
    assert ours.learn(4).replay_buffer.client.info().size == dataset.total_steps + 4
