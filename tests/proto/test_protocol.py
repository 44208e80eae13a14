"""The service as a client in another language meets it: through the generated stubs alone."""

import grpc
import numpy as np
import pytest

import images
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1 import replay_pb2_grpc
from support import METHODS, unchanging

pytestmark = pytest.mark.core
RECORD = np.dtype([("id", "<i8"), ("obs", "<f4", (2,))])
ID, OBS = pb.Node(name="id", dtype="int64"), pb.Node(name="obs", dtype="float32", shape=[2])


def item(*children):
    return pb.Node(kind=pb.Node.DICT, children=children)


def floats(*values):
    return np.array(values, "<f8").tobytes()


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return replay_pb2_grpc.ReplayStub(channel)


@pytest.fixture
def insert(stub):
    """Makes requests that insert two items."""
    schema_id = stub.Register(pb.RegisterRequest(schema=item(ID, OBS))).schema_id
    records = np.array([(7, [1, 2]), (8, [3, 4])], RECORD).tobytes()
    good = {"schema_id": schema_id, "blocks": [pb.Block(count=2, records=records)]}
    return lambda **changes: pb.InsertRequest(**(good | changes))


def test_insert_sample_and_update(stub, insert, client):
    (stored,) = stub.Insert(iter([insert(priorities=floats(1, -3))]))
    (drawn,) = stub.Sample(pb.SampleRequest(counts=[4], plain=True))
    items, keys = np.frombuffer(drawn.blocks[0].records, RECORD), np.frombuffer(drawn.keys, "<i8")
    assert sorted(items["id"]) == [7, 8, 8, 8]
    assert (keys == stored.first_key + 256 * (items["id"] - 7)).all()
    assert (np.frombuffer(drawn.masses) / drawn.stats.mass == (items["id"] - 6.5) / 2).all()
    updates = pb.Updates(keys=drawn.keys, td_errors=floats(5, 5, 5, 5))
    assert stub.Update(pb.UpdateRequest(updates=updates)).live == 2
    assert client.get([stored.first_key])["obs"].tolist() == [[1, 2]]
    assert client.info().mass == 10


def test_draw_answers_each_request_as_sample_does(stub, client):
    obs = np.random.default_rng(0).integers(256, size=(4, 1 << 20), dtype=np.uint8)
    keys = client.insert({"obs": obs})
    assert stub.Describe(pb.DescribeRequest()).has_draw
    requests = [pb.SampleRequest(counts=counts, plain=True) for counts in ([5], [], [1], [1 << 31])]
    responses, answers = stub.Draw(iter(requests)), []
    for _ in range(3):
        answers.append([next(responses)])
        while answers[-1][-1].has_more:
            answers[-1].append(next(responses))
    assert [len(answer) for answer in answers] == [3, 1, 1]
    for answer in answers:
        rows = keys.searchsorted(np.frombuffer(answer[0].keys, "<i8"))
        records = [block.records for response in answer for block in response.blocks]
        assert b"".join(records) == obs[rows].tobytes()
    with pytest.raises(grpc.RpcError, match="the limit is"):
        next(responses)


def test_plain_blocks_need_no_codec(stub, client):
    obs = images.stacks(images.game(np.random.default_rng(0), 40), 4, np.stack)
    keys = client.insert({"obs": obs})
    responses = stub.Get(pb.GetRequest(keys=keys.repeat(9).tobytes(), plain=True))
    records = [block.records for response in responses for block in response.blocks]
    assert len(records) > 1
    assert b"".join(records) == obs.repeat(9, axis=0).tobytes()


def test_a_repeat_is_recognised_on_a_new_stream(stub, insert, client):
    (first,) = stub.Insert(iter([insert(writer_id=5, sequence=2)]))
    again, later, earlier = stub.Insert(insert(writer_id=5, sequence=n) for n in (2, 3, 1))
    assert again.first_key == first.first_key == later.first_key - 512
    assert "sequence is 1" in earlier.refusal
    assert client.info().size == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"priorities": floats(1, np.nan)}, "priorities[1] is nan"),
        ({"priorities": floats(1)}, "priorities has 8 bytes"),
        ({"has_priority": b"\1"}, "has_priority has 1 bytes"),
        ({"max_priority_elsewhere": np.inf}, "max_priority_elsewhere is inf"),
        ({"blocks": []}, "no items"),
        ({"blocks": [pb.Block(count=2, records=bytes(31))]}, "31 bytes of records"),
        ({"blocks": [pb.Block(count=2**32 - 1)]}, "the limit is"),
        ({"blocks": [pb.Block(count=1, records=bytes(16), pool=b"x")]}, "pool is malformed"),
        ({"blocks": [pb.Block(count=1, splits=[pb.Split(field=2)])]}, "splits name the fields"),
        ({"blocks": [pb.Block(count=1, splits=[pb.Split(field=1)])]}, "does not divide"),
        (
            {
                "blocks": [
                    pb.Block(
                        count=1,
                        records=bytes(12),
                        splits=[{"field": 1, "rows": 1, "outer": 1, "parts": 1}],
                    )
                ]
            },
            "leads to no frame",
        ),
    ],
)
def test_a_refused_insert_leaves_the_stream_open(stub, insert, client, changes, message):
    refused, stored = stub.Insert(iter([insert(**changes), insert()]))
    assert message in refused.refusal
    assert (refused.stats.size, refused.stats.refusals, stored.stats.size) == (0, 1, 2)
    assert set(client.sample(8).id) == {7, 8}


def test_an_insert_needs_its_schema_registered(stub, insert):
    assert next(stub.Insert(iter([insert(schema_id=1)]))).unregistered


def call(channel, method, message):
    stream = channel.stream_stream(f"/apex_replay.v1.Replay/{method}")
    return list(stream(iter([message]), timeout=20))


def nested(levels):
    return item(nested(levels - 1) if levels else ID)


KEY = (2**61 + 1).to_bytes(8, "little")
REQUESTS = [
    *(
        (method.name, b"\xff\xff\xff", f"not a valid {method.input_type.name}")
        for method in METHODS
    ),
    ("Describe", b"\x0a\x01\xff", "not a valid DescribeRequest"),
    ("Register", pb.RegisterRequest(), "dtype ''"),
    ("Register", pb.RegisterRequest(schema=ID), "must be a dict"),
    ("Register", pb.RegisterRequest(schema=item(OBS, ID)), "must be sorted"),
    ("Register", pb.RegisterRequest(schema=item(ID, ID)), "two children of one name"),
    ("Register", pb.RegisterRequest(schema=item(pb.Node(dtype="object"))), "dtype 'object'"),
    ("Register", pb.RegisterRequest(schema=item(pb.Node(dtype="é" * 9999))), "dtype 'éé"),
    ("Register", pb.RegisterRequest(schema=item(pb.Node(kind=99))), "unknown kind"),
    ("Register", pb.RegisterRequest(schema=item(pb.Node(dtype="bool", shape=[2**63, 0]))), "large"),
    ("Register", pb.RegisterRequest(schema=nested(30)), "levels deep"),
    ("Register", pb.RegisterRequest(schema=item(ID)), "obs is missing"),
    ("Sample", pb.SampleRequest(counts=[2**32 - 1]), "the limit is"),
    ("Sample", pb.SampleRequest(counts=[0] * 5000), "5,000 batches"),
    ("Sample", pb.SampleRequest(counts=[1], updates={"keys": b"abc"}), "keys has 3 bytes"),
    ("Update", pb.UpdateRequest(updates={"keys": KEY}), "td_errors has 0 bytes"),
    ("Update", pb.UpdateRequest(updates={"keys": KEY, "td_errors": floats(np.inf)}), "is inf"),
    ("Update", pb.UpdateRequest(updates={"keys": bytes(8), "td_errors": floats(1)}), "too small"),
    ("Get", pb.GetRequest(keys=KEY), "is gone"),
    ("Scan", pb.ScanRequest(max_items=2**31), "the limit is"),
    ("PublishParams", pb.PublishParamsRequest(chunk=b"x"), "nest is missing"),
    ("PublishParams", pb.PublishParamsRequest(chunk=b"x", nest=ID), "hold 1 bytes"),
    ("PublishParams", pb.PublishParamsRequest(nest=ID, above_version=2**64 - 1), "no version"),
    ("FetchParams", pb.FetchParamsRequest(wait_s=np.nan), "wait_s is nan"),
]


@pytest.mark.parametrize(("method", "message", "details"), REQUESTS, ids=[r[2] for r in REQUESTS])
def test_a_malformed_request_is_invalid_argument(
    channel, stub, insert, client, method, message, details
):
    list(stub.Insert(iter([insert()])))
    before = unchanging(client.info())
    with pytest.raises(grpc.RpcError) as caught:
        call(
            channel, method, message if isinstance(message, bytes) else message.SerializeToString()
        )
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert details in caught.value.details()
    assert unchanging(client.info()) == before
    assert len(client.sample(2)) == 2


@pytest.mark.parametrize(
    "method", [m for m in METHODS if m.name != "Share"], ids=lambda method: method.name
)
def test_an_unknown_table_is_not_found(channel, method):
    request = getattr(pb, method.input_type.name)(table="nope")
    if method.input_type.name == "PublishParamsRequest":
        request.nest.CopyFrom(ID)
    with pytest.raises(grpc.RpcError) as caught:
        call(channel, method.name, request.SerializeToString())
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_the_standard_health_check_answers(channel):
    check, serving = channel.unary_unary("/grpc.health.v1.Health/Check"), b"\x08\x01"
    assert check(b"") == check(b"\x0a\x15apex_replay.v1.Replay") == serving
    with pytest.raises(grpc.RpcError) as caught:
        check(b"\x0a\x05other")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == serving
    watch.cancel()


@pytest.fixture
def insert_steps(stub):
    """Inserts one block of steps with these runs, and returns the response."""
    schema = pb.Node(kind=pb.Node.STEPS, children=[ID])
    schema_id = stub.Register(pb.RegisterRequest(schema=schema)).schema_id

    def insert(ids, runs):
        records, runs = np.array(ids, "<i8").tobytes(), np.array(runs, "<i8").tobytes()
        block = pb.Block(count=len(ids), records=records, runs=runs)
        return next(stub.Insert(iter([pb.InsertRequest(schema_id=schema_id, blocks=[block])])))

    return insert


def test_steps_and_a_window(stub, insert_steps):
    insert_steps([1, 2, 11], [[77, 0, 2, 0], [88, 0, 1, 0]])
    insert_steps([3, 13], [[77, 2, 1, 1], [88, 2, 1, 0]])  # the step 12 was lost
    window = pb.Window(sequence={"length": 3})
    request = pb.SampleRequest(counts=[5], plain=True, window=window, features=["episodes"])
    (drawn,) = stub.Sample(request)
    found = np.frombuffer(drawn.blocks[0].records, [("id", "<i8", 3), ("mask", "?", 3)])
    assert sorted(found["id"].tolist()) == [[1, 2, 3], [2, 3, 0], [3, 0, 0], [11, 0, 0], [13, 0, 0]]
    assert (found["mask"] == (found["id"] > 0)).all()
    assert (drawn.stats.episodes, drawn.has_cut_window) == (3, True)


@pytest.mark.slow
def test_a_queue_lists_the_keys_of_items_that_came_back(serve):
    with grpc.insecure_channel(serve(sampler="fifo").address) as channel:
        stub = replay_pb2_grpc.ReplayStub(channel)
        schema_id = stub.Register(pb.RegisterRequest(schema=item(ID))).schema_id
        blocks = [pb.Block(count=3, records=bytes(24))]
        insert = pb.InsertRequest(writer_id=1, sequence=1, schema_id=schema_id, blocks=blocks)
        assert next(stub.Insert(iter([insert]))).first_key
        listing = pb.ScanRequest(max_items=9, keys_only=True)
        assert len(next(stub.Scan(listing)).keys) == 24
        for counts in [1], []:  # the second request gives the item back
            list(stub.Sample(pb.SampleRequest(counts=counts, reader=pb.Reader(id=1))))
        assert len(next(stub.Scan(listing)).keys) == 24


def test_listing_keys_and_getting_those_that_are_left(stub, insert_steps):
    keys = insert_steps([1, 2, 3, 4, 5], [[77, 0, 5, 1]]).first_key + 256 * np.arange(5)
    choice = {
        "window": pb.Window(sequence={"length": 2, "whole": True}),
        "where": [pb.Condition(field="id", low={"integer": 2})],
    }
    (listed,) = stub.Scan(pb.ScanRequest(max_items=9, keys_only=True, **choice))
    assert (listed.keys, listed.priorities, len(listed.blocks)) == (keys[1:4].tobytes(), b"", 0)
    stub.Delete(pb.DeleteRequest(keys=keys[1:2].tobytes()))
    asked = {"keys": keys[::-1].tobytes(), "fields": ["id"], "plain": True}
    (got,) = stub.Get(pb.GetRequest(skips_gone=True, **asked, **choice))
    assert got.keys == keys[[3, 2]].tobytes()
    assert got.step_keys == keys[[3, 4, 2, 3]].tobytes()
    assert np.frombuffer(got.blocks[0].records, "<i8").tolist() == [4, 5, 3, 4]
    (none,) = stub.Get(pb.GetRequest(keys=keys[:2].tobytes(), skips_gone=True, **choice))
    assert not none.keys
    assert not none.blocks
    with pytest.raises(grpc.RpcError, match="only with skips_gone"):
        list(stub.Get(pb.GetRequest(**asked, **choice)))
    with pytest.raises(grpc.RpcError, match="only with keys_only"):
        list(stub.Scan(pb.ScanRequest(max_items=9, **choice)))


@pytest.mark.parametrize(
    "runs",
    [
        [],
        [7, 0, 2],
        [[7, 0, 1, 0]],
        [[7, -1, 2, 0]],
        [[7, 2**63 - 1, 2, 0]],
        [[7, 0, 2, 2]],
        [[7, 0, 3, 0], [8, 0, -1, 0]],
        [[7, 0, 2, 0], [8, 0, 0, 0]],
    ],
)
def test_runs_that_do_not_fit_their_block_are_refused(insert_steps, runs):
    refused = insert_steps([1, 2], runs)
    assert "runs" in refused.refusal
    assert (refused.stats.size, refused.stats.episodes) == (0, 0)
