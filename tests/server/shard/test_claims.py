"""A Register with a claim counts only if nothing has come between. The simulation shows why."""

import grpc
import pytest

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from simulation.run import NEW, OLD


@pytest.mark.parametrize(
    ("method", "request_between", "is_lost"),
    [
        ("Describe", pb.DescribeRequest(), False),
        ("Describe", pb.DescribeRequest(claim_for=OLD.id), False),
        ("Describe", pb.DescribeRequest(claim_for=NEW.id), True),
        ("Clear", pb.ClearRequest(), True),
    ],
)
def test_a_claim_is_lost_to_a_clear_or_another_schema(address, method, request_between, is_lost):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = ReplayStub(channel)
        claim = stub.Describe(pb.DescribeRequest(claim_for=OLD.id)).claim
        getattr(stub, method)(request_between)
        assert (
            stub.Register(pb.RegisterRequest(schema=OLD.proto, claim=claim)).is_claim_lost
            == is_lost
        )
        seen = stub.Describe(pb.DescribeRequest(claim_for=NEW.id))
        assert (seen.stats.schema_id, bool(seen.claim)) == (
            (0, True) if is_lost else (OLD.id, False)
        )
