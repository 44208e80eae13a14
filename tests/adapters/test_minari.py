"""A Minari dataset becomes the steps that a StepActor would have written."""

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import apex_replay as ar
from apex_replay_adapters.minari import import_dataset
from apex_replay_server import Local
from support import assert_same, run_command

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
    assert [fraction for _, fraction, _ in shown] == [5 / 15, 6 / 15, 1, 1]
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


def test_a_bad_episode_is_named_with_what_was_imported():
    message = "episode 2: step 8 has the reward nan. The 6 steps of the episodes before it are"
    with pytest.raises(ar.InvalidInput, match=message):
        import_dataset(Local(), record("box", last_reward=np.nan))
