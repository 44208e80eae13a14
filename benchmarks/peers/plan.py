"""What is compared with what."""

import contextlib
import json
from ctypes.util import find_library
from typing import Any, NamedTuple

from . import dreamer, single_rows
from .case import LOOP_BATCH_SIZES

OURS, BASELINE = "apex-replay", "reverb"
# Peers in process keep every Atari item raw, at 49 kB.
ITEMS = {"tiny": 100_000, "vector": 100_000, "atari": 50_000}
TITLES = {
    "learner": "Learner loop",
    "actor": "One actor, one environment",
    "actor64": "One actor, 64 environments",
}
# The cases that run, and for each the least ratio to Reverb that this project aims for.
TARGETS = {
    "learner": {"tiny": 15, "vector": 3, "atari": 4},
    "actor": {"tiny": 4, "vector": 3, "atari": 1.5},
    "actor64": {"tiny": 30},
}


class Timed(NamedTuple):
    """A case whose figure is the time of one step, as a multiple of the baseline's."""

    title: str
    baseline: str
    items: dict[str, int]  # by workload
    limits: dict[str, float]  # by system: the most that this project accepts
    # Systems that are compared with another than the baseline: each with that one, and its limit.
    others: tuple[tuple[str, str, float], ...] = ()


LOCAL = f"{OURS}-local"
ITEM_TABLE, STEP_TABLE = f"{OURS}-items", f"{OURS}-steps"
_GROWTH = ("growth_n_step", "growth_sequence", "growth_hindsight")
_SHAPES = ("extras", "nest", "same_step")
_LEAVING = {
    "evict": "An insert of 512, with eviction by priority",
    "heap": "A batch from a heap",
    "uses": "A batch and its update, with max_uses=2",
}
_CHOOSING = (*_LEAVING, "where", "epoch")
_FILTERS = ("scattered", "sparse")
_MILLION = {"tiny": 1_000_000}
_SMALL = {"small": 50_000}
_ROBOT_CAMERA = {"camera": 3000}  # these cases make larger frames than that tape has
_DREAMER = {"game": 20_000}


def _over_plain(limit: float) -> tuple[tuple[str, str, float], ...]:
    return tuple((name, f"{name}-plain", limit) for name in (OURS, LOCAL))


_GROWN = ((f"{OURS}-10x", OURS, 1.5), (f"{LOCAL}-10x", LOCAL, 1.5))
_PARAMS = {
    f"{OURS}-params": {},
    f"{OURS}-params-stored": {"stored": True},
    f"{OURS}-params-grpc": {"grpc": True},
    f"{LOCAL}-params": {"local": True},
    f"{LOCAL}-params-stored": {"local": True, "stored": True},
}
TIMED = {
    "params": Timed(
        "Publishing and fetching 300 MB of bfloat16",
        "torch-file",
        {"tokens": 1},
        dict.fromkeys(_PARAMS, 1.5),
    ),
    "loop": Timed(
        "Add, draw and update", "cpprb", dict.fromkeys(LOOP_BATCH_SIZES, 50_000), {LOCAL: 1}
    ),
    "shapes": Timed(
        "One step", f"{OURS}-flat", {"tiny": 100_000}, {f"{OURS}-{shape}": 2 for shape in _SHAPES}
    ),
    "robots": Timed(
        "One step of 4,096 environments", "sb3", {"robot": 1 << 20}, {OURS: 3, LOCAL: 2}
    ),
    "extend": Timed(
        "128 steps of 1,024 environments", "sb3-rollouts", {"robot": 1 << 20}, {LOCAL: 1.5}
    ),
    "steps": Timed("One step of an actor", ITEM_TABLE, ITEMS, {STEP_TABLE: 1}),
    "n_step": Timed("A batch of 3-step items", ITEM_TABLE, ITEMS, {STEP_TABLE: 1.66}),
    "slices": Timed(
        "16 sequences of 64 steps",
        "torchrl",
        {"vector": 100_000, "game": 50_000, "camera": 50_000},
        {LOCAL: 1},
    ),
    "rollouts": Timed("A batch of 64 rollouts", BASELINE, {"tokens": 4000}, {OURS: 0.2}),
    "hindsight": Timed("A batch with hindsight", "sb3", {"goals": 100_000}, {LOCAL: 0.5}),
    **{
        case: Timed(
            f"A batch as a table grows, {case.removeprefix('growth_')}",
            f"{LOCAL}-small",
            {"goals": 100_000},
            {f"{LOCAL}-10x-steps": 1.5, f"{LOCAL}-10x-episodes": 1.5},
        )
        for case in _GROWTH
    },
    "row": Timed("Adding a row of Dreamer's, from 1 stream", "embodied", _DREAMER, {LOCAL: 2}),
    "rows": Timed("Adding a row of Dreamer's, from 16 streams", "embodied", _DREAMER, {LOCAL: 1}),
    "write_back": Timed("Dreamer's draw and its write-back", "embodied", _DREAMER, {LOCAL: 1}),
    "write_wait": Timed("The wait in those, around 100 ms of training", "embodied", _DREAMER, {}),
    "dreamer_loop": Timed("32 rows, a draw and its write-back", "embodied", _DREAMER, {LOCAL: 1}),
    "insert": Timed("`Client.insert` of one row", "cpprb-rows", _SMALL, {LOCAL: 3}),
    "update": Timed("`Client.update` of 256", "cpprb-rows", _SMALL, {LOCAL: 1}),
    "insert_loop": Timed("Insert, draw and update, by a `Client`", "cpprb-rows", _SMALL, {}),
    "floats": Timed(
        "Adding a 224 x 224 x 3 frame, as float32 over as uint8",
        f"{LOCAL}-camera",
        _ROBOT_CAMERA,
        {f"{LOCAL}-floats": 3},
    ),
    "pairs": Timed(
        "256 pairs of such frames", "numpy-camera", _ROBOT_CAMERA, {f"{LOCAL}-camera": 1.2}
    ),
    "longest_add": Timed(
        "The longest add of such a frame, at 30 steps a second", "numpy-camera", _ROBOT_CAMERA, {}
    ),
    "chunks": Timed("256 action chunks", "numpy", {"game": 50_000, "camera": 50_000}, {LOCAL: 2}),
    **{
        case: Timed(
            title, f"{BASELINE}-choosing", _MILLION, {OURS: 0.2}, (*_over_plain(2), *_GROWN)
        )
        for case, title in _LEAVING.items()
    },
    "where": Timed(
        "A batch and its update, with a moving `where`",
        f"{OURS}-plain",
        _MILLION,
        {OURS: 2} | {f"{OURS}-{kind}": 2 for kind in _FILTERS},
        ((OURS, f"{OURS}-on-demand", 2), _over_plain(2)[1], *_GROWN),
    ),
    "epoch": Timed(
        "A batch of an epoch",
        f"{OURS}-plain",
        _MILLION,
        {OURS: 1.5},
        (_over_plain(1.5)[1], *_GROWN),
    ),
}
# For each case, the items in the table of each workload.
CASES = {case: {name: ITEMS[name] for name in targets} for case, targets in TARGETS.items()}
CASES |= {case: timed.items for case, timed in TIMED.items()}
WORKLOADS = list({workload: None for items in CASES.values() for workload in items})


class System(NamedTuple):
    kind: str  # "ours", "peer" or "floor"
    module: str  # in systems/
    cases: tuple[str, ...] = tuple(TITLES)
    venv: str | None = None  # None is this project's own
    options: dict[str, Any] | None = None
    environment: dict[str, str] | None = None


# glibc otherwise gives large buffers back, and every batch pays for page faults.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# Peers are faster still on tcmalloc. apex-replay does not get it, since it runs on its defaults.
_TCMALLOC = find_library("tcmalloc_minimal")
_FOR_PEERS = {"LD_PRELOAD": _TCMALLOC} if _TCMALLOC else _KEEP_MEMORY
_LEARNER = ("learner",)

# Another route is another line of the kind "ours", with options for the Learner or with variables.
SYSTEMS = {
    OURS: System("ours", "ours", (*TITLES, "robots", "rollouts", "write_wait", *_CHOOSING)),
    LOCAL: System(
        "ours",
        "ours",
        (
            "loop",
            "robots",
            "extend",
            "slices",
            "hindsight",
            "row",
            "rows",
            "write_back",
            "dreamer_loop",
            *single_rows.CASE_NAMES,
            "chunks",
            *_CHOOSING,
        ),
        options={"local": True},
    ),
    **{
        f"{name}-{kind}": System("ours", "ours", _CHOOSING, options={"local": name == LOCAL} | own)
        for name in (OURS, LOCAL)
        for kind, own in {"plain": {"plain": True}, "10x": {"times": 10}}.items()
    },
    f"{OURS}-kept": System("ours", "ours", ("write_wait",), options={"kept": True}),
    f"{OURS}-on-demand": System("ours", "ours", ("where",), options={"plain": True, "prefetch": 0}),
    **{
        f"{OURS}-{kind}": System("ours", "ours", ("where",), options={kind: True})
        for kind in _FILTERS
    },
    ITEM_TABLE: System("ours", "ours", ("steps", "n_step")),
    STEP_TABLE: System("ours", "ours", ("steps", "n_step"), options={"steps": True}),
    f"{LOCAL}-small": System("ours", "ours", _GROWTH),
    f"{LOCAL}-10x-steps": System("ours", "ours", _GROWTH, options={"steps": 10}),
    f"{LOCAL}-10x-episodes": System("ours", "ours", _GROWTH, options={"episodes": 10}),
    **{
        f"{OURS}-{shape}": System("ours", "ours", ("shapes",), options={"shape": shape})
        for shape in ("flat", *_SHAPES)
    },
    f"{OURS}-grpc": System(
        "ours", "ours", ("learner", "robots", "rollouts"), options={"shared_memory": False}
    ),
    BASELINE: System("peer", "reverb", (*TITLES, "rollouts"), "reverb", environment=_FOR_PEERS),
    f"{BASELINE}-choosing": System(
        "peer", "reverb_choosing", tuple(_LEAVING), "reverb", None, _FOR_PEERS
    ),
    "embodied": System("peer", "embodied", dreamer.CASE_NAMES, "embodied", environment=_FOR_PEERS),
    f"{OURS}-camera": System("ours", "ours_cameras", ("pairs", "longest_add")),
    f"{LOCAL}-camera": System(
        "ours", "ours_cameras", ("floats", "pairs", "longest_add"), options={"local": True}
    ),
    f"{LOCAL}-floats": System(
        "ours", "ours_cameras", ("floats", "longest_add"), options={"local": True, "floats": True}
    ),
    "numpy-camera": System(
        "peer", "numpy_cameras", ("pairs", "longest_add"), environment=_FOR_PEERS
    ),
    "numpy": System("peer", "numpy_gather", ("chunks",), environment=_FOR_PEERS),
    "cpprb": System("peer", "cpprb", ("learner", "loop"), "cpprb", environment=_FOR_PEERS),
    "cpprb-packed": System("peer", "cpprb", ("loop",), "cpprb", {"packed": True}, _FOR_PEERS),
    "cpprb-rows": System(
        "peer", "cpprb_single_rows", single_rows.CASE_NAMES, "cpprb", environment=_FOR_PEERS
    ),
    "sb3": System("peer", "sb3", ("robots", "hindsight"), "sb3", environment=_FOR_PEERS),
    "sb3-rollouts": System("peer", "sb3_simulators", ("extend",), "sb3", environment=_FOR_PEERS),
    "torchrl": System("peer", "torchrl", ("learner", "slices"), "torchrl", environment=_FOR_PEERS),
    "torchrl-uniform": System(
        "peer", "torchrl", ("slices",), "torchrl", {"uniform": True}, _FOR_PEERS
    ),
    **{name: System("ours", "ours_params", ("params",), options=o) for name, o in _PARAMS.items()},
    "torch-file": System("peer", "torch_file", ("params",), "sb3", environment=_FOR_PEERS),
    "bare-grpcio": System("floor", "bare_grpcio", environment=_KEEP_MEMORY),
    "memory-write": System("floor", "memory_write", _LEARNER),
}


def system(name: str) -> System:
    """`reverb:workers=1,in_flight=512` is Reverb with two settings changed.

    A setting in capitals is an environment variable. `apex-replay@628cb53` is that commit's.
    """
    base, _, changes = name.partition(":")
    base, _, commit = base.partition("@")
    found = SYSTEMS[base]
    if commit:
        cases = tuple(case for case in found.cases if case in TITLES)
        found = found._replace(kind="peer", module="ours_served", cases=cases, venv=f"at-{commit}")
    options, environment = dict(found.options or {}), dict(found.environment or {})
    for change in filter(None, changes.split(",")):
        key, value = change.split("=", 1)
        if key.isupper():
            environment[key] = value
            continue
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        options[key] = value
    return found._replace(options=options, environment=environment)
