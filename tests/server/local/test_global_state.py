"""Importing and using the library leaves the process as it was: its signal handlers above all."""

import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from apex_replay_server.local.signals import run_uninterrupted

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction"),
]

ACTIONS = """
import ctypes, os, signal, sys

libc = ctypes.CDLL(None)

class Action(ctypes.Structure):
    _fields_ = [
        ("function", ctypes.c_void_p), ("mask", ctypes.c_ulong * 16), ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    ]

def action_of(number):
    libc.sigaction(number, None, ctypes.byref(action := Action()))
    return action.function, action.mask[0], action.flags & ~0x04000000  # libc's own SA_RESTORER
"""


def run(*parts):
    script = "".join(map(textwrap.dedent, (ACTIONS, *parts)))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_handlers_that_c_code_has_installed_stay_at_every_moment_and_still_run():
    done = run("""
        import faulthandler
        import apex_replay as ar
        from apex_replay_server import Local

        NUMBERS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM
        seen = []
        for number in NUMBERS[1:]:
            signal.signal(number, lambda number, _: seen.append(number))

        def use():
            before, moments = list(map(action_of, NUMBERS)), []
            sys.setprofile(lambda *_: moments.append(list(map(action_of, NUMBERS)) == before))
            keys = client.insert({"id": [1, 2]})
            client.delete(keys[:1])
            sys.setprofile(None)
            assert len(moments) > 50 and all(moments)

        with Local() as replay:
            client = ar.Client(replay)
            use()

            signal.siginterrupt(signal.SIGALRM, False)
            use()
            signal.siginterrupt(signal.SIGALRM, True)

            faulthandler.register(signal.SIGUSR1, chain=True)
            use()
            signal.raise_signal(signal.SIGUSR1)
            assert seen == [signal.SIGUSR1]
            faulthandler.unregister(signal.SIGUSR1)

            # As ROS 2 does. This C function sets the umask to the signal's number.
            umask = ctypes.cast(libc.umask, ctypes.c_void_p)
            libc.sigaction(signal.SIGINT, ctypes.byref(Action(umask)), None)
            use()
            os.umask(0)
            signal.raise_signal(signal.SIGINT)
            assert os.umask(0) == signal.SIGINT
            assert client.info().size == 4
    """)
    assert "most recent call first" in done.stderr  # which faulthandler printed


@pytest.mark.slow
def test_nothing_else_of_the_process_changes(tmp_path):
    run(f"""
        import asyncio, gc, locale, logging, multiprocessing, random, resource, socket, threading
        import warnings
        import grpc, numpy as np, numpy.random, psutil, pydantic  # what they change is their own

        def state():
            os.umask(umask := os.umask(0))
            signal.set_wakeup_fd(wakeup_fd := signal.set_wakeup_fd(-1))
            loggers = map(logging.getLogger, (None, "apex_replay", "apex_replay_server"))
            limits = [each for name, each in vars(resource).items() if name.startswith("RLIMIT_")]
            environ = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
            return dict(
                actions=[action_of(number) for number in signal.valid_signals()],
                handlers=[signal.getsignal(number) for number in signal.valid_signals()],
                mask=signal.pthread_sigmask(signal.SIG_BLOCK, ()),
                wakeup_fd=wakeup_fd,
                environment=(dict(os.environ), environ[: len(os.environ) + 1]),
                logging=[(each.level, each.handlers[:], each.propagate) for each in loggers],
                warnings=(warnings.filters[:], warnings.showwarning),
                gc=(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]),
                interpreter=(sys.getswitchinterval(), sys.getrecursionlimit(), sys.path[:]),
                hooks=(sys.excepthook, sys.unraisablehook, threading.excepthook),
                process=(umask, os.getcwd(), os.nice(0), os.sched_getaffinity(0)),
                limits=list(map(resource.getrlimit, limits)),
                random=(random.getstate(), str(np.random.get_state())),
                numpy=(np.geterr(), np.get_printoptions()),
                locale=locale.setlocale(locale.LC_ALL),
                sockets=socket.getdefaulttimeout(),
                start_method=multiprocessing.get_start_method(allow_none=True),
            )

        def check(when):
            changed = {{name: now for name, now in state().items() if now != before[name]}}
            assert not changed, (when, changed)

        def use(address):
            with ar.Actor(address, n_step=1) as actor, ar.Learner(address, batch_size=2) as learner:
                for t in range(5):
                    actor.add(np.zeros(3), t, 0.0, np.ones(3), False)
                actor.flush()
                learner.update(learner.sample(), [1.0, 2.0])
                learner.publish({{"w": np.ones(2)}})
                check(address)

        before = state()
        import apex_replay as ar
        from apex_replay_server import Local, Server
        check("imported")
        with Local(data_dir={str(tmp_path)!r}) as replay:
            use(replay)
        with Server(port=0, http_port=0) as server:
            use(server.address)
        check("closed")
    """)


@pytest.fixture(params=["held", "on another thread"])
def raising_handler(request):
    """SIGPROF raises. With its action changed, a change must run on another thread."""

    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGPROF, handler)
    if request.param == "on another thread":
        signal.siginterrupt(signal.SIGPROF, False)
    yield request.param == "held"
    assert signal.signal(signal.SIGPROF, before) is handler


def test_a_change_ends_before_the_error_of_any_signals_handler_is_raised(raising_handler):
    threads = []

    def change():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGPROF)
        time.sleep(0.01)  # in which the main thread would get away
        threads.append(threading.get_ident())

    with pytest.raises(TimeoutError):
        run_uninterrupted(change)
    (thread,) = threads
    assert (thread == threading.get_ident()) == raising_handler


def test_a_change_gives_its_result_or_error_and_leaves_no_thread(raising_handler):
    before = threading.active_count()
    assert run_uninterrupted(lambda: threading.current_thread() and 7) == 7
    with pytest.raises(ZeroDivisionError):
        run_uninterrupted(lambda: 1 / 0)
    assert threading.active_count() == before


def test_a_handler_that_is_installed_during_a_change_stays():
    before = signal.signal(signal.SIGUSR2, print)
    try:
        run_uninterrupted(lambda: signal.signal(signal.SIGUSR2, repr))
        assert signal.getsignal(signal.SIGUSR2) is repr
    finally:
        signal.signal(signal.SIGUSR2, before)
