"""apex-replay taking whole rollouts, with `extend`."""

import numpy as np

from .. import simulators
from .ours_timed import _Filled


class Extend(_Filled):
    def prepare(self) -> None:
        self._rollout = simulators.rollout(self.job.tape_folder)
        self.fill(
            lambda: self.step() * simulators.STEPS,
            n_step=3,
            num_envs=simulators.ENVS,
            autoreset="same_step",
        )

    def step(self) -> int:
        rollout = self._rollout
        self.actor.extend(
            rollout.obs,
            rollout.action,
            rollout.reward,
            rollout.next_obs,
            rollout.terminated,
            rollout.truncated,
            info={"final_obs": rollout.true_next_obs},
        )
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        data = self.drawn(items * simulators.STEPS)
        return data | {"action": data["action"][:, 0].astype(np.int64)}


CASES = {"extend": Extend}
