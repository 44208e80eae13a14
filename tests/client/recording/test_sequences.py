import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import apex_replay as ar
import images
from reference import Step, assert_stored, sequences
from support import contents, emptied, sealing_every
from taping import MODES, play, vector_env

pytestmark = [pytest.mark.core, pytest.mark.both]


def test_sequences_worked_on_paper(address):
    with ar.SequenceActor(address, length=3, period=2, burn_in=1) as actor:
        for t in range(1, 6):
            actor.add(t, 10 * t, -t, t + 1, t == 5, state=100 * t, priority=t)
    stored = contents(address)
    assert {name: column.tolist() for name, column in stored.data.items()} == {
        "obs": [[0, 1, 2, 3, 4], [2, 3, 4, 5, 6], [4, 5, 6, 0, 0]],
        "action": [[0, 10, 20, 30], [20, 30, 40, 50], [40, 50, 0, 0]],
        "reward": [[0, -1, -2, -3], [-2, -3, -4, -5], [-4, -5, 0, 0]],
        "mask": [[0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 0, 0]],
        "terminated": [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]],
        "truncated": [[0] * 4] * 3,
        "state": [100, 200, 400],
    }
    np.testing.assert_allclose(stored.priorities, [2.9, 4.9, 5])


@given(
    seed=st.integers(0, 2**32),
    length=st.integers(1, 7),
    period=st.integers(1, 9),
    burn_in=st.integers(0, 8),
    seal_every=st.integers(1, 20),
)
def test_random_steps_equal_a_reconstruction(
    shared_either, seed, length, period, burn_in, seal_every
):
    rng, address, steps = np.random.default_rng(seed), emptied(shared_either), []
    options = {"length": length, "period": period, "burn_in": burn_in}

    def observe():
        return {"wide": rng.random(9), "narrow": rng.integers(9)}

    with sealing_every(seal_every), ar.SequenceActor(address, **options) as actor:
        for _ in range(60):
            is_cut = not steps or rng.random() < 0.04
            if is_cut and steps:
                steps[-1].truncated |= not steps[-1].terminated
            step = Step(
                *(
                    observe() if is_cut else steps[-1].next_obs,
                    rng.random(2),
                    rng.normal(),
                    observe(),
                ),
                *(rng.random(2) < 0.03).tolist(),
                priority=rng.normal() if rng.random() < 0.8 else None,
                extras={"logit": rng.normal()},
                state=(rng.random(3), rng.random(3)),
            )
            step.add_to(actor)
            steps.append(step)
            if step.terminated or step.truncated:
                actor.end_episode()  # the next episode starts from this very observation
    assert_stored(address, [steps], sequences, length, period, burn_in)


@pytest.mark.parametrize("mode", MODES)
def test_vector_environments(address, mode):
    env, options = vector_env("nested", mode), {"length": 6, "period": 3, "burn_in": 2}
    with sealing_every(30), ar.SequenceActor.for_env(address, env, **options) as actor:
        play(env, actor, 100, is_disabled=mode == "disabled")
    tapes = env.get_attr("steps")
    for number, steps in enumerate(tapes):
        for step in steps:
            step.extras = {"env": number}
    assert_stored(address, tapes, sequences, 6, 3, 2)


def test_flush_sends_whole_sequences_and_priority_fn_sees_them(client, address):
    def priority_fn(data):
        return ar.sequence_priority(data["reward"], data["mask"], eta=0)

    with ar.SequenceActor(address, length=4, period=2, priority_fn=priority_fn) as actor:
        for t in range(6):
            actor.add(t, 0, t, t + 1, False)
        actor.flush()
        assert client.info().size == 2
    assert contents(address).priorities.tolist() == [1.5, 3.5, 4.5]


@pytest.mark.parametrize("axis", [0, -1])
def test_overlapping_sequences_share_their_frames(client, address, axis):
    frames = images.noise(np.random.default_rng(0), 2004, (20, 20))
    obs = images.stacks(frames, 4, lambda stack: np.stack(stack, axis))
    steps = [Step(obs[t], 0, 0.0, obs[t + 1], False, False) for t in range(2000)]
    with ar.SequenceActor(address, length=80, period=40, burn_in=40) as actor:
        for step in steps:
            step.add_to(actor)
    assert_stored(address, [steps], sequences, 80, 40, 40)
    assert client.info().size_bytes < 1.5 * frames.nbytes  # 12 times, if nothing were shared


def test_sequence_priority():
    errors = np.array([[1, -5, np.nan], [2, 2, 8], [7, 7, 7]], np.float32)
    mask = [[1, 1, 0], [1, 1, 1], [0, 0, 0]]
    np.testing.assert_allclose(ar.sequence_priority(errors, mask), [4.8, 7.6, 0])
    np.testing.assert_allclose(ar.sequence_priority(errors[..., None], mask, eta=0), [3, 4, 0])
    assert ar.sequence_priority(errors[1], mask[1], eta=1) == 8
    for arguments, message in [
        ((errors, np.ones((3, 3))), r"td_errors\[0, 2\] is nan"),
        ((errors[:, 1:], mask), r"pass mask\[:, burn_in:\]"),
        ((errors, mask, 2), "eta is 2"),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            ar.sequence_priority(*arguments)
