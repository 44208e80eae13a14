"""What the page shows of a table, as JSON. Its form is private to the page."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_proto import VERSION
from apex_replay_proto.arrays import Array, typed_rows
from apex_replay_proto.codec import blocks, objects
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.nest import BYTES, RAGGED, TEXT, Variable, decode_text
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.codec.values import cell_sizes
from apex_replay_proto.monitor import advice, bins, health
from apex_replay_proto.monitor.history import POINTS, Change, History, Look
from apex_replay_proto.monitor.rates import WINDOW_S
from apex_replay_proto.monitor.report import Report, rates_by_shard, report_of
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_server.dashboard import pictures

TOP_ITEMS = 8
_LISTED_ACTORS = 512
_SHOWN_FIELDS = 10
_SHOWN_OBS_FIELDS = 4
_SHOWN_VALUES = 4
_SHOWN_CHARACTERS = 120
_SETTINGS = (
    "capacity",
    "min_size",
    "sampler",
    "alpha",
    "samples_per_insert",
    "ratio_tolerance",
    "max_disk_bytes",
)
_STATS = ("size", "episodes", "size_bytes", "cold_bytes", "mass", "disk_bytes", "disk_problem")


class View(NamedTuple):
    history: History
    report: Report
    findings: list[health.Finding]

    @classmethod
    def of(cls, history: History) -> "View":
        report = report_of(history)
        return cls(history, report, health.findings(history, report))


def of(views: Mapping[str, View], table: str, span_s: int, needs: advice.Needs) -> dict[str, Any]:
    history, report, findings = views[table]
    # One address leads a client to all the shards.
    first_steps = advice.first_steps(history.looks[0].address, table, history.settings, needs)
    report = dataclasses.replace(report, actors=report.actors[:_LISTED_ACTORS])
    points = [
        (at, change) for at, change in history.points[span_s] if at > history.looked_at - span_s
    ]
    return {
        "version": VERSION,
        "time_s": history.looked_at,
        "span_s": span_s,
        "step_s": span_s // POINTS,
        "table": table,
        "tables": [{"name": name, "level": view.findings[0].level} for name, view in views.items()],
        "settings": {name: getattr(history.settings, name) for name in _SETTINGS},
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "first_steps": first_steps if findings[0].title == health.NO_ITEMS else [],
        "report": dataclasses.asdict(report),
        "shards": [_shard(history, *each) for each in enumerate(rates_by_shard(history))],
        "bins": {"per_doubling": bins.PER_DOUBLING, "lowest": bins.LOWEST},
        "series": {
            "start_s": [at for at, _ in points],
            **{
                each.name: [round(getattr(change, each.name), 3) for _, change in points]
                for each in dataclasses.fields(Change)
            },
        },
    }


def _shard(history: History, index: int, rates: monitor_pb2.Rates | None) -> dict[str, Any]:
    address, shard, seen, problem = history.looks[index]
    now = sum((step.shards[index] for step in history.last(WINDOW_S)), Change())
    return {
        "address": address,
        "problem": problem,
        "max_bytes": seen.max_bytes,
        "resident_bytes": shard.resident_bytes,
        "kernels": shard.kernels,
        "inserted_per_s": rates and rates.inserted_per_s,
        "sampled_per_s": rates and rates.sampled_per_s,
        "cores": now.per_s(now.cpu_s),
        **{name: getattr(seen.stats, name) for name in _STATS},
    }


def top_items(looks: Sequence[Look]) -> list[dict[str, Any]]:
    found = [(item, look.seen) for look in looks for item in look.seen.top_items]
    found.sort(key=lambda pair: -pair[0].priority)
    return [_item(item, seen) for item, seen in found[:TOP_ITEMS]]


def _item(item: monitor_pb2.TopItem, seen: monitor_pb2.Observation) -> dict[str, Any]:
    fields, texts = (
        _decoded(item, Schema.from_proto(seen.schema)) if item.HasField("block") else ({}, {})
    )
    images = {name: frames for name in fields if (frames := pictures.frames_of(fields[name]))}
    shown = min(images, key=lambda name: not name.startswith("obs"), default=None)
    listed = [name for name, array in fields.items() if array.size and name not in images]
    listed = [*texts, *sorted(listed, key=lambda name: fields[name].size)]
    obs = [name for name in listed if name.startswith("obs")][:_SHOWN_OBS_FIELDS]
    listed = obs + [name for name in listed if name not in obs]
    return {
        "key": str(item.key),  # a JavaScript number would round it
        "shard": seen.stats.shard_index,
        "priority": item.priority,
        "age_s": item.age_s,
        "image_field": shown,
        "frames": [] if shown is None else [pictures.data_url(frame) for frame in images[shown]],
        "values": [
            (name, texts[name] if name in texts else _spelled(fields[name]))
            for name in listed[:_SHOWN_FIELDS]
        ],
    }


def _decoded(item: monitor_pb2.TopItem, schema: Schema) -> tuple[dict[str, Array], dict[str, str]]:
    """Its fixed fields, and what is shown of the variable ones."""
    columns = blocks.byte_columns(schema, 1)
    blocks.decode(schema, Block.from_proto(item.block), columns, np.zeros(1, np.int64))
    arrays, texts = {}, {}
    for field, column in zip(schema.fields, columns, strict=True):
        if field.variable:
            texts[field.name] = _spelled_values(field.variable, column.cells().reshape(-1))
        else:
            arrays[field.name] = typed_rows(column, field.dtype, field.shape)[0]
    return arrays, texts


def _spelled(array: Array) -> str:
    """Its first values, and how many there are if that is not all."""
    values = np.ravel(array)[:_SHOWN_VALUES].tolist()
    words = [f"{v:.3g}" if isinstance(v, float | complex) else str(v).lower() for v in values]
    return " ".join(words) + (f" … of {array.size:,}" if array.size > len(values) else "")


def _spelled_values(variable: Variable, cells: Array) -> str:
    """The lengths of ragged rows; or else the start of the first value that is not padding."""
    if variable.kind == RAGGED:
        lengths = _spelled(cell_sizes(cells) // variable.element_bytes)
        return f"length{'s' * (len(cells) > 1)} {lengths}"
    value = next(filter(None, cells), b"")
    if variable.kind == BYTES:
        text = f"{len(value):,} bytes"
    else:
        text = decode_text(value) if variable.kind == TEXT else repr(objects.unpack(value))
    text = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
    text = text.encode(errors="replace").decode()  # a browser cannot show half of a character
    return text + f" … of {len(cells):,}" * (len(cells) > 1)
