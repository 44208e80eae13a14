"""The model of a table: what the manual promises, written in the plainest way."""

import copy
import math
from dataclasses import dataclass, field, replace

import apex_replay as ar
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
    "evict": "oldest",
    "max_uses": None,
}


@dataclass(eq=False)
class Item:
    marks: rows.Marks
    priority: float
    call: int  # counts the calls that inserted items, so it gives their order of age
    key: int = -1
    uses: int = 0
    may_have_more_uses: bool = False  # a kill has left counted what a reader had fetched ahead
    position: int = 0  # how many steps its writer put before it in its episode
    is_last: bool = False  # its writer ended the episode with it
    # Its live neighbours in its episode.
    before: "Item | None" = field(default=None, repr=False)
    after: "Item | None" = field(default=None, repr=False)
    # Those that a kill may bring back.
    earlier_priorities: set = field(default_factory=set, repr=False)
    earlier_marks: set = field(default_factory=set, repr=False)

    @property
    def value(self):
        return self.marks.value

    @property
    def shard(self):
        return shard_of(self.key)

    def set_priority(self, priority):
        self.earlier_priorities.add(self.priority)
        self.priority = priority

    def set_marks(self, marks):
        self.earlier_marks.add(self.marks)
        self.marks = marks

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

    def episode(self):
        return self.steps_before() + self.steps_from_here()

    def follow(self, earlier):
        self.before, earlier.after = earlier, self
        self.position = earlier.position + 1

    def has_window(self, window):
        if isinstance(window, ar.Episode):
            return self.position == 0 and self.steps_from_here(window.max_length)[-1].is_last
        return not getattr(window, "whole", False) or (
            len(self.steps_before(window.burn_in)) == window.burn_in
            and len(self.steps_from_here(window.length)) == window.length
        )

    def matches(self, where):
        for name, wanted in (where or {}).items():
            own = rows.scalars(self.marks)[name]
            low, high = wanted if isinstance(wanted, tuple) else (wanted, wanted)
            if (low is not None and own < low) or (high is not None and own > high):
                return False
        return True


class Table:
    def __init__(self, given):
        self.given = given  # the options that are not left to their defaults
        self.stale_keys = []
        self.items = {}  # by key
        self.open_episodes = {}  # by its name, the last step of each of this client's
        self.fresh = None  # the model of its learner with fresh_first, if it has one
        self.clear()

    def clear(self):
        self.remove(list(self.items.values()))
        self.has_steps = None  # until the first insert
        self.inserted = self.deleted = self.used_up = 0

    def copy(self):
        """As a snapshot has it: no kill brings back an earlier priority or value."""
        other = copy.copy(self)
        copies = {
            item: replace(item, earlier_priorities=set(), earlier_marks=set())
            for item in self.items.values()
        }
        for item in copies.values():
            item.before, item.after = copies.get(item.before), copies.get(item.after)
        other.items = {item.key: item for item in copies.values()}
        other.stale_keys, other.open_episodes = list(self.stale_keys), {}
        other.fresh = copy.deepcopy(self.fresh)
        return other

    # Options

    def option(self, name):
        if name == "hard_capacity":
            quarters = 4 if self.option("evict") == "reservoir" else 5
            return self.given.get(name, self.option("capacity") * quarters // 4)
        return self.given.get(name, DEFAULTS.get(name))

    @property
    def is_queue(self):
        return self.option("sampler") == "fifo"

    def with_options(self, changes):
        """An empty table with the options that this one would then have."""
        return Table({name: own for name, own in (self.given | changes).items() if own is not None})

    def can_take(self, changes):
        new = self.with_options(changes)
        if new.option("sampler") == "top" and new.option("terminal_bias"):
            return False
        if new.option("evict") == "oldest":
            return True
        return not (self.has_steps or new.option("max_disk_bytes"))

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

    def used_up_by(self, changes):
        limit = self.with_options(changes).option("max_uses") or math.inf
        return [item for item in self.items.values() if item.uses >= limit]

    def take_options(self, changes):
        self.use_up(self.used_up_by(changes))
        self.given = self.with_options(changes).given
        for item in self.items.values():
            item.set_priority(self.clipped(item.priority))
            if not self.option("max_uses"):
                item.uses, item.may_have_more_uses = 0, False

    # Items

    def in_order(self):
        """Shard after shard, oldest first."""
        return sorted(self.items.values(), key=lambda item: (item.shard, item.key))

    def on_shard(self, shard):
        return [item for item in self.in_order() if item.shard == shard]

    def live(self, keys):
        return [self.items[key] for key in sorted(self.items.keys() & keys)]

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

    def use_up(self, items):
        """An episode goes with its first step."""
        steps = [step for item in items for step in item.steps_from_here()]
        self.remove(steps)
        self.used_up += len(steps)

    def in_order_of_leaving(self, items):
        """Of one shard's items. A reservoir has no such order."""
        if self.option("evict") == "priority":
            return sorted(items, key=lambda item: (item.priority, item.key))
        return sorted(items, key=lambda item: item.key)

    def continue_episode(self, name, step):
        if last := self.open_episodes.pop(name, None):
            step.position = last.position + 1
            if last.key in self.items:
                assert step.shard == last.shard, "an episode went on at another shard"
                step.follow(last)
        if not step.is_last:
            self.open_episodes[name] = step

    def count_episodes(self):
        return sum(item.before is None for item in self.items.values()) if self.has_steps else 0

    # The law

    def masses(self, items):
        """Of each of these items, in a table that held only them."""
        sampler, alpha, masses = self.option("sampler"), self.option("alpha"), {}
        ranks = dict.fromkeys((item.shard for item in items), 0)
        for item in highest_first(items):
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

    def choices(self, window, where):
        """The items that a draw with this window and filter picks among."""
        return [item for item in self.in_order() if item.has_window(window) and item.matches(where)]

    def probabilities(self, window, where):
        items = self.choices(window, where)
        masses = self.masses(items)
        total = sum(masses.values())
        return {item: masses[item] / total if total else 1 / len(items) for item in items}

    def largest_batch(self, window, where, replace):
        """The most rows that a draw is sure to give without waiting."""
        items = [item for item, chance in self.probabilities(window, where).items() if chance]
        if not replace or self.option("sampler") == "top":
            return min(len(items), self.option("capacity"))
        if limit := self.option("max_uses"):
            left = sum(1 if item.may_have_more_uses else limit - item.uses for item in items)
            return min(left, self.option("capacity"))
        return 2 * len(items)


def highest_first(items):
    return sorted(items, key=lambda item: (item.priority, item.key), reverse=True)
