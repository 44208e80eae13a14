"""Tapes of 64 x 64 colour frames, as world models take them."""

import numpy as np

from apex_replay_cli.loadtest.workloads import Tape, noise_tape

_SIDE = 64


def game_tape() -> Tape:
    """Real MsPacman frames under random play, cut into the episodes of the other tapes."""
    from ale_py.vector_env import AtariVectorEnv

    tape, rng = noise_tape(1), np.random.default_rng(0)
    env = AtariVectorEnv(
        "ms_pacman", 1, img_height=_SIDE, img_width=_SIDE, grayscale=False, stack_num=1
    )
    env.reset(seed=0)
    actions = rng.integers(env.single_action_space.n, size=(len(tape.frames), 1))
    frames = [env.step(action)[0].reshape(_SIDE, _SIDE, 3).copy() for action in actions]
    return tape._replace(frames=np.array(frames))


def camera_tape() -> Tape:
    """A made-up scene that pans, under sensor noise of 3 grey levels: the slowest to decode."""
    tape, rng, (y, x) = noise_tape(1), np.random.default_rng(0), np.mgrid[:_SIDE, :_SIDE]
    frames = np.empty((len(tape.frames), _SIDE, _SIDE, 3), np.uint8)
    for time, frame in enumerate(frames):
        scene = 128 + 60 * np.sin((x + 3 * time) / 40) + 50 * np.cos(y / 55)
        frame[:] = (scene[..., None] + 3 * rng.standard_normal(frame.shape)).clip(0, 255)
    return tape._replace(frames=frames)
