"""Work that is shared among threads."""

import _thread
import threading
import weakref

import numpy as np
import pytest

from apex_replay_core import copying

LARGE = 1 << 30


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(copying, "_cores", lambda: 4)


@pytest.mark.parametrize("rows", [0, 1, 3, 1000])
@pytest.mark.parametrize("has_threads", [True, False])
def test_each_row_is_done_once(rows, has_threads, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    if not has_threads:
        monkeypatch.setattr(_thread, "start_new_thread", refuse)
    parts = []
    copying.in_parts(parts.append, rows, LARGE)
    assert sorted(row for part in parts for row in range(rows)[part]) == list(range(rows))


def test_four_threads_work_at_once_and_all_are_done_when_it_returns():
    together = threading.Barrier(4, timeout=30)
    done = np.zeros(4, bool)

    def work(part):
        together.wait()
        done[part] = True

    copying.in_parts(work, 4, LARGE)
    assert done.all()


def test_a_thread_that_starts_too_late_holds_none_of_the_works_memory(monkeypatch):
    late = []
    monkeypatch.setattr(_thread, "start_new_thread", lambda *thread: late.append(thread))
    memory = np.zeros(8)
    is_alive = weakref.ref(memory)
    copying.in_parts(memory.__getitem__, 8, LARGE)
    del memory
    assert len(late) == 3
    assert is_alive() is None


def test_another_threads_error_reaches_the_caller():
    caller = threading.get_ident()
    together = threading.Barrier(2, timeout=30)

    def work(part):
        together.wait()
        if threading.get_ident() != caller:
            raise ValueError("malformed")

    with pytest.raises(ValueError, match="malformed"):
        copying.in_parts(work, 2, LARGE)
