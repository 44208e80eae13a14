"""Builds the C kernels. They are optional: with no compiler, their NumPy twins take over."""

import sys

from setuptools import Extension, setup

FRAMES = "proto/apex_replay_proto/codec/kernels"
TREE = "server/apex_replay_server/memory/kernels"
# MSVC knows `restrict` only when it is told the standard.
FLAGS = ["/std:c11"] if sys.platform == "win32" else ["-O3", "-g0"]


def kernels(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        depends=[f"{FRAMES}/buffers.h", f"{FRAMES}/frames.h"],
        include_dirs=[FRAMES],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=FLAGS,
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        kernels(
            "apex_replay_proto.codec.kernels._native",
            [f"{FRAMES}/{part}.c" for part in ("module", "encode", "decode", "gather")],
        ),
        kernels("apex_replay_server.memory.kernels._native", [f"{TREE}/tree.c"]),
        kernels("apex_replay._trajectory._native", ["client/apex_replay/_trajectory/fast_path.c"]),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
