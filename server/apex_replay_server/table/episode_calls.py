"""What a table does with its steps' episodes: it cuts windows, ends episodes and lists them."""

import numpy as np

from apex_replay_core import end_marks, windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import InvalidInput
from apex_replay_server.table.episodes import cutting
from apex_replay_server.table.items import Found
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.whole_windows import steps_to_read


def window_steps(
    parts: Parts, numbers: Ints, window: windows.Window, rng: np.random.Generator
) -> cutting.WindowSteps:
    assert parts.schema is not None
    store = parts.store
    keys_of = store.index.numbering.keys
    return cutting.steps_for(
        window, numbers, parts.schema, store.episodes, store.locate, keys_of, rng
    )


def with_windows(found: Found, steps: cutting.WindowSteps, plain: bool) -> Found:
    """Cuts the windows now; or if some of their steps are cold, once the result is `read`."""
    found = found._replace(read=None, step_keys=steps.keys)

    def cut() -> Found:
        return found._replace(windows=cutting.cut(steps, plain))

    return found._replace(read=cut) if steps.located.log else cut()


def read_windows(parts: Parts, found: Found, window: windows.Window, plain: bool) -> Found:
    """The windows around steps that were found by key. It refuses a step that has none."""
    if parts.schema is None:
        return found
    episodes = parts.store.episodes
    cutting.check_draws(parts.schema, window, len(found.keys), episodes)
    if not len(found.keys):
        return found
    numbers, has_window = steps_to_read(episodes, window, parts.index.numbers_of(found.keys))
    if not has_window.all():
        way_out = (
            "Sequence" if isinstance(window, windows.Episode) else "Sequence that is not whole"
        )
        raise InvalidInput(
            f"the step with key {found.keys[has_window.argmin()]} has no such window, which needs "
            f"{windows.lacking(window)}; a {way_out} gives the steps that are there"
        )
    rng = parts.rng
    if isinstance(window, windows.Hindsight):  # a read must not change what is drawn later
        rng = np.random.Generator(rng.bit_generator.jumped())  # type: ignore[attr-defined]
    return with_windows(found, window_steps(parts, numbers, window, rng), plain)


def end(parts: Parts, marks: Block) -> None:
    """Takes a block of end marks. Those of episodes that are not open here are skipped."""
    episodes = parts.store.episodes
    lasts = episodes.open_lasts(end_marks.checked_runs(marks))
    if not len(lasts):
        return
    last_keys = parts.index.numbering.keys(lasts)
    episodes.mark_ended(lasts)
    parts.changes.note_ended(last_keys)
    for views in filter(None, (parts.views, parts.next_views)):
        if views.filtered:
            views.recheck(episodes.firsts(lasts))


def ends(parts: Parts, item_keys: Ints) -> Bools:
    """For live steps, whether each has ended its episode. Empty for other items."""
    if not parts.store.episodes.count:
        return np.zeros(0, np.bool_)
    return parts.store.episodes.ends(parts.index.numbers_of(item_keys))


def keys_to_delete(parts: Parts, live_keys: Ints) -> Ints:
    """The keys of all the steps of these steps' episodes.

    They are in order from each episode's far ends towards one of the given steps. So if a deletion
    stops half way, what is left is still linked to that step, and a repeat finds it.
    """
    if parts.schema and not parts.schema.has_episodes:
        raise InvalidInput(
            "episodes=True needs a table that holds episodes, but this one's items are not in any; "
            "leave it out to delete just these items"
        )
    if not len(live_keys):
        return live_keys
    steps, distances = parts.store.episodes.around(parts.index.numbers_of(live_keys))
    return parts.index.numbering.keys(steps[np.argsort(-distances, kind="stable")])
