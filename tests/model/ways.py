"""Picks the arguments of a draw or a read: a window, a filter, some fields and a size."""

import apex_replay as ar
from model import draws, rows

# Few shapes, so that each one's index has to follow many changes.
_WHOLE_SHAPES = [(3, 0), (2, 2), (1, 1)]


def window(world, for_a_draw=True):
    rng, table = world.rng, world.table
    if not table.has_steps:
        return None
    episode = ar.Episode(rng.choice([4, 10_000, 10_000]))
    if for_a_draw and table.option("max_uses"):
        return episode
    return rng.choice(
        [
            None,
            episode,
            episode,
            ar.NStep(rng.randint(1, 5), gamma=0.5),
            ar.NStep(rng.randint(1, 5), gamma=0.5),
            _sequence(world, rng.randint(1, 5), rng.randint(0, 3), whole=False),
            _sequence(world, rng.randint(1, 5), rng.randint(0, 3), whole=False),
            _sequence(world, *rng.choice(_WHOLE_SHAPES), whole=True),
            _sequence(world, *rng.choice(_WHOLE_SHAPES), whole=True),
            ar.Hindsight(draws.goal_reward, 0.5, rng.choice(["future", "final"])),
            ar.Hindsight(draws.goal_reward, 0.5, "episode", share=1),
        ]
    )


def _sequence(world, length, burn_in, whole):
    rng, steps = world.rng, length + burn_in
    names = ["obs", "obs.desired_goal", "reward", "extras", "extras.latent", "mask"]
    at = {
        name: rng.sample(range(-steps, steps), rng.randint(1, 2))
        for name in rng.sample(names, rng.choice([0, 0, 1, 3]))
    }
    return ar.Sequence(length, burn_in, whole, at or None)


def where(world):
    """Few sets of fields, so that each filter has to follow many changes."""
    rng, values = world.rng, [item.value for item in world.table.items.values()] or [0]
    version = rng.randrange(rows.VERSIONS)
    filters = [
        {"extras.version": version},
        {"extras.version": (version, None)},
        {"extras.version": (version - 3, version + 0.5)},
        {"action": (rng.choice(values), None)},
        {"action": (None, rng.choice(values)), "reward": (rng.randint(-4, 4), None)},
        {"extras.version": (None, version), "terminated": False},
    ]
    return rng.choice(filters) if rng.random() < 0.4 else None


def fields(world, window):
    if world.rng.random() < 0.7:
        return None
    names = ["obs", "obs.achieved_goal", "action", "reward", "extras", "extras.latent", "truncated"]
    if world.shape.has_tokens:
        names.append("extras.tokens")
    if isinstance(window, ar.Sequence | ar.Episode):
        names.append("mask")
    else:
        names += ["next_obs", "discount" if window else "step_discount"]
    chosen = world.rng.sample(names, world.rng.randint(1, 3))
    if isinstance(window, ar.Hindsight):  # its check has to see the goals
        chosen += ["obs.desired_goal", "relabelled"]
    return chosen


def options(world, window):
    rng = world.rng
    return {
        "beta": draws.BETA,
        "normalize": rng.choice(["batch", "memory", "none"]),
        "stratified": rng.random() < 0.8,
        "replace": rng.random() < 0.7,
        "where": where(world),
        "fields": fields(world, window),
    }


def batch_size(world, window, options):
    """Mostly one that reaches many items, unless it would use them up. 0 if any draw would wait."""
    most = world.table.largest_batch(window, options["where"], options["replace"])
    is_small = world.rng.random() < (0.85 if world.table.option("max_uses") else 0.25)
    return min(most, world.rng.choice([1, 3, 8])) if is_small else most


def way_to_sample(world):
    """A batch size, a window and options. None if the draw would wait."""
    own_window = window(world)
    own_options = options(world, own_window)
    size = batch_size(world, own_window, own_options)
    world.note(f"{size} of {own_window} {own_options}")
    return (size, own_window, own_options) if size else None
