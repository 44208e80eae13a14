"""Gathers options from their sources. Each source below overrides those after it.

1. `configure`, for one table.
2. Keywords or flags. A section of the keyword `tables` overrides the keywords beside it.
3. The environment.
4. The TOML file. A `[tables.NAME]` section overrides the top level, and the file is the whole
   truth for the tables that it names.
5. What the data directory or the snapshot has stored for the table, and the image's defaults.

The word `default` gives a table's option its default, whatever the later sources say. So does None
in a section or in `configure`. A plain keyword that is None sets aside only the stored value.
"""

import re
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, SecretStr, ValidationError

from apex_replay_core import names
from apex_replay_core.errors import InvalidInput
from apex_replay_server.config import config_file, stored, variables
from apex_replay_server.config.keywords import LocalKeywords
from apex_replay_server.config.settings import (
    OPTION_NAMES,
    SECRET_FILES,
    Conflict,
    ServiceSettings,
    TableSettings,
)
from apex_replay_server.config.spelling import is_default, nearest, option_name
from apex_replay_server.storage import restore_source
from apex_replay_server.storage.restore_source import RestoreSource

_TABLE_OPTIONS = frozenset(TableSettings.model_fields)
_KEYWORDS = OPTION_NAMES | {"config", "tables"}
_SERVER_OPTIONS = OPTION_NAMES - frozenset(LocalKeywords.__annotations__)
_STORED = " (stored in the data directory)"
_IN_SNAPSHOT = " (stored in the snapshot)"
_KEEPERS = {_STORED: "data directory", _IN_SNAPSHOT: "snapshot"}
_SHOWN_LENGTH = 200

Model = TypeVar("Model", bound=BaseModel)


class _Value(NamedTuple):
    value: Any
    origin: str  # for messages, such as " (in replay.toml)"


Layer = dict[str, _Value]


class OptionSources(NamedTuple):
    """All that options are made from, as it was when it was read."""

    keywords: Mapping[str, Any]  # by the options' own spelling
    variables: Layer  # of the environment
    image_defaults: Layer
    token: SecretStr | None = None  # of the environment
    ignored: Collection[str] = ()  # these may stand in the file, and have no effect
    file_path: Path | None = None
    file_text: str | None = None
    stored: Mapping[str, Layer] = {}
    restore: RestoreSource | None = None  # what `with_stored` has found for that option
    unnamed: tuple[str, ...] = ()  # the stored tables that this start serves without naming them
    configured: Mapping[str, Layer] = {}

    def with_configured(self, table: str, keywords: Mapping[str, Any]) -> Self:
        own = self.configured.get(table, {}) | _layer(keywords, _TABLE_OPTIONS, "")
        return self._replace(configured={**self.configured, table: own})


class Options(NamedTuple):
    service: ServiceSettings
    tables: dict[str, TableSettings]
    source: OptionSources
    neighbours: int = 0  # other servers' shards, with which this one's share the memory
    shard_memory_bytes: int | None = None  # what a launcher has reserved for each shard


class _Layers(NamedTuple):
    """What a start gives, with the names checked but not yet the values."""

    above_file: Layer
    file: Layer  # its top level
    keyword_sections: dict[str, Layer]
    file_sections: dict[str, Layer]
    has_file: bool

    @property
    def tables(self) -> list[str]:
        """The tables that the start names."""
        return list(self.file_sections | self.keyword_sections) or [names.DEFAULT_TABLE]

    def file_names(self, table: str) -> bool:
        return self.has_file and table in (self.file_sections or [names.DEFAULT_TABLE])


def load_for_local(keywords: Mapping[str, Any]) -> Options:
    """The options of a Local. It may share a config file with a service."""
    given = _without_unset(keywords)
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
    return resolve(with_stored(gather(keywords, environment, ignored)))


def gather(
    keywords: Mapping[str, Any], environment: Mapping[str, str], ignored: Collection[str] = ()
) -> OptionSources:
    """Reads the config file, but not the data directory."""
    given = {n: each.value for n, each in _layer(_without_unset(keywords), _KEYWORDS, "").items()}
    if "tables" in given:  # a copy, since the caller may go on to change its own
        sections = _sections(_Value(given["tables"], ""))
        given["tables"] = {name: dict(given["tables"][name]) for name in sections}
    found = variables.read(environment)
    token = found.pop("token", None)
    source = OptionSources(
        keywords=given,
        variables=_of_variables(found),
        image_defaults=_of_variables(variables.image_defaults(environment)),
        token=SecretStr(token.value) if token else None,
        ignored=ignored,
    )
    if config := _above_file(source).get("config"):
        text = config_file.read_text(config.value)
        source = source._replace(
            file_path=Path(config.value).expanduser().absolute(), file_text=text
        )
    return source


def with_stored(source: OptionSources, is_restart: bool = False) -> OptionSources:
    """Adds what the snapshot or else the data directory has stored. A restart restores nothing."""
    layers = _layers(source)
    service = _service(source, layers)
    folder = service.data_dir or service.restore
    if service.restore and not is_restart:
        source = source._replace(restore=restore_source.find(service.restore))
        folder = service.restore
    if not folder:
        return source
    origin = _STORED if folder == service.data_dir else _IN_SNAPSHOT
    found = {}
    unnamed = []
    taken = set(map(_folder_name, layers.tables))
    for table, values in stored.read(folder, service.shard_index or 0).items():
        if layers.file_names(table):
            continue
        found[table] = _layer(values, _TABLE_OPTIONS, origin)
        if _folder_name(table) not in taken:
            unnamed.append(table)
            taken.add(_folder_name(table))
    return source._replace(stored=found, unnamed=tuple(unnamed))


def resolve(source: OptionSources) -> Options:
    """Checks the values and works out each table's options. It reads no file."""
    layers = _layers(source)
    service = _service(source, layers)
    served = [*layers.tables, *source.configured]
    if not layers.file_sections:
        served += source.unnamed
    tables = {}
    for name in dict.fromkeys(served):
        where = "" if set(served) == {names.DEFAULT_TABLE} else f"table {name!r}: "
        layer = _table_layer(name, source, layers)
        tables[name] = _validate(TableSettings, layer, where)
        try:
            tables[name].check_service(service)
        except Conflict as conflict:
            advice = _advice_on_stored(conflict.options, layer)
            raise InvalidInput(f"{where}{conflict}{advice}") from None
    if service.data_dir and len(set(map(_folder_name, tables))) < len(tables):
        raise InvalidInput(f"some file systems cannot tell the table names {list(tables)} apart")
    if service.reload and not layers.has_file:
        raise InvalidInput("reload needs a config file to watch")
    return Options(service, tables, source)


def _folder_name(table: str) -> str:
    """A table's name as the least exact file systems spell it."""
    return table.lower().rstrip(".")


def _layers(source: OptionSources) -> _Layers:
    above = _above_file(source)
    file = Layer()
    if config := above.pop("config", None):
        values = config_file.parse(source.file_text or "", config.value)
        file = _layer(values, OPTION_NAMES | {"tables"}, f" (in {config.value})")
    file = {name: value for name, value in file.items() if name not in source.ignored}
    keyword_sections = _sections(above.pop("tables", None))
    file_sections = _sections(file.pop("tables", None))
    return _Layers(above, file, keyword_sections, file_sections, has_file=bool(config))


def _service(source: OptionSources, layers: _Layers) -> ServiceSettings:
    return _validate(ServiceSettings, source.image_defaults | layers.file | layers.above_file, "")


def _table_layer(table: str, source: OptionSources, layers: _Layers) -> Layer:
    layer = {} if layers.file_names(table) else dict(source.stored.get(table, {}))
    # What a start gives for all of its tables does not reach those that it does not know of.
    if table in layers.tables or table not in source.unnamed:
        for name, value in source.keywords.items():
            if value is None:
                layer.pop(name, None)
        layer |= layers.file | layers.file_sections.get(table, {})
        layer |= layers.above_file | layers.keyword_sections.get(table, {})
    layer |= source.configured.get(table, {})
    return {name: given for name, given in layer.items() if not is_default(given.value)}


def _without_unset(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """None is the same as leaving a keyword out, except for the options that are stored."""
    return {
        spelled: value
        for spelled, value in keywords.items()
        if value is not None or option_name(spelled) in _TABLE_OPTIONS
    }


def _above_file(source: OptionSources) -> Layer:
    keywords = source.keywords.items()
    return source.variables | {name: _Value(v, "") for name, v in keywords if v is not None}


def _of_variables(found: Mapping[str, variables.EnvironmentVariable]) -> Layer:
    return {name: _Value(each.value, f" (from {each.spelled})") for name, each in found.items()}


def _layer(values: Mapping[str, Any], known: Collection[str], origin: str) -> Layer:
    layer: Layer = {}
    for spelled, value in values.items():
        name = option_name(str(spelled))
        if name not in known:
            raise InvalidInput(
                f"{_shown(spelled)}{origin} is not an option here; {nearest(name, known)}"
            )
        if name in layer:
            raise InvalidInput(f"{name}{origin} is given twice, in different spellings")
        layer[name] = _Value(value, origin)
    return layer


def _sections(tables: _Value | None) -> dict[str, Layer]:
    if tables is None:
        return {}
    value, origin = tables
    if not isinstance(value, Mapping) or not all(isinstance(s, Mapping) for s in value.values()):
        raise InvalidInput(f"tables{origin} must hold the options of each table, as [tables.NAME]")
    for name in value:
        if not names.is_table_name(name):
            raise InvalidInput(
                f"the table name {_shown(name)}{origin} must be 1 to 64 letters, digits, '_', '-' "
                "or '.'"
            )
    return {name: _layer(section, _TABLE_OPTIONS, origin) for name, section in value.items()}


def _validate(model: type[Model], layer: Layer, where: str) -> Model:
    values = {name: given.value for name, given in layer.items() if name in model.model_fields}
    try:
        return model(**values)
    except ValidationError as error:
        problem = error.errors()[0]
    rule = problem["msg"].removeprefix("Value error, ")
    at_fault: Collection[str] = ()
    if problem["loc"]:
        name = str(problem["loc"][0])
        rule = re.sub(r"^(Input|String|List) should", "must", rule)
        value = "" if name in SECRET_FILES else f" is {_shown(layer[name].value)}"
        rule = f"{name}{layer[name].origin}{value}: {rule}"
        at_fault = [name]
    elif isinstance(conflict := problem.get("ctx", {}).get("error"), Conflict):
        at_fault = conflict.options
    raise InvalidInput(where + rule + _advice_on_stored(at_fault, layer))


def _advice_on_stored(options: Collection[str], layer: Layer) -> str:
    """The end of an error about these options, for those that this start did not give."""
    return "".join(
        f". The {_KEEPERS[layer[name].origin]} has {name} {layer[name].value} stored from an "
        f"earlier run: give another value, or reset it with --{name.replace('_', '-')} default, "
        f"or {name}=None"
        for name in options
        if name in layer and layer[name].origin in _KEEPERS
    )


def _shown(value: object) -> str:
    """A repr of bounded length."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = _SHOWN_LENGTH
    try:
        return short.repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        return "a number of thousands of digits"
