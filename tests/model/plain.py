"""The model of a table: what the manual promises, written in the plainest way."""

import copy
import math
from dataclasses import dataclass, field, replace

from model import rows
from support import shard_of

DEFAULTS = {
    "capacity": 2_000_000,
    "trim_every": 100,
    "sampler": "proportional",
    "alpha": 0.6,
    "epsilon": 1e-6,
    "priority_clip": None,
    "terminal_bias": 0,
}


@dataclass(eq=False)
class Item:
    value: int
    priority: float
    call: int  # counts the calls that inserted items, so it gives their order of age
    key: int = -1
    # Its live neighbours in its episode.
    before: "Item | None" = field(default=None, repr=False)
    after: "Item | None" = field(default=None, repr=False)
    # Those that a kill may bring back.
    earlier_priorities: set = field(default_factory=set, repr=False)

    @property
    def shard(self):
        return shard_of(self.key)

    def set_priority(self, priority):
        self.earlier_priorities.add(self.priority)
        self.priority = priority

    def steps_before(self, most=math.inf):
        """Oldest first."""
        steps, step = [], self.before
        while step and len(steps) < most:
            steps.insert(0, step)
            step = step.before
        return steps

    def steps_from_here(self, most=math.inf):
        steps, step = [], self
        while step and len(steps) < most:
            steps.append(step)
            step = step.after
        return steps

    def follow(self, earlier):
        self.before, earlier.after = earlier, self


class Table:
    def __init__(self, given):
        self.given = given  # the options that are not left to their defaults
        self.stale_keys = []
        self.items = {}  # by key
        self.clear()

    def clear(self):
        self.remove(list(self.items.values()))
        self.has_steps = None  # until the first insert
        self.inserted = self.deleted = 0
        self.open_episodes = {}  # by its name, the last step of each of this client's

    def copy(self):
        """As a snapshot has it: no kill brings back an earlier priority."""
        other = copy.copy(self)
        copies = {item: replace(item, earlier_priorities=set()) for item in self.items.values()}
        for item in copies.values():
            item.before, item.after = copies.get(item.before), copies.get(item.after)
        other.items = {item.key: item for item in copies.values()}
        other.stale_keys, other.open_episodes = list(self.stale_keys), {}
        return other

    # Options

    def option(self, name):
        if name == "hard_capacity":
            return self.given.get(name, self.option("capacity") * 5 // 4)
        return self.given.get(name, DEFAULTS.get(name))

    @property
    def is_queue(self):
        return self.option("sampler") == "fifo"

    def with_options(self, changes):
        """An empty table with the options that this one would then have."""
        return Table({name: own for name, own in (self.given | changes).items() if own is not None})

    def clipped(self, priority):
        return min(priority, self.option("priority_clip") or math.inf)

    def priority_for(self, td_error):
        if td_error is None:
            return self.clipped(max((item.priority for item in self.items.values()), default=1.0))
        return self.clipped(abs(td_error) + self.option("epsilon"))

    def is_trimmed_by(self, changes):
        """Whether to take these options trims the table at once."""
        new = self.with_options(changes)
        return not self.is_queue and any(
            new.option(limit) < min(self.option(limit), len(self.items))
            for limit in ("capacity", "hard_capacity")
        )

    def is_clipped_by(self, changes):
        new = self.with_options(changes)
        return any(new.clipped(item.priority) < item.priority for item in self.items.values())

    def take_options(self, changes):
        self.given = self.with_options(changes).given
        for item in self.items.values():
            item.set_priority(self.clipped(item.priority))

    # Items

    def in_order(self):
        """Shard after shard, oldest first."""
        return sorted(self.items.values(), key=lambda item: (item.shard, item.key))

    def on_shard(self, shard):
        return [item for item in self.in_order() if item.shard == shard]

    def remove(self, items):
        for item in items:
            self.stale_keys.append(self.items.pop(item.key).key)
            if item.before:
                item.before.after = None
            if item.after:
                item.after.before = None

    def delete(self, items):
        self.remove(items)
        self.deleted += len(items)

    def continue_episode(self, name, step):
        last = self.open_episodes.pop(name, None)
        if last and last.key in self.items:
            assert step.shard == last.shard, "an episode went on at another shard"
            step.follow(last)
        if not rows.ends_episode(step.value):
            self.open_episodes[name] = step

    def count_episodes(self):
        return sum(item.before is None for item in self.items.values()) if self.has_steps else 0

    # The law

    def masses(self, items):
        """Of each of these items, in a table that held only them."""
        sampler, alpha, masses = self.option("sampler"), self.option("alpha"), {}
        ranks = dict.fromkeys((item.shard for item in items), 0)
        for item in sorted(items, key=lambda item: (item.priority, item.key), reverse=True):
            ranks[item.shard] += 1
            if sampler == "rank":
                masses[item] = ranks[item.shard] ** -alpha
            elif sampler == "proportional":
                masses[item] = item.priority**alpha if item.priority else 0.0
            else:
                masses[item] = 1.0
            if rows.is_terminated(item.value):
                masses[item] *= 1 + self.option("terminal_bias")
        return masses

    def probabilities(self, window):
        """Of each item that a draw with this window picks among."""
        items = list(self.items.values())
        if getattr(window, "whole", False):
            items = [
                item
                for item in items
                if len(item.steps_before(window.burn_in)) == window.burn_in
                and len(item.steps_from_here(window.length)) == window.length
            ]
        masses = self.masses(items)
        total = sum(masses.values())
        return {item: masses[item] / total if total else 1 / len(items) for item in items}
