"""The form of a process's log: lines of text, or one JSON object a line."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Any

FORMATS = ("text", "json")
# What a call may add with `extra=`.
_EXTRAS = ("shard", "table")


class _JsonLines(logging.Formatter):
    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "logger": record.name,
            "pid": record.process,
            **self._fields,
            **{name: getattr(record, name) for name in _EXTRAS if hasattr(record, name)},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: str, **fields: Any) -> None:
    """For a process that is the service's own. `fields` go into every JSON line."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    if log_format == "json":
        handler.setFormatter(_JsonLines(fields))
        logging.captureWarnings(True)
        sys.excepthook = lambda _, error, __: _log_crash(error)
        threading.excepthook = lambda crash: _log_crash(crash.exc_value)


def _log_crash(error: BaseException | None) -> None:
    logging.getLogger("apex_replay_server").critical("uncaught %r", error, exc_info=error)
