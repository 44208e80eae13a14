"""apex-replay in the cases of plan.TIMED. With the option `local` it is a Local, else a service."""

import itertools
from importlib.metadata import version
from unittest import mock

import numpy as np

import apex_replay as ar
from apex_replay._remote import shared_buffer
from apex_replay_cli.own_service import own_service
from apex_replay_server import Local

from ..case import (
    BATCH_SIZE,
    LOOP_BATCH_SIZES,
    Case,
    require,
    require_updates,
    resident_bytes,
    td_errors,
)
from ..steps import ROBOTS, as_on_the_tape, robot_steps, single_steps

_STEPS_AT_ONCE = 200


class _Filled(Case):
    def fill(self, add, n_step: int, **options: object) -> None:
        """Opens the table and an actor, and calls `add` until the table is full."""
        self.envs, is_local = options.get("num_envs", 1), self.job.options.get("local")
        if is_local:
            self.replay = self.enter_context(Local(capacity=self.job.items))
        else:
            self.replay = self.enter_context(own_service(capacity=self.job.items)).address
        self.client = self.enter_context(ar.Client(self.replay))
        self.actor = self.enter_context(ar.Actor(self.replay, n_step=n_step, **options))

        def memory_bytes() -> int:
            return resident_bytes() + (
                0 if is_local else self.client.info().shards[0].resident_bytes
            )

        empty_bytes, self._steps_to_fill = memory_bytes(), 0
        while self._steps_to_fill < self.job.items // self.envs + n_step:
            self._steps_to_fill += add()
        self.actor.flush()
        self.client.trim()
        self.note_fill(self.client.info().size, memory_bytes() - empty_bytes)
        self.facts["versions"] = {"apex-replay": version("apex-replay")}
        self.facts["check"] = {"n_step": n_step}

    def settle(self) -> None:
        self.actor.flush()

    def drawn(self, steps: int) -> dict[str, np.ndarray]:
        lacking = (self._steps_to_fill + steps) * self.envs - self.client.info().inserted
        require(0 <= lacking < self.facts["check"]["n_step"] * self.envs, f"{lacking} items lack")
        return self.client.sample(BATCH_SIZE).data


class Loop(_Filled):
    def prepare(self) -> None:
        self._steps = itertools.cycle(single_steps(self.job.tape_folder))
        size = LOOP_BATCH_SIZES[self.job.workload]
        self._errors = td_errors(size)
        self.fill(lambda: self.actor.add(*next(self._steps)) or 1, n_step=1)
        self._learner = self.enter_context(ar.Learner(self.replay, batch_size=size, prefetch=0))

    def step(self) -> int:
        self.actor.add(*next(self._steps))
        self._batch = batch = self._learner.sample()
        self._learner.update(batch, next(self._errors))
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self._batch.priority)
        return as_on_the_tape([self.drawn(items)])


class Shapes(_Filled):
    """The option `shape` is "flat", "extras", "nest" or "same_step"."""

    def prepare(self) -> None:
        shape, steps = self.job.options["shape"], single_steps(self.job.tape_folder)
        shaped = []
        for (obs, action, reward, next_obs, *ends), following in zip(
            steps, [*steps[1:], steps[0]], strict=True
        ):
            extras = {"log_prob": -0.5, "value": np.float32(reward)} if shape == "extras" else None
            info = None
            if shape == "nest":
                obs, next_obs = (
                    {"position": o, "velocity": -o, "force": 2 * o} for o in (obs, next_obs)
                )
            elif shape == "same_step":
                info, next_obs = {"final_obs": next_obs} if any(ends) else {}, following[0]
            shaped.append((obs, action, reward, next_obs, *ends, extras, info))
        self._steps = itertools.cycle(shaped)
        self.fill(self.step, n_step=3, autoreset="same_step" if shape == "same_step" else None)

    def step(self) -> int:
        add, steps = self.actor.add, itertools.islice(self._steps, _STEPS_AT_ONCE)
        for obs, action, reward, next_obs, terminated, truncated, extras, info in steps:
            add(obs, action, reward, next_obs, terminated, truncated, extras=extras, info=info)
        return _STEPS_AT_ONCE

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        data = self.drawn(items)
        data.pop("extras", None)
        return {
            n: value["position"] if isinstance(value, dict) else value for n, value in data.items()
        }


class Robots(_Filled):
    def prepare(self) -> None:
        if not self.job.options.get("shared_memory", True):  # as on another machine
            self.enter_context(mock.patch.object(shared_buffer, "open_file", return_value=None))
        self._steps = itertools.cycle(robot_steps(self.job.tape_folder))
        self.fill(self.step, n_step=3, num_envs=ROBOTS, autoreset="same_step")

    def step(self) -> int:
        step = next(self._steps)
        info = {"final_obs": step.true_next_obs}
        self.actor.add(
            step.obs,
            step.action,
            step.reward,
            step.next_obs,
            step.terminated,
            step.truncated,
            info=info,
        )
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        data = self.drawn(items)
        return data | {"action": data["action"][:, 0].astype(np.int64)}


CASES = {"loop": Loop, "shapes": Shapes, "robots": Robots}
