"""Pins all that is public, one fact a line, in public_names.txt.

`make public-names` adds new facts to that file. It removes none, so it cannot hide a break.
"""

import ast
import importlib
import inspect
import json
import runpy
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import click
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import apex_replay
import apex_replay_adapters
import apex_replay_cli
import apex_replay_server
from apex_replay_cli.main import main
from apex_replay_proto.codec import kernels
from apex_replay_proto.net import credentials
from apex_replay_proto.v1 import monitor_pb2, replay_pb2, replay_pb2_grpc, storage_pb2
from apex_replay_server.config.logs import FORMATS
from apex_replay_server.config.settings import SAMPLERS, ServiceSettings, TableSettings
from support import eventually, run_command
from watching import get

PINNED = Path(__file__).with_name("public_names.txt")
SPECIAL = {
    f"__{n}__"
    for n in ["call", "contains", "enter", "exit", "getattr", "getitem", "iter", "len", "next"]
}
# Only the library makes these, so a new field of theirs is no new required argument.
REPORTS = (
    apex_replay.Items,
    apex_replay.ShardInfo,
    apex_replay.TableInfo,
    apex_replay_server.Findings,
    apex_replay_server.Option,
)
ROUTES = ("/", "/metrics")
FRAMEWORK_MODULES = (
    *("minari", "pettingzoo", "stable_baselines3", "stable_baselines3.common", "tensordict"),
    *("torch", "torchrl", "torchrl.envs", "torchrl.envs.transforms", "gymnasium"),
    *("tensordict.nn", "tensordict.nn.utils", "torchrl.envs.transforms.transforms", "torchrl.data"),
    *("torchrl.data.replay_buffers", "torchrl.data.replay_buffers.samplers"),
)
# The stand-ins lack what the buffer inherits from TorchRL, so tests/adapters checks its names.
TORCHRL_BUFFER = "apex_replay_adapters.torchrl.ReplayBuffer"
RAY_MODULES = ("ray", "ray.util", "ray.util.scheduling_strategies")


def adapters():
    """With stand-ins for the frameworks, whose classes are then empty."""

    class Framework(types.ModuleType):
        __path__ = ()

        def __call__(self, *_):
            return self

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else Framework(name)

    with mock.patch.dict(sys.modules, {name: Framework(name) for name in FRAMEWORK_MODULES}):
        names = ("minari", "pettingzoo", "sb3", "torchrl")
        return [importlib.import_module(f"apex_replay_adapters.{name}") for name in names]


def python_facts():
    # Only its signatures are read, so Ray need not be installed.
    with mock.patch.dict(sys.modules, dict.fromkeys(RAY_MODULES, mock.MagicMock())):
        ray = runpy.run_module("apex_replay_server.ray")
    exports = {f"apex_replay_server.ray.{name}": ray[name] for name in ray["__all__"]}
    for module in (apex_replay, apex_replay_server, *adapters()):
        exports |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in exports.items():
        if inspect.isclass(value):
            yield from class_facts(name, value)
        else:
            yield from call_facts(name, value) if callable(value) else [f"{name} is a value"]


def class_facts(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} derives from {base.__name__}" for base in kind.__mro__[1:-1])
        return
    if kind not in REPORTS:
        yield from call_facts(name, kind.__init__, has_self=True)
    for member in {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}:
        path, value = f"{name}.{member}", inspect.getattr_static(kind, member, None)
        if member.startswith("_"):
            if member in SPECIAL and value:
                yield f"{name} has {member}"
        elif inspect.isfunction(value):
            yield from call_facts(path, value, has_self=True)
        elif isinstance(value, classmethod | staticmethod):
            yield f"{path} needs no instance"
            yield from call_facts(path, getattr(kind, member))
        else:
            yield f"{path} is an attribute"


def call_facts(name, function, has_self=False):
    """A new optional parameter only adds facts; a new required one changes the first."""
    parameters = list(inspect.signature(function).parameters.values())[has_self:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    yield f"{name}() requires {', '.join(sorted(required)) or 'nothing'}"
    for position, parameter in enumerate(parameters):
        yield f"{name}() takes {parameter.replace(annotation=parameter.empty)}"
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name}() has {parameter.name} at position {position}"


def command_facts():
    context = click.Context(main)
    with mock.patch("signal.signal"):  # `serve` takes the signals as soon as it is looked up
        commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    for name, command in {"": main, **commands}.items():
        name, parameters = f"command apex-replay {name}".strip(), command.params
        required = [p.opts[0] for p in parameters if p.required]
        yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"
        arguments = [p for p in parameters if isinstance(p, click.Argument)]
        yield from (f"{name} has {p.name} at position {i}" for i, p in enumerate(arguments))
        for option in (p.to_info_dict() for p in parameters if p not in arguments):
            value = "" if option["is_flag"] else " VALUE"
            default = f", default {option['default']}" if option["default"] is not None else ""
            for flag in option["secondary_opts"]:
                yield f"{name} takes {flag}"
            for flag in option["opts"]:
                yield f"{name} takes {flag}{value}{default}"
                yield from (f"{name} takes {flag} {c}" for c in option["type"].get("choices", ()))


def option_facts():
    for scope, settings in (("service", ServiceSettings), ("table", TableSettings)):
        for name, field in settings.model_fields.items():
            yield f"option {name} is the {scope}'s, default {field.default!r}"
    yield from (f"option sampler takes {name}" for name in SAMPLERS)
    yield from (f"option log_format takes {name}" for name in FORMATS)
    yield from (f"variable {name}" for name in (credentials.TOKEN_VARIABLE, kernels.VARIABLE))


def protocol_facts():
    yield f"stub {replay_pb2_grpc.__name__}.{replay_pb2_grpc.ReplayStub.__name__}"
    for module in (replay_pb2, monitor_pb2, storage_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for service in file.service:
            for call in service.method:
                request = "stream " * call.client_streaming + call.input_type[1:]
                response = "stream " * call.server_streaming + call.output_type[1:]
                name = f"{file.package}.{service.name}/{call.name}"
                yield f"rpc {name}({request}) returns ({response})"
        yield from type_facts(file.package, file.message_type, file.enum_type)


def type_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}.{v.name} = {v.number}" for v in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind}, one of {message.oneof_decl[field.oneof_index].name}"
            yield f"message {name}.{field.name} = {field.number}: {kind}"
        yield from type_facts(name, message.nested_type, message.enum_type)


def output_facts(folder):
    """What programs read from a service at work, and from the commands."""
    with apex_replay_server.Server(port=0, http_port=0, data_dir=folder) as server:
        with apex_replay.Learner(server.address) as learner:
            learner.publish({"w": [1]})
        with apex_replay.Actor(server.address, n_step=1) as actor:
            actor.wait_for_params()
            actor.add([0.0], 0, 1.0, [1.0], True)
            actor.flush()
            yield from eventually(lambda: metric_facts(server.http_url))
        for route in ROUTES:
            page = get(server.http_url, route)
            yield f"http GET {route} gives {page.status} {page.headers.get_content_type()}"
        for words in (["status", server.address], ["loadtest", "--items=1k", "--seconds=1"]):
            report = json.loads(run_command(*words, "--json").stdout)
            yield from (f"command apex-replay {words[0]} --json has {k}" for k in keys_of(report))


def metric_facts(url):
    """None until every metric has a value."""
    families = [*text_string_to_metric_families(get(url, "/metrics").body.decode())]
    if all(family.samples for family in families):
        return [
            f"metric {sample.name} is a {family.type} with the label {label}"
            for family in families
            for sample in family.samples
            for label in sample.labels
        ]
    return None


def keys_of(value):
    if isinstance(value, list):
        yield from (key for part in value for key in keys_of(part))
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from (name, *(f"{name}.{key}" for key in keys_of(part)))


def facts():
    with tempfile.TemporaryDirectory() as folder:
        outputs = set(output_facts(folder))
    return {*python_facts(), *command_facts(), *option_facts(), *protocol_facts(), *outputs}


def pinned():
    return set(PINNED.read_text().splitlines())


def listed(lines):
    return "".join(f"{line}\n" for line in sorted(lines))


@pytest.mark.slow
def test_the_public_surface_is_the_pinned_one():
    now = facts()
    gone = {line for line in pinned() - now if not line.startswith(TORCHRL_BUFFER)}
    broken, new = listed(gone), listed(now - pinned())
    assert not broken, f"Users rely on these, which no longer hold:\n{broken}\nNew:\n{new}"
    assert not new, f"Make these private, or pin them for good with `make public-names`:\n{new}"


def test_the_commands_and_adapters_use_only_what_is_public():
    """The contracts of imports in pyproject.toml keep them out of the packages' modules."""
    packages = {
        "apex_replay": apex_replay,
        "ar": apex_replay,
        "apex_replay_server": apex_replay_server,
    }
    used, private = set(), []
    folders = (Path(each.__file__).parent for each in (apex_replay_adapters, apex_replay_cli))
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in packages:
                used |= {(node.module, name.name) for name in node.names}
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                used |= {(owner, node.attr)} if owner in packages else set()
                is_own = owner in ("self", "cls", "os", "buffer", "super()") or node.attr in (
                    "_asdict",
                    "_fields",
                    "_new_unsafe",  # TensorDict's
                    "_replace",
                )
                if node.attr.startswith("_") and not node.attr.endswith("__") and not is_own:
                    private.append(f"{file.name}: {owner}.{node.attr}")
    assert len(used) > 10
    assert private + [name for owner, name in used if name not in packages[owner].__all__] == []


if __name__ == "__main__":
    PINNED.write_text(listed(pinned() | facts()))
