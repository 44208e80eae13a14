"""Gathers options from keywords or flags, the environment and a TOML file, in that order of rank.

A `[tables.NAME]` section overrides the file's top level for that table. Keywords, flags and the
environment apply to every table, and override both.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from apex_replay_proto import names
from apex_replay_proto.errors import InvalidInput
from apex_replay_server.config import config_file
from apex_replay_server.config.keywords import LocalKeywords
from apex_replay_server.config.settings import ServiceSettings, TableSettings
from apex_replay_server.config.spelling import nearest, option_name

log = logging.getLogger("apex_replay_server")

ENVIRONMENT_PREFIX = "APEX_REPLAY_"
_TABLE_OPTIONS = frozenset(TableSettings.model_fields)
_OPTIONS = _TABLE_OPTIONS | frozenset(ServiceSettings.model_fields)
_SERVER_OPTIONS = _OPTIONS - frozenset(LocalKeywords.__annotations__)
# Variables that other parts of apex-replay read, or that Kubernetes sets for a Service whose name
# starts with "apex-replay".
_OTHER_VARIABLES = re.compile(r"kernels|token|(.*_)?(service_(host|port.*)|port_\d+_(tcp|udp).*)")

Model = TypeVar("Model", bound=BaseModel)


class _Value(NamedTuple):
    value: Any
    origin: str  # for messages, such as " (in replay.toml)"


Layer = dict[str, _Value]


class Source(NamedTuple):
    """All that options are made from, as it was when it was read."""

    keywords: Mapping[str, Any]
    variables: Layer  # of the environment
    ignored: Collection[str] = ()  # these may stand in the file, and have no effect
    file_path: Path | None = None
    file_text: str | None = None


class Options(NamedTuple):
    service: ServiceSettings
    tables: dict[str, TableSettings]
    source: Source
    neighbours: int = 0  # other servers' shards, with which this one's share the memory
    shard_memory_bytes: int | None = None  # what a launcher has reserved for each shard


def load_for_local(keywords: Mapping[str, Any]) -> Options:
    """The options of a Local. It may share a config file with a service."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for spelled in given:
        if option_name(spelled) in _SERVER_OPTIONS:
            raise InvalidInput(
                f"{spelled} is no option of a Local, which is one shard with no network; use Server"
            )
    _layer(given, LocalKeywords.__annotations__, "")  # so that it suggests only its own options
    return load(given, {}, ignored=_SERVER_OPTIONS)


def load(
    keywords: Mapping[str, Any], environment: Mapping[str, str], ignored: Collection[str] = ()
) -> Options:
    given = {name: value for name, value in keywords.items() if value is not None}
    if "tables" in given:  # a copy, since the caller may go on to change its own
        sections = _sections(_Value(given["tables"], ""))
        given["tables"] = {name: dict(given["tables"][name]) for name in sections}
    source = Source(given, _from_environment(environment), ignored)
    if config := _above_file(source).get("config"):
        text = config_file.read_text(config.value)
        source = source._replace(
            file_path=Path(config.value).expanduser().absolute(), file_text=text
        )
    return resolve(source)


def resolve(source: Source) -> Options:
    """It reads no file."""
    above, below = _above_file(source), Layer()
    if config := above.pop("config", None):
        values = config_file.parse(source.file_text or "", config.value)
        below = _layer(values, _OPTIONS | {"tables"}, f" (in {config.value})")
    below = {name: value for name, value in below.items() if name not in source.ignored}
    sections = _sections(below.pop("tables", None))
    for name, section in _sections(above.pop("tables", None)).items():
        sections[name] = sections.get(name, {}) | section
    service = _validate(ServiceSettings, below | above, "")
    tables = {}
    for name, section in (sections or {names.DEFAULT_TABLE: {}}).items():
        where = f"table {name!r}: " if sections else ""
        # A section given as a keyword is more specific than the keywords beside it.
        own = {option: value for option, value in section.items() if not value.origin}
        tables[name] = _validate(TableSettings, below | section | above | own, where)
        try:
            tables[name].check_service(service)
        except ValueError as error:
            raise InvalidInput(f"{where}{error}") from None
    if service.data_dir and len({name.lower().rstrip(".") for name in tables}) < len(tables):
        raise InvalidInput(f"some file systems cannot tell the table names {list(tables)} apart")
    if service.reload and not config:
        raise InvalidInput("reload needs a config file to watch")
    return Options(service, tables, source)


def _above_file(source: Source) -> Layer:
    keywords = _layer(source.keywords, _OPTIONS | {"config", "tables"}, "")
    return source.variables | keywords


def _layer(values: Mapping[str, Any], known: Collection[str], origin: str) -> Layer:
    layer: Layer = {}
    for spelled, value in values.items():
        name = option_name(str(spelled))
        if name not in known:
            raise InvalidInput(f"{spelled!r}{origin} is not an option here; {nearest(name, known)}")
        if name in layer:
            raise InvalidInput(f"{name}{origin} is given twice, in different spellings")
        layer[name] = _Value(value, origin)
    return layer


def _variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each variable with our prefix, the option that it would set, and its value."""
    for variable, value in environment.items():
        ours = variable.upper().startswith(ENVIRONMENT_PREFIX)
        if ours and value.strip() and not value.startswith("tcp://"):
            yield variable, option_name(variable[len(ENVIRONMENT_PREFIX) :]), value


def _from_environment(environment: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for variable, name, value in _variables(environment):
        if name in _OPTIONS or name == "config":
            layer[name] = _Value(value, f" (from {variable})")
    return layer


def warn_of_strays(environment: Mapping[str, str]) -> None:
    """Not an error, since other programs may set variables with our prefix."""
    for variable, name, _ in _variables(environment):
        if name not in _OPTIONS | {"config"} and not _OTHER_VARIABLES.fullmatch(name):
            log.warning("%r is ignored, being no option; %s", variable, nearest(name, _OPTIONS))


def _sections(tables: _Value | None) -> dict[str, Layer]:
    if tables is None:
        return {}
    value, origin = tables
    if not isinstance(value, Mapping) or not all(isinstance(s, Mapping) for s in value.values()):
        raise InvalidInput(f"tables{origin} must hold the options of each table, as [tables.NAME]")
    for name in value:
        if not names.is_table_name(name):
            raise InvalidInput(
                f"the table name {name!r}{origin} must be 1 to 64 letters, digits, '_', '-' or '.'"
            )
    return {name: _layer(section, _TABLE_OPTIONS, origin) for name, section in value.items()}


def _validate(model: type[Model], layer: Layer, where: str) -> Model:
    values = {
        name: given.value
        for name, given in layer.items()
        if name in model.model_fields and given.value is not None
    }
    try:
        return model(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        rule = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            name = str(problem["loc"][0])
            rule = re.sub(r"^(Input|String|List) should", "must", rule)
            rule = f"{name}{layer[name].origin} is {layer[name].value!r}: {rule}"
        raise InvalidInput(where + rule) from None
