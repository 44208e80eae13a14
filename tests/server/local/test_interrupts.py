"""Ctrl-C and other signals at any moment, as in a notebook, leave a Local exact."""

import _signal
import contextlib
import itertools
import signal
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.local import signals
from support import contents, sealing_every

pytestmark = pytest.mark.core


@contextlib.contextmanager
def signal_at(moment, handler, number=signal.SIGINT, has_c_handler=False):
    """Raises a real signal at that call or return in our code. Gives a list that says if it did.

    While a Local holds the handler back, a signal is only noted, and so all of those moments have
    one outcome. Only the ones in the code that does the holding count.
    """
    calls, raised = itertools.count(), []

    def profile(frame, event, _):
        path = frame.f_code.co_filename
        if event == "c_call" or "apex_replay" not in path:
            return
        is_held = _signal.getsignal(number) is not handler
        if (not is_held or path == signals.__file__) and next(calls) == moment:
            raised.append(True)
            sys.setprofile(None)
            signal.raise_signal(number)

    before = signal.signal(number, handler)
    if has_c_handler:
        signal.siginterrupt(number, False)  # which a Local cannot tell from one
    sys.setprofile(profile)
    try:
        yield raised
    finally:
        sys.setprofile(None)
        signal.signal(number, before)


def add(actor, t):
    actor.add(np.full(9, t), t, 0, np.full(9, t + 1), False, priority=t + 1)


def assert_exact(replay):
    """Every item is there once and whole, and the tree has the masses of just the live ones."""
    stored, info = contents(replay), ar.Client(replay).info()
    ids = stored.data["action"]
    assert ids.tolist() == list(range(info.trimmed, info.inserted))
    assert (stored.data["obs"] == ids[:, None]).all()
    assert stored.priorities.tolist() == (ids + 1).tolist()
    assert info.mass == (ids + 1).sum()


# Every so many moments, or in the slow tests, every one.
STRIDES = [41, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
ON_POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs siginterrupt")


def stride_for(stride, has_c_handler):
    """Most moments are the same with a C handler, so the quick tests try fewer of those."""
    return 4 * stride + 1 if has_c_handler and stride > 1 else stride


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize(
    "case", ["memory", "ring", "disk", pytest.param("c handler", marks=ON_POSIX)]
)
def test_ctrl_c_at_any_moment_loses_repeats_and_damages_nothing(tmp_path, case, stride):
    has_disk = case == "disk"
    stride = stride_for(stride, case == "c handler")
    options = {"capacity": 5, "hard_capacity": 7, "trim_every": 2, "alpha": 1, "epsilon": 0}
    if case == "ring":  # whose items stay pending over several draws
        options |= {"hard_capacity": 5, "trim_every": 7}
    options["data_dir"] = tmp_path if has_disk else None
    with sealing_every(2), Local(**options) as replay:
        actor, learner = ar.Actor(replay, n_step=1), ar.Learner(replay, batch_size=4)
        add(actor, 0)
        for moment in itertools.count(0, stride):
            with (
                contextlib.suppress(KeyboardInterrupt),
                signal_at(
                    moment, signal.default_int_handler, has_c_handler=case == "c handler"
                ) as raised,
            ):
                for _ in range(3):
                    add(actor, actor._sender._recorder.log.total)
                    learner.update(batch := learner.sample(), batch.action + 1.0)
            actor.flush()
            assert_exact(replay)
            assert ar.Client(replay).info().inserted == actor._sender._recorder.log.total
            if not raised:
                break
    assert moment > 500
    if has_disk:
        assert_exact(Local(**options))


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize(
    ("what", "has_c_handler"),
    [("actor", False), ("replay", False), pytest.param("replay", True, marks=ON_POSIX)],
)
def test_a_handler_may_close_at_any_moment_and_every_step_taken_is_kept(
    what, has_c_handler, stride
):
    for moment in itertools.count(0, stride_for(stride, has_c_handler)):
        replay = Local(capacity=100, alpha=1, epsilon=0)
        with sealing_every(2):
            actor, learner = ar.Actor(replay, n_step=1), ar.Learner(replay, batch_size=4)
            table, taken = replay._shard._shard.table("replay").table, 1
            add(actor, 0)
            close = (actor if what == "actor" else replay).close
            with signal_at(
                moment, lambda *_, close=close: close(), signal.SIGTERM, has_c_handler
            ) as raised:
                try:
                    while taken < 4:
                        add(actor, taken)
                        taken += 1
                        learner.update(batch := learner.sample(), batch.action + 1.0)
                except ar.ReplayError as error:
                    assert "closed" in str(error)  # noqa: PT017
        if not raised:
            break
        assert (table.size, table.stats().mass) == (taken, taken * (taken + 1) / 2)
        replay.close()
    assert moment > 300


def test_handlers_are_as_they_were_after_a_call():
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with Local() as replay:
        ar.Client(replay).insert({"id": [1]})
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
