"""Server reflection, as a caller with no .proto meets it."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from apex_replay_proto.standard import reflection_pb2 as pb

VERSIONS = ("v1", "v1alpha")
NOT_FOUND, INVALID_ARGUMENT = 5, 3


def dial(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@pytest.fixture
def channel(address):
    with dial(address) as channel:
        yield channel


def ask(channel, *questions, version="v1", **options):
    """The responses to one stream of questions, each the fields of a request, or its bytes."""
    call = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        response_deserializer=pb.ServerReflectionResponse.FromString,
    )
    requests = (
        q if isinstance(q, bytes) else pb.ServerReflectionRequest(**q).SerializeToString()
        for q in questions
    )
    return list(call(requests, timeout=20, **options))


def files_of(response):
    serialized = response.file_descriptor_response.file_descriptor_proto
    return [descriptor_pb2.FileDescriptorProto.FromString(each) for each in serialized]


def services(channel, **options):
    (response,) = ask(channel, {"list_services": "*"}, **options)
    return {service.name for service in response.list_services_response.service}


@pytest.mark.parametrize("version", VERSIONS)
def test_every_service_is_listed(channel, version):
    assert services(channel, version=version) == {
        "apex_replay.v1.Replay",
        "apex_replay.v1.Monitor",
        "grpc.health.v1.Health",
        *(f"grpc.reflection.{each}.ServerReflection" for each in VERSIONS),
    }


@pytest.mark.parametrize(
    ("service", "method", "shown"),
    [
        ("apex_replay.v1.Replay", "Describe", "capacity: 300000"),
        ("apex_replay.v1.Monitor", "Observe", 'table: "replay"'),
        ("grpc.health.v1.Health", "Check", "status: SERVING"),
        ("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", "is not set"),
        ("grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", "is not set"),
    ],
)
def test_one_answer_is_enough_to_call_a_service(channel, service, method, shown):
    (response,) = ask(channel, {"file_containing_symbol": service})
    pool = descriptor_pool.DescriptorPool()
    for file in reversed(files_of(response)):
        pool.Add(file)
    output = pool.FindServiceByName(service).methods_by_name[method].output_type
    (answer,) = channel.stream_stream(f"/{service}/{method}")(iter([b""]), timeout=20)
    assert shown in str(message_factory.GetMessageClass(output).FromString(answer))


@pytest.mark.parametrize(
    ("symbol", "file"),
    [
        ("apex_replay.v1.Replay.Sample", "apex_replay_proto/v1/replay.proto"),
        ("apex_replay.v1.Node.Kind", "apex_replay_proto/v1/replay.proto"),
        ("apex_replay.v1.Survey.item_bins", "apex_replay_proto/v1/monitor.proto"),
        ("grpc.health.v1.HealthCheckRequest", "grpc/health/v1/health.proto"),
    ],
)
def test_a_file_is_found_by_any_symbol_and_by_its_name(channel, symbol, file):
    by_symbol, by_name = ask(
        channel, {"file_containing_symbol": symbol}, {"file_by_filename": file}
    )
    assert files_of(by_symbol)[0].name == file
    assert files_of(by_symbol) == files_of(by_name)


def test_no_message_has_extensions(channel):
    (response,) = ask(channel, {"all_extension_numbers_of_type": "apex_replay.v1.Block"})
    none = pb.ExtensionNumberResponse(base_type_name="apex_replay.v1.Block")
    assert response.all_extension_numbers_response == none


@pytest.mark.parametrize(
    ("question", "code", "message"),
    [
        ({"file_containing_symbol": "apex_replay.v1.Nope"}, NOT_FOUND, "no symbol 'apex_replay"),
        ({"file_containing_symbol": ""}, NOT_FOUND, "no symbol ''"),
        ({"file_by_filename": "apex_replay_proto/v1"}, NOT_FOUND, "no file 'apex_replay_proto"),
        ({"all_extension_numbers_of_type": "é\0"}, NOT_FOUND, "no type 'é"),
        ({"file_containing_extension": {"containing_type": "A"}}, NOT_FOUND, "no extension of 'A'"),
        ({"host": "here"}, INVALID_ARGUMENT, "message_request is not set"),
    ],
)
def test_a_question_with_no_answer_leaves_the_stream_open(channel, question, code, message):
    refused, answered = ask(channel, question, {"list_services": ""})
    assert refused.original_request == pb.ServerReflectionRequest(**question)
    assert refused.error_response.error_code == code
    assert message in refused.error_response.error_message
    assert answered.list_services_response.service


@pytest.mark.parametrize(
    ("question", "details"),
    [
        (b"\xff\xff\xff", "not a valid ServerReflectionRequest"),
        (b"\x22\x01\xff", "not a valid ServerReflectionRequest"),
        ({"file_containing_symbol": "x" * 10**6}, "the limit is 4,096"),
    ],
    ids=["no message", "no text", "too long"],
)
def test_a_malformed_question_is_invalid_argument(channel, question, details):
    with pytest.raises(grpc.RpcError) as caught:
        ask(channel, question)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert details in caught.value.details()
    assert services(channel)


def test_a_token_guards_reflection(serve, tmp_path):
    (tmp_path / "token").write_text("open sesame")
    with dial(serve(token_file=tmp_path / "token").address) as channel:
        for version in VERSIONS:
            with pytest.raises(grpc.RpcError) as caught:
                services(channel, version=version)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
            token = [("authorization", "Bearer open sesame")]
            assert services(channel, version=version, metadata=token)
