"""A run that stops and resumes, several times, draws the same batches as one that never did.

A seed makes a whole job: its table's options, its actors and environments, its learners, and what
happens at each step. One run does all that on one Local, and takes no snapshot. Another takes
checkpoints at random steps, goes on for a while after some, and is then restored from the last.

RESUME_SEEDS=1000 pytest -m slow tests/client/test_exact_resume.py runs more seeds.
"""

import copy
import os
import random
from collections import defaultdict
from unittest import mock

import msgpack
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_same

KINDS = ("Actor", "SequenceActor", "StepActor", "insert", "episodes")
SAMPLERS = ("proportional", "rank", "uniform", "fifo")
QUICK_SEEDS = range(3)
SLOW_SEEDS = range(3, int(os.environ.get("RESUME_SEEDS", 20)))


def through_a_file(state):
    """Strict msgpack takes only plain values: no tuple, subclass or NumPy number."""
    return msgpack.unpackb(msgpack.packb(state, strict_types=True), strict_map_key=False)


class Environments:
    """Stands for a vector environment, or for a single one, with episodes of random lengths."""

    def __init__(self, seed, count, autoreset, style):
        self.rng = np.random.default_rng(seed)
        self.count = count
        self.autoreset = autoreset
        self.style = style
        self.size = count or 1
        self.obs = [self._next(None) for _ in range(self.size)]
        self.has_ended = [False] * self.size

    def _next(self, obs):
        if self.style != "frames":
            return self.rng.integers(100, size=2).astype(np.float32)
        frame = self.rng.integers(4, size=(1, 16, 16), dtype=np.uint8)
        return frame.repeat(4, axis=0) if obs is None else np.concatenate([obs[1:], frame])

    def _shown(self, rows):
        obs = np.stack(rows) if self.count else rows[0]
        return {"achieved_goal": obs, "desired_goal": obs + 1} if self.style == "goals" else obs

    def column(self, values):
        return np.array(values) if self.count else values[0]

    def step(self):
        """The arguments of `add`."""
        before = list(self.obs)
        after, rewards, terminated, truncated = [], [], [], []
        final_obs = np.full(self.size, None)
        for index in range(self.size):
            only_resets = self.autoreset == "next_step" and self.has_ended[index]
            obs = self._next(None if only_resets else before[index])
            chance = 1 if only_resets else self.rng.random()
            self.has_ended[index] = chance < 0.08
            self.obs[index] = obs
            if self.has_ended[index] and self.autoreset != "next_step":
                self.obs[index] = self._next(None)
            if self.has_ended[index] and self.autoreset == "same_step":
                is_dict = self.style == "goals"
                final_obs[index] = (
                    {"achieved_goal": obs, "desired_goal": obs + 1} if is_dict else obs
                )
                obs = self.obs[index]
            after.append(obs)
            rewards.append(0.0 if only_resets else self.rng.normal())
            terminated.append(chance < 0.05)
            truncated.append(0.05 <= chance < 0.08)
        arguments = {
            "obs": self._shown(before),
            "action": self.column(self.rng.integers(3, size=self.size)),
            "reward": self.column(rewards),
            "next_obs": self._shown(after),
            "terminated": self.column(terminated),
            "truncated": self.column(truncated),
        }
        if self.autoreset == "same_step":
            arguments["info"] = {"final_obs": final_obs, "_final_obs": np.array(self.has_ended)}
        return arguments


def priority_of(items):
    return np.abs(items["reward"]).reshape(len(items["reward"]), -1).sum(axis=1)


def goal_reward(achieved, desired, _):
    return -np.abs(achieved - desired).sum(axis=-1)


class Job:
    """What a seed decides about a run, but for its steps."""

    def __init__(self, seed):
        rng = self._rng = random.Random(seed)
        self.seed = seed
        self.kind = KINDS[seed % len(KINDS)]
        self.has_episodes = self.kind in ("StepActor", "episodes")
        samplers = SAMPLERS[:-1] if self.has_episodes else SAMPLERS
        self.sampler = samplers[seed // len(KINDS) % len(samplers)]
        self.is_queue = self.sampler == "fifo"
        self.steps = rng.choice([40, 80, 150, 300])
        self.style = rng.choice(["vector", "frames", "goals"])
        self.tables = ["replay", "demos"][: 1 if self.is_queue else rng.choice([1, 1, 2])]
        self.options = {name: self._table_options() for name in self.tables}
        tables = self.tables + ["replay"] * rng.choice([0, 0, 1])
        self.writers = [self._writer(table) for table in tables]
        self.learners = [self._learner() for _ in range(rng.choice([1, 1, 2]))]
        self.draw_chance = rng.choice([1, 1, 0.3, 0.02])
        self.event_chance = rng.choice([0, 0.03, 0.1])
        self.rarity = rng.choice([None] * 5 + ["text", "data_dir", "bias"])
        for options in self.options.values():
            if self.is_queue:
                options["capacity"] = rng.choice([16, 100_000])
            elif self.rarity == "bias" and self.sampler == "proportional":
                options["terminal_bias"] = 3
        self.writes = self.filter = self.ends_by_name = self.window = None
        if seed % 3:
            self._choose_rules()

    def _choose_rules(self):
        """What is written to items, which are drawn, and which leave."""
        rng = self._rng
        self.writes = rng.random() < 0.6
        self.ends_by_name = rng.random() < 0.5
        self.draw_chance = max(self.draw_chance, 0.3)
        rules = {}
        if self.writes:
            rules["writable"] = ["reward", "extras"]
        if not self.is_queue:
            if self.kind != "SequenceActor":  # whose fields are not scalars
                self.filter = rng.choice([None, None, "recent", "task"])
            if not self.has_episodes:
                rules["evict"] = ("priority", "reservoir", "oldest", "priority")[self.seed % 4]
            if rng.random() < 0.4:
                rules["max_uses"] = rng.choice([1, 2, 5])
            if self.rarity != "bias" and rng.random() < 0.2:
                rules["sampler"] = "top"
        self.window = ar.Episode(60) if self.has_episodes and "max_uses" in rules else None
        for options in self.options.values():
            options |= rules
            if "sampler" in rules:
                options.pop("alpha", None)
            if "max_uses" in rules:
                options.pop("samples_per_insert", None)
                options.pop("ratio_tolerance", None)
        for options, _ in self.learners if not self.is_queue else ():
            options["replace"] = rng.random() < 0.7
            options["fresh_first"] = rng.random() < 0.3
            if self.window or (self.has_episodes and rng.random() < 0.3):
                options |= {"window": ar.Episode(60), "batch_size": rng.choice([1, 2])}

    def where(self, step):
        """A bound that moves at every batch, or a field that writes may change."""
        filters = {"recent": {"extras.step": (step - 25, None)}, "task": {"extras.task": step % 2}}
        return filters.get(self.filter)

    def __repr__(self):
        return repr({name: value for name, value in vars(self).items() if name != "_rng"})

    def _table_options(self):
        rng = self._rng
        options = {"sampler": self.sampler, "capacity": 100_000}
        if self.is_queue:
            return options
        options |= {"capacity": rng.choice([40, 150, 100_000]), "min_size": rng.choice([1, 10])}
        options["trim_every"] = rng.choice([1, 7, 100])
        if self.sampler != "uniform":
            options["alpha"] = rng.choice([0.6, 1])
        if rng.random() < 0.25:
            options |= {"samples_per_insert": rng.choice([0.5, 4]), "ratio_tolerance": 5000}
        elif rng.random() < 0.15:
            options |= {"samples_per_insert": 2, "ratio_tolerance": 20}
        return options

    def _writer(self, table):
        rng = self._rng
        count = rng.choice([None, None, 1, 3])
        autoreset = count and rng.choice(["next_step", "same_step", "disabled"])
        if self.kind in ("insert", "episodes"):
            return {"table": table, "num_envs": count or 2, "autoreset": "disabled"}, "priority"
        options = {"table": table, "num_envs": count, "autoreset": autoreset}
        priorities = rng.choice(["none", "priority", "function", "q_values", "q_values"])
        if priorities == "function":
            options["priority_fn"] = priority_of
        if self.kind == "Actor":
            options |= {"n_step": rng.choice([1, 3, 5]), "gamma": 0.9}
        elif self.kind == "SequenceActor":
            options |= {"length": 4 + self.seed % 3, "burn_in": self.seed % 4}
            options["period"] = rng.choice([1, 3, 8])
        return options, priorities

    def _learner(self):
        rng = self._rng
        options = {
            "batch_size": rng.choice([1, 4, 8]),
            "beta": rng.choice([0.4, ar.Linear(0.4, 1, self.steps)]),
            "normalize": rng.choice(["batch", "memory", "none"]),
            "stratified": rng.random() < 0.7,
            "replace": self.sampler != "uniform" or rng.random() < 0.5,
        }
        if len(self.tables) > 1:
            options["table"] = rng.choice([self.tables, {"replay": 2, "demos": 1}])
        if self.has_episodes:
            windows = [None, ar.Sequence(4, 2), ar.Sequence(3, 1, whole=True)]
            windows += [ar.NStep(3, 0.9), ar.NStep(ar.Linear(5, 1, 99), ar.Linear(0.5, 0.9, 99))]
            if self.style == "goals":
                strategies = ("future", "final", "episode")
                windows += [ar.Hindsight(goal_reward, strategy=each) for each in strategies]
            options["window"] = rng.choice(windows)
        # A learner may be made late in a run, and so after a restore.
        return options, rng.choice([0, 0, 0, self.steps // 2])


class Run:
    """A training program. It keeps what each step has shown it in `seen`."""

    def __init__(self, job, seen, folder, checkpoint=None):
        self.job = job
        self.seen = seen
        stored = {}
        if job.rarity == "data_dir":
            stored = {"data_dir": folder / "data", "allow_drop": True}
        if checkpoint:
            self.replay = Local(restore=folder / "snapshot", **stored)
            self.step, self.envs, states = copy.deepcopy(checkpoint)
        else:
            self.replay = Local(tables=job.options, seed=job.seed, **stored)
            self.step = 0
            self.envs = [
                Environments([job.seed, index], own["num_envs"], own["autoreset"], job.style)
                for index, (own, _) in enumerate(job.writers)
            ]
        self.client = ar.Client(self.replay)
        self.writers = [self._new_writer(options) for options, _ in job.writers]
        self.learners = {}
        if checkpoint:
            for writer, state in zip(self.writers, states["writers"], strict=True):
                writer.load_state_dict(state)
            for index, state in states["learners"].items():
                self._learner(index).load_state_dict(state)

    def _new_writer(self, options):
        if self.job.kind in ("insert", "episodes"):
            return ar.Client(self.replay, table=options["table"])
        return getattr(ar, self.job.kind)(self.replay, **options)

    def _learner(self, index):
        if index not in self.learners:
            self.learners[index] = ar.Learner(self.replay, **self.job.learners[index][0])
        return self.learners[index]

    def checkpoint(self, folder, is_snapshot_first):
        if is_snapshot_first:
            self.client.snapshot(folder, force=True)
        states = {
            "writers": [writer.state_dict() for writer in self.writers],
            "learners": {index: each.state_dict() for index, each in self.learners.items()},
        }
        if not is_snapshot_first:
            self.client.snapshot(folder, force=True)
        return self.step, copy.deepcopy(self.envs), through_a_file(states)

    def go_to(self, stop):
        while self.step < min(stop, self.job.steps):
            rng = np.random.default_rng([self.job.seed, self.step])
            self._shown = []
            for index in range(len(self.writers)):
                self._attempt(self._add, index, rng)
            for index, (_, first_step) in enumerate(self.job.learners):
                if self.step >= first_step and rng.random() < self.job.draw_chance:
                    self._attempt(self._train, self._learner(index), rng)
            if rng.random() < self.job.event_chance:
                self._attempt(self._event, rng)
            self.seen[self.step].append(self._shown)
            self.step += 1

    def finish(self):
        """Notes all that the tables hold in the end."""
        self.go_to(self.job.steps)
        self._shown = []
        for table in self.job.tables:
            client = ar.Client(self.replay, table=table)
            info = client.info()
            self._shown.append(np.array([info.size, info.inserted, info.sampled, info.trimmed]))
            self._shown.append(np.array(info.used_up))
            self._shown += [(page.priority, page.data) for page in client.scan()]
        self.seen[self.step].append(self._shown)
        self.replay.close()

    def _attempt(self, call, *arguments):
        """With no other thread, a call that would have to wait raises at once."""
        try:
            call(*arguments)
        except ar.ReplayTimeout:
            self._shown.append(np.array(f"{call.__name__} would wait"))

    def _add(self, index, rng):
        kind = self.job.kind
        envs = self.envs[index]
        priorities = self.job.writers[index][1]
        step = envs.step()
        priority = envs.column(rng.random(envs.size))
        step["extras"] = {"step": envs.column([self.step] * envs.size)}
        step["extras"]["task"] = envs.column(rng.integers(2, size=envs.size))
        if self.job.writes:
            step["extras"]["latent"] = envs.column(rng.random((envs.size, 20)))
        if self.job.rarity == "text":
            texts = ["x" * length for length in rng.integers(9, size=envs.size)]
            step["extras"]["text"] = texts if envs.count else texts[0]
        if kind in ("insert", "episodes"):
            names = [0, "one", 2][: envs.size] if kind == "episodes" else None
            last = bool(names and self.job.ends_by_name and rng.random() < 0.05)
            self.writers[index].insert(step, priority, names, last=last)
            return
        if priorities == "priority":
            step["priority"] = priority
        elif priorities == "q_values" and kind == "Actor":
            step["q_values"] = envs.column(rng.random((envs.size, 3)))
        if kind == "SequenceActor":
            step["state"] = envs.column(rng.random((envs.size, 2)))
        self.writers[index].add(**step)

    def _train(self, learner, rng):
        batch = learner.sample(where=self.job.where(self.step))
        self._note(batch)
        if not self.job.is_queue:
            learner.update(batch, rng.exponential(size=len(batch.key)))
        if self.job.writes and self.job.kind != "SequenceActor" and not self.job.is_queue:
            learner.write(batch.key, self._new_values(len(batch.key), rng))

    def _new_values(self, count, rng):
        extras = {"task": rng.integers(2, size=count), "latent": rng.random((count, 20))}
        if self.job.rarity == "text":
            extras["text"] = ["y" * length for length in rng.integers(9, size=count)]
        some = {name: values for name, values in extras.items() if rng.random() < 0.6}
        return {"extras": some} if some else {"reward": rng.integers(9, size=count)}

    def _note(self, batch):
        """Keys are left out, since a table numbers them from the clock."""
        marks = tuple(getattr(batch, name, None) for name in ("uses", "fresh"))
        self._shown.append((batch.probability, batch.priority, batch.weight, batch.data, marks))

    def _event(self, rng):
        client = self.client
        writer = self.writers[rng.integers(len(self.writers))]
        is_actor = not isinstance(writer, ar.Client)
        match rng.choice(["sample", "trim", "delete", "expire", "flush", "end", "params", "clear"]):
            case "sample":
                self._note(client.sample(3, window=self.job.window))
            case "trim" if not self.job.is_queue:
                self._shown.append(np.array(client.trim()))
            case "delete":
                keys = np.array([key for page in client.scan() for key in page.key], np.int64)
                doomed = keys[rng.random(len(keys)) < 0.1]
                whole = bool(self.job.has_episodes and self.job.ends_by_name)
                self._shown.append(
                    np.array(client.delete(doomed[: 1 if whole else None], episodes=whole))
                )
            case "expire" if self.job.kind != "SequenceActor":
                self._shown.append(np.array(client.expire("extras.step", self.step - 30)))
            case "flush" if is_actor:
                writer.flush()
            case "end" if is_actor:
                writer.end_episode()
            case "params":
                if params := client.fetch_params():
                    self._shown.append((np.array(params.step), params.data))
                client.publish(rng.random(3), step=self.step)
            case "clear" if rng.random() < 0.2:
                client.clear(params=bool(rng.integers(2)))


def check(seed, folder):
    job = Job(seed)
    expected = defaultdict(list)
    Run(job, expected, folder / "straight").finish()

    rng = random.Random(-seed)
    seen = defaultdict(list)
    run = Run(job, seen, folder)
    stops = sorted(rng.sample(range(job.steps), rng.randint(2, 5)))
    for stop in stops:
        run.go_to(stop)
        checkpoint = run.checkpoint(folder / "snapshot", is_snapshot_first=rng.random() < 0.5)
        for _ in range(rng.choice([0, 1, 1, 1, 2])):  # a second resume is from the same checkpoint
            run.go_to(run.step + rng.choice([0, 0, 10]))  # work that the preemption loses
            run.replay.close()
            run = Run(job, seen, folder, checkpoint)
    run.finish()

    for step, (wanted,) in expected.items():
        for turn, shown in enumerate(seen[step]):
            where = f"seed {seed}, stops {stops}, {job}: step {step} (time {turn + 1})"
            assert len(shown) == len(wanted), where
            assert_same(tuple(shown), tuple(wanted), where)
    assert seen.keys() == expected.keys()
    return sum(isinstance(each, tuple) for (shown,) in expected.values() for each in shown)


@pytest.fixture(autouse=True)
def _no_other_thread():
    """Other tests' services have threads here, for which a draw from a Local would wait."""
    with mock.patch("threading.active_count", return_value=1):
        yield


@pytest.mark.parametrize(
    "seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_a_resumed_run_draws_what_one_that_never_stopped_does(seed, tmp_path):
    assert check(seed, tmp_path)
