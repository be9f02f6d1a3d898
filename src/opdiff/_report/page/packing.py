"""The table of ops as one compressed block, which `assets/data.js` unpacks into typed arrays."""

import base64
import functools
import json
import struct
import zlib
from typing import Any

import numpy as np

from opdiff._findings import Side
from opdiff._report.rows import Rows, tensor_text
from opdiff._trace.arguments import decode, positions
from opdiff._trace.outline import Outline
from opdiff._trace.schema import Table

_UNSEEN_DIGITS = np.uint64((1 << 32) - 1)  # the rest hold six digits, and compress far better
_ANY_SLOT = 1 << 31


def packed(rows: Rows, repeats: Table, compiled: Table) -> str:
    """The length of a JSON header, that header, and then each column, one byte plane at a time."""
    columns = {
        "status": rows.status,
        "cause": rows.cause,
        "repeats": repeats,
        "phase": rows.phases(),
        "step": rows.either(lambda side: rows.ops(side, "step")),
        "root": rows.either(lambda side: rows.strings(side, "root")),
        "module": rows.either(lambda side: rows.strings(side, "module")),
    }
    for side in rows.sides:
        columns |= {f"{side}.{name}": column for name, column in _of_side(rows, side).items()}
    columns = {name: column.astype("<i4") for name, column in columns.items()}
    figures = rows.figures | {"cosine": 1 - rows.figures["cosine"], "compiled": compiled}
    columns |= {name: _shortened(name, column) for name, column in figures.items()}
    planes = {name: _planes(column) for name, column in columns.items()}
    header = {
        "sides": rows.sides,
        "texts": list(rows.texts.numbers),
        "columns": [(name, c.itemsize, len(c), len(planes[name])) for name, c in columns.items()],
    }
    encoded = json.dumps(header).encode()
    whole = b"".join(
        [struct.pack("<I", len(encoded)), encoded, *map(np.ndarray.tobytes, planes.values())]
    )
    return base64.b64encode(zlib.compress(whole, 4)).decode()


def _planes(column: Table) -> Table:
    planes = column.view(np.uint8).reshape(-1, column.itemsize).T
    return planes[int(planes.any(1).argmax()) :]


def _shortened(name: str, figures: Table) -> Table:
    exact = np.ascontiguousarray(figures, "<f8")
    if name.endswith(("_nans", "_infinities", "share_off")):
        return exact
    rounded = (exact.view("<u8") + _UNSEEN_DIGITS // np.uint64(2)) & ~_UNSEEN_DIGITS
    return np.where(np.isfinite(exact), rounded.view("<f8"), exact)


def _of_side(rows: Rows, side: Side) -> dict[str, Table]:
    outline, texts = rows.outline(side), rows.texts
    frames, stacks = outline.tables["frames"], outline.tables["stacks"]
    arguments = functools.partial(_arguments, outline)
    return {
        "index": rows.indices[side],
        **{name: rows.strings(side, name) for name in ("name", "overload")},
        **{name: rows.ops(side, name) for name in ("site", "forward", "inputs", "outputs")},
        "arguments": texts.column(rows.ops(side, "arguments"), arguments),
        **_operands(rows, side),
        **{name: stacks[name] for name in ("caller", "frame")},
        **{name: frames[name] for name in ("line", "role")},
        **{n: texts.column(frames[n], outline.string) for n in ("file", "function", "code")},
    }


def _operands(rows: Rows, side: Side) -> dict[str, Table]:
    """Each row's inputs and then its outputs, end to end."""
    outline = rows.outline(side)
    counts = (rows.ops(side, "inputs") + rows.ops(side, "outputs")).clip(0)
    shifts = rows.ops(side, "operands") - (np.cumsum(counts) - counts)
    serials = outline.tables["operands"][np.repeat(shifts, counts) + np.arange(counts.sum())]
    values = outline.tables["values"]
    return {
        "tensor": rows.texts.column(
            values["layout"][serials], functools.partial(tensor_text, outline)
        ),
        "label": rows.texts.column(values["label"][serials], outline.string),
        "writer": values["writer"][serials],
    }


def _arguments(outline: Outline, number: int) -> str:
    data: Any = outline.data(number)
    try:
        decoded = {name: decode(item, _ANY_SLOT) for name, item in data.items()}
        scalars = ((name, item) for name, item in decoded.items() if not positions(item))
        return ", ".join(f"{name}={item!r}" for name, item in scalars if item is not None)
    except (AttributeError, ValueError, RecursionError):  # of an op that the judge never read
        return "(damaged)"
