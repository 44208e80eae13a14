"""apex-replay in the cases of plan.TITLES. A job's options go to the Learner or the Actor.

It uses only what the first release has, so that any commit can be a peer.
"""

import itertools
from importlib.metadata import version
from pathlib import Path

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import Tape
from apex_replay_cli.own_service import own_service

from ..case import (
    BATCH_SIZE,
    GAMMA,
    N_STEP,
    VECTOR_ENVS,
    Case,
    require,
    require_updates,
    td_errors,
)

_STEPS_AT_ONCE = 16


class _Served(Case):
    def serve(self) -> None:
        """Starts one shard, and fills it by an actor that gives no priorities."""
        self.tape = Tape.load(Path(self.job.tape_folder))
        self.address = self.enter_context(own_service(capacity=self.job.items)).address
        self.client = self.enter_context(ar.Client(self.address))
        empty = self.client.info().shards[0]
        with ar.Actor(self.address, n_step=N_STEP, gamma=GAMMA) as actor:
            steps = itertools.cycle(itertools.chain(*self.tape.episodes()))
            # It ends with an episode, since breaking one off gives items that the tape lacks.
            first = -self.job.items % len(self.tape.at)
            for step in itertools.islice(steps, first, first + self.job.items):
                actor.add(*step)
        full = self.client.info().shards[0]
        self.note_fill(full.size, full.resident_bytes - empty.resident_bytes)
        self.facts["versions"] = {name: version(name) for name in ("apex-replay", "grpcio")}
        self.facts["settings"] = {"kernels": full.kernels, **self.job.options}


class Learner(_Served):
    def prepare(self) -> None:
        self.serve()
        self._errors = td_errors()
        self._learner = self.enter_context(
            ar.Learner(self.address, batch_size=BATCH_SIZE, **self.job.options)
        )

    def step(self) -> int:
        self._batch = self._learner.sample()
        self._learner.update(self._batch, next(self._errors))
        return BATCH_SIZE

    def settle(self) -> None:
        self._learner.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self._batch.priority)
        return self._batch.data


class _Writing(_Served):
    def open_actor(self, **options: object) -> None:
        self.serve()
        # One Q-value a step, since an action here is a place on the tape.
        self.q_values = np.random.default_rng(0).standard_normal(len(self.tape.at))
        self._open_items = (N_STEP + 1) * options.get("num_envs", 0)
        self.actor = self.enter_context(
            ar.Actor(self.address, n_step=N_STEP, gamma=GAMMA, **options, **self.job.options)
        )

    def settle(self) -> None:
        self.actor.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        stored = self.client.info().inserted - self.job.items
        require(0 <= items - stored <= self._open_items, f"{items} steps gave {stored} items")
        batch = self.client.sample(BATCH_SIZE)
        require(np.ptp(batch.priority) > 0, "the Q-values gave no priorities")
        return batch.data


class Actor(_Writing):
    def prepare(self) -> None:
        self.open_actor()
        self._episodes = itertools.cycle(self.tape.episodes())
        self._q_values = self.q_values.tolist()

    def step(self) -> int:
        episode, add, q_values = next(self._episodes), self.actor.add, self._q_values
        for step in episode:
            add(*step, q_values=q_values[step[1]])
        return len(episode)


class VectorActor(_Writing):
    def prepare(self) -> None:
        self.open_actor(num_envs=VECTOR_ENVS, autoreset="disabled")
        tape, length = self.tape, len(self.tape.at)
        starts = np.arange(VECTOR_ENVS) * length // VECTOR_ENVS
        places = (np.arange(length)[:, None] + starts) % length
        obs, next_obs = tape.frames[tape.at[places]], tape.frames[tape.at[places] + 1]
        ends = tape.terminated[places], tape.truncated[places]
        columns = (obs, places, tape.reward[places], next_obs, *ends, self.q_values[places])
        self._steps = itertools.cycle(list(zip(*columns, strict=True)))

    def step(self) -> int:
        for *step, q_values in itertools.islice(self._steps, _STEPS_AT_ONCE):
            self.actor.add(*step, q_values=q_values)
        return _STEPS_AT_ONCE * VECTOR_ENVS


CASES = {"learner": Learner, "actor": Actor, "actor64": VectorActor}
