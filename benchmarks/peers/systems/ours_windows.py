"""apex-replay in the cases of plan.TIMED that store steps, and cut windows at the draw."""

import itertools
from importlib.metadata import version
from pathlib import Path

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import Tape
from apex_replay_cli.own_service import own_service
from apex_replay_server import Local

from ..case import (
    BATCH_SIZE,
    GAMMA,
    HINDSIGHT_BATCH_SIZE,
    N_STEP,
    SLICE_STEPS,
    SLICES,
    Case,
    require,
    require_updates,
    resident_bytes,
    td_errors,
)
from ..steps import goal_reward, goal_steps, steps_of_slices, unrelabelled

_EPISODES_BEFORE_GROWTH = 500


class _Filled(Case):
    def fill(self, steps: list[tuple], kind: type = ar.StepActor, is_local: bool = True) -> None:
        """It ends with an episode, since breaking one off gives items that the tape lacks."""
        items = self.job.items
        if is_local:
            self.replay = self.enter_context(Local(capacity=items))
        else:
            self.replay = self.enter_context(own_service(capacity=items)).address
        self.client = self.enter_context(ar.Client(self.replay))
        empty_bytes, first = self.client.info().shards[0].resident_bytes, -items % len(steps)
        with kind(self.replay) as actor:
            for step in itertools.islice(itertools.cycle(steps), first, first + items):
                actor.add(*step)
        full = self.client.info().shards[0]
        self.note_fill(full.size, full.resident_bytes - empty_bytes)
        self.facts["stored_bytes_per_item"] = full.size_bytes / full.size
        self.facts["versions"] = {"apex-replay": version("apex-replay")}

    def episodes(self) -> list[list[tuple]]:
        return Tape.load(Path(self.job.tape_folder)).episodes()

    def open_learner(self, batch_size: int, window: object) -> None:
        self._errors = td_errors(batch_size)
        self._learner = self.enter_context(
            ar.Learner(self.replay, batch_size=batch_size, window=window)
        )

    def step(self) -> int:
        self._batch = self._learner.sample()
        self._learner.update(self._batch, next(self._errors))
        return 1


class _BesideItems(_Filled):
    """With the option `steps` it is a table of steps, and otherwise an Actor's. Both are served."""

    def serve(self) -> None:
        has_steps = self.job.options.get("steps")
        self._kind = ar.StepActor if has_steps else ar.Actor
        self._window = ar.NStep(N_STEP, GAMMA) if has_steps else None
        self.fill([*itertools.chain(*self.episodes())], self._kind, is_local=False)


class Steps(_BesideItems):
    def prepare(self) -> None:
        self.serve()
        self._episodes = itertools.cycle(self.episodes())
        self._actor = self.enter_context(self._kind(self.replay))

    def step(self) -> int:
        episode, add = next(self._episodes), self._actor.add
        for step in episode:
            add(*step)
        return len(episode)

    def settle(self) -> None:
        self._actor.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require(self.client.info().inserted == self.job.items + items, "steps are missing")
        return self.client.sample(BATCH_SIZE, window=self._window).data


class NSteps(_BesideItems):
    def prepare(self) -> None:
        self.serve()
        self.open_learner(BATCH_SIZE, self._window)

    def settle(self) -> None:
        self._learner.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self._batch.priority)
        return self._batch.data


class Slices(_Filled):
    def prepare(self) -> None:
        self.fill([*itertools.chain(*self.episodes())])
        self.open_learner(SLICES, ar.Sequence(SLICE_STEPS, whole=True))
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount"]}

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self.client.sample(4096).priority)
        return steps_of_slices(self._batch.data)


class Hindsight(_Filled):
    """It makes no updates, since the peer has no priorities."""

    def prepare(self) -> None:
        self.fill(goal_steps(self.job.tape_folder))
        self.open_learner(HINDSIGHT_BATCH_SIZE, ar.Hindsight(goal_reward, GAMMA))
        self.facts["check"] = {"n_step": 1}

    def step(self) -> int:
        self._learner.sample()
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        return unrelabelled([self._learner.sample().data for _ in range(12)], self.job.tape_folder)


class Growth(_Filled):
    """The options `steps` and `episodes` multiply the number of those. An action is its step's."""

    def prepare(self) -> None:
        items, options = self.job.items * self.job.options.get("steps", 1), self.job.options
        self._length = items // (_EPISODES_BEFORE_GROWTH * options.get("episodes", 1))
        self.replay, empty_bytes = self.enter_context(Local(capacity=items)), resident_bytes()
        observations = [step[0] for step in goal_steps(self.job.tape_folder)]
        pairs = itertools.pairwise(itertools.cycle(observations))
        with ar.StepActor(self.replay) as actor:
            for time, (obs, next_obs) in zip(range(items), pairs, strict=False):
                is_last = time % self._length == self._length - 1
                actor.add(obs, time, 1.0, next_obs, is_last)
                if is_last:
                    actor.end_episode()  # the next starts from this very observation
        self.facts |= {"bytes_per_item": (resident_bytes() - empty_bytes) / items}
        self.facts["checks_itself"] = True
        self.open_learner(
            *{
                "growth_n_step": (HINDSIGHT_BATCH_SIZE, ar.NStep(N_STEP, 1)),
                "growth_sequence": (SLICES, ar.Sequence(16, whole=True)),
                "growth_hindsight": (HINDSIGHT_BATCH_SIZE, ar.Hindsight(goal_reward)),
            }[self.job.case]
        )

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        batch = self._batch
        left = self._length - batch.action % self._length
        if "mask" in batch:
            is_right = np.diff(left) == -1
        elif "relabelled" in batch:
            is_right = (batch.reward <= 0) == batch.relabelled
        else:
            is_right = batch.reward == np.minimum(left, N_STEP)
        require(is_right.all(), "a window is wrong")
        return {}


CASES = {"steps": Steps, "n_step": NSteps, "slices": Slices, "hindsight": Hindsight}
CASES |= dict.fromkeys(["growth_n_step", "growth_sequence", "growth_hindsight"], Growth)
