"""A shard's plan, what the shard tells its parent, and a shard with no process of its own."""

import contextlib
import os
import socket
import threading

import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config import handshake
from apex_replay_server.config.options import load
from apex_replay_server.config.plan import Secrets, ShardPlan
from apex_replay_server.config.planning import prepare_data_dir, shard_plans
from apex_replay_server.shard import draws, inserts, reconfiguring
from apex_replay_server.shard.operation import run_at_once
from apex_replay_server.supervisor.process import PortTaken, ShardProcess
from stored_shard import SCHEMA, ids_of, insert_request


def test_a_plan_arrives_as_it_was_sent_and_its_repr_has_no_secret(tmp_path):
    tables = {"a": {"priority_clip": 0.1, "alpha": 1 / 3}, "b": {"sampler": "rank"}}
    options = {"tables": tables, "data_dir": tmp_path / "é", "peers": "a,b", "shard_index": 1}
    (plan,) = shard_plans(load(options, {}), 5000, Secrets(token="hunter2", tls_key="k\n"))
    assert ShardPlan.from_json(plan.to_json()) == plan
    assert "\n" not in plan.to_json()
    assert "hunter2" not in repr(plan)


def test_messages_arrive_as_they_were_sent_and_other_output_is_skipped():
    for message in (
        handshake.Logged(20, "a\nb"),
        handshake.Ready(""),
        handshake.Failed("port", ""),
    ):
        assert handshake.decode(handshake.encode(message)) == message
    assert handshake.decode(b'{"printed": "by a library"}\n') is None


def test_a_failed_restore_is_not_taken_for_a_port_in_use(serve, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from apex_replay_server.storage import loading\n"
        "def fail(*_): raise RuntimeError('made up')\n"
        "loading.load = fail\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ar.Unavailable, match=r"cannot restore .*shard-0-of-1.*made up") as raised:
        serve(data_dir=tmp_path / "data")
    assert not isinstance(raised.value, PortTaken)


def test_a_port_that_is_taken_after_the_check_is_reported_as_such():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        shard = ShardProcess(*shard_plans(load({}, {}), taken.getsockname()[1], Secrets()))
        with pytest.raises(PortTaken):
            shard.wait_until_ready()
        shard.stop()


def test_a_shard_with_a_data_directory_needs_no_thread_or_event_loop(tmp_path):
    options, threads = load({"data_dir": tmp_path}, {}), set(threading.enumerate())
    (plan,) = shard_plans(options, 0, Secrets())
    prepare_data_dir(options)
    with contextlib.ExitStack() as stack:
        shard = reconfiguring.start(plan, stack)
        inserts.register(shard, pb.RegisterRequest(schema=SCHEMA.proto))
        insert = inserts.Insert(insert_request([1, 2], [1, 1]))
        assert run_at_once(inserts.insert(shard, insert)).first_key
    with contextlib.ExitStack() as stack:
        shard = reconfiguring.start(plan, stack)
        (drawn,) = run_at_once(draws.sample(shard, pb.SampleRequest(counts=[2]))).parts
        assert set(threading.enumerate()) <= threads
    assert sorted(ids_of(drawn)) == [1, 2]
