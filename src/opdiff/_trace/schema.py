"""The tables of a trace. `docs/format.md` describes every column."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

FORMAT_NAME = b"opdiff-trace"
# A full trace needs nothing that format 2 added, and stays readable by earlier releases.
VERSION_OF_LEVEL = {"full": 1, "sketch": 2}
FORMAT_VERSION = VERSION_WITH_RECIPES = 3
HEAP_START = 4096

Table = npt.NDArray[Any]
Tables = dict[str, Table]
Bytes = npt.NDArray[np.uint8]

NONE = -1
RECIPE = -2  # as a buffer's base
KINDS = ("op", "opaque", "collective", "compiled")
PHASES = ("forward", "backward", "optimizer")
ROLES = ("user", "package", "library")
STATES = ("initialised", "uninitialised", "partly uninitialised")
INITIALISED, UNINITIALISED, PARTLY_UNINITIALISED = range(3)
RAISED, DREW_RANDOM = 1, 2
# Ends the label of outside data that ops may have computed without being recorded.
FROM_FILTERED_OPS = " (after ops that were filtered out)"
OPAQUE_WRITE = "opdiff.opaque_write"
LAUNCH = "triton."  # begins the name of a kernel's launch
ALIAS = "opdiff.alias"  # links a packed tensor and another that shares its memory
LEAF = "leaf"  # the topic of a note that says whose gradient a result is
CHANGED_OUTSIDE = "changed outside the dispatcher"  # why an input is skipped


def _columns(**types: str) -> np.dtype[Any]:
    return np.dtype([(name, "<" + code) for name, code in types.items()])


TABLES: dict[str, np.dtype[Any]] = {
    "text": np.dtype("u1"),
    "strings": np.dtype("<i8"),
    "frames": _columns(file="i4", function="i4", code="i4", line="i4", role="u1"),
    "stacks": _columns(caller="i4", frame="i4"),
    "buffers": _columns(
        id="i8", size="i8", base="i8", start="i8", stored="i8", hash_high="u8", hash_low="u8"
    ),
    "values": _columns(
        layout="i4",
        offset="i8",
        buffer="i8",
        storage="i8",
        writer="i8",
        producer="i8",
        label="i4",
        state="u1",
    ),
    "operands": np.dtype("<i8"),
    "ops": _columns(
        name="i4",
        overload="i4",
        kind="u1",
        flags="u1",
        thread="i4",
        step="i4",
        phase="u1",
        root="i4",
        module="i4",
        site="i4",
        stack="i4",
        forward="i8",
        parent="i8",
        arguments="i4",
        outcome="i4",
        operands="i8",
        inputs="i4",
        outputs="i4",
        rng="u8",
    ),
    "results": _columns(name="i4", root="i4", value="i8", after="i8", thread="i4"),
    "notes": _columns(topic="i4", content="i4"),
}
SKETCH_TABLES: dict[str, np.dtype[Any]] = {
    "projections": np.dtype("<u4"),
    "sketches": _columns(
        value="i8",
        start="i8",
        words="u1",
        hashed_by="u1",
        digest="u8",
        nans="i8",
        infinities="i8",
        masks="i8",
        pattern="u8",
    ),
}


def tables_of(version: int) -> dict[str, np.dtype[Any]]:
    return TABLES | SKETCH_TABLES if version >= 2 else TABLES


_STRUCT_CODES = {"u1": "B", "i4": "i", "i8": "q", "u8": "Q"}


def packer(table: str) -> Callable[..., bytes]:
    """Makes the bytes of one row from its columns."""
    dtype = tables_of(FORMAT_VERSION)[table]
    columns = [dtype[name] for name in dtype.names] if dtype.names else [dtype]
    return struct.Struct("<" + "".join(_STRUCT_CODES[c.str[1:]] for c in columns)).pack


IMPORTED_FROM, FIRST_STEP = "imported from", "first dumped step"  # keys of the environment
COTANGENT = "cotangent"  # another: how `--backward` weighted the outputs
BESIDE_NAMES = "results beside the named ones"  # another: "gradients" or "all"


# An op that lacks a tensor has one more argument: the statistics of its inputs, then its outputs.
STATISTICS = "dumped statistics"


ONLY_STATISTICS = "only statistics were dumped"


FOLLOWED = "opdiff.followed"
