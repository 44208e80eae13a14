"""Items that are single steps, from which a draw cuts its windows. No I/O."""

from collections.abc import Mapping, Sequence

import numpy as np

from apex_replay._recording.nstep import Items
from apex_replay._recording.open_episodes import SourcedSteps
from apex_replay._recording.steps import Steps, Window
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.encoder import Column
from apex_replay_core.codec.nest import Nest
from apex_replay_core.windows import FLAG, FLOAT


class SingleSteps:
    """The ItemMaker of a StepActor. It never changes."""

    has_episodes = True

    def __init__(self, reward_shape: tuple[int, ...]) -> None:
        self.window = Window(1)
        self.reward_shape = reward_shape
        self.steps_between_seals = 128

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        reward = FLOAT._replace(shape=self.reward_shape)
        own = {"reward": reward, "step_discount": FLOAT, "terminated": FLAG, "truncated": FLAG}
        return {"obs": obs, "next_obs": obs, **own, **carried}

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        # With one environment, the steps nearly always lie side by side, and need no copy.
        own = slice(starts.item(0), starts.item(-1) + 1)
        if own.stop - own.start == len(starts):
            rows = steps.rows[own]
            obs_at = steps.obs_at[own]
        else:
            rows = steps.rows.take(starts)
            obs_at = steps.obs_at.take(starts)
        rewards = steps.carried("reward", starts)[0] if self.reward_shape else rows["reward"]
        terminated = rows["terminated"].copy()
        truncated = rows["truncated"].copy()
        fields: dict[str, Sequence[Column]] = {
            "obs": steps.observations(obs_at),
            "next_obs": steps.observations(obs_at + 1),
            "reward": [rewards.astype(np.float32)],
            "step_discount": [rows["discount"].astype(np.float32)],
            "terminated": [terminated],
            "truncated": [truncated],
            **{name: steps.carried(name, starts) for name in carried},
        }
        envs = rows["env"].astype(np.int64)
        episodes = SourcedSteps(
            range(envs.item(-1) + 1), envs, terminated | truncated, rows["time"]
        )
        return Items(fields, rows["priority"].copy(), episodes)
