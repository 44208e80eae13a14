"""A client changes nothing global, and its errors reach no other client."""

import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from support import add_counting, contents, eventually, no_timed_sealing, running


def test_importing_and_using_clients_changes_no_setting_of_the_process(serve, tmp_path):
    script = Path(__file__).with_name("global_state.py")
    with running([sys.executable, script, serve().address, tmp_path]) as process:
        output, log = process.communicate(timeout=60)
    assert output == "[]\n", log


def test_threads_that_share_a_client_leave_the_warning_filters_alone(client):
    client.insert({"x": np.ones(1, np.float32)})
    filters = warnings.filters

    def insert(_):
        for _ in range(20):
            client.insert({"x": np.ones(500)})  # which is cast
            assert warnings.filters is filters

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(insert, range(4)))


def test_a_native_signal_handler_outlasts_inserts(address):
    script = f"""if True:
        import faulthandler, signal, apex_replay as ar
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        # It reads other threads' stacks with no lock, and may crash on one that is ending.
        faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
        with ar.Actor({address!r}) as actor:
            actor.add(0, 0, 0, 1, True)
        with ar.Client({address!r}) as client:
            client.insert(client.sample(1).data)
        signal.raise_signal({signal.SIGTERM:d})
    """
    with running([sys.executable, "-c", script]) as process:
        output, log = process.communicate(timeout=30)
    assert output == "handled\n", log
    assert "most recent call first" in log


@no_timed_sealing()
def test_an_actors_error_is_raised_by_the_actor_and_not_by_a_learner_of_its_thread(serve):
    address, errors = serve(samples_per_insert=1).address, [KeyError("in priority_fn")]

    def priority_fn(data):
        if errors:
            raise errors.pop()
        return data["reward"]

    with ar.Actor(address, priority_fn=priority_fn) as actor:
        add_counting(actor, 5, episode=5)
        with ar.Learner(address, batch_size=1, timeout=0.1) as learner:
            while errors:
                with pytest.raises(ar.ReplayTimeout):
                    learner.sample()
        with pytest.raises(KeyError, match="in priority_fn"):
            actor.flush()
    assert contents(address).data["obs"].tolist() == list(range(5))


@pytest.mark.slow
def test_a_writer_that_the_ratio_holds_is_told_when_its_token_is_refused(serve, tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name * 8)
    options = {"samples_per_insert": 1, "ratio_tolerance": 4}
    first = serve(token_file=tmp_path / "old", **options)
    with (
        ar.Client(first.address, token="old" * 8, timeout=None) as client,
        ThreadPoolExecutor() as pool,
    ):
        inserting = pool.submit(client.insert, {"x": np.arange(50)})
        eventually(lambda: client.info().waiting == "actors")
        first.close()
        serve(port=first.address.split(":")[1], token_file=tmp_path / "new", **options)
        try:
            assert isinstance(inserting.exception(20), ar.AccessDenied)
        finally:
            client.close()
