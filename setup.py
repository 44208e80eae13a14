"""Builds the C kernels. They are optional: with no compiler, their NumPy twins take over."""

import sys

from setuptools import Extension, setup

FRAMES = "core/apex_replay_core/codec/kernels"
TREE = "server/apex_replay_server/table/kernels"
STEPS = "client/apex_replay/_recording/kernels"
# MSVC knows `restrict` only when it is told the standard. The others would fuse a product and a
# sum on some processors, and then round otherwise than NumPy does.
FLAGS = ["/std:c11"] if sys.platform == "win32" else ["-O3", "-g0", "-ffp-contract=off"]


def kernels(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        depends=[
            f"{FRAMES}/buffers.h",
            f"{FRAMES}/frames.h",
            f"{FRAMES}/held.h",
            f"{FRAMES}/nstep.h",
            f"{STEPS}/steps.h",
            f"{STEPS}/add.h",
            f"{TREE}/items.h",
        ],
        include_dirs=[FRAMES],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=FLAGS,
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        kernels(
            "apex_replay_core.codec.kernels._native",
            [
                f"{FRAMES}/{part}.c"
                for part in ("module", "encode", "decode", "packed", "gather", "values")
            ],
        ),
        kernels(
            "apex_replay_server.table.kernels._native",
            [f"{TREE}/{part}.c" for part in ("tree", "items", "runs")],
        ),
        kernels(
            "apex_replay._recording.kernels._native",
            [f"{STEPS}/{part}.c" for part in ("module", "add", "arguments", "values")],
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
