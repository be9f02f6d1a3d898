"""What a trace may declare. A small file must not be able to ask for much memory or time.

docs/format.md states each of these. The checks of tables are vectorised, and the others lazy.
"""

import json
import math
from typing import Any

import numpy as np

from opdiff._trace.model import Layout, span
from opdiff._trace.schema import NONE, RECIPE, Table, Tables

MOST_ROWS = (1 << 31) - 1  # of any table but the bytes of `text`
MOST_INFLATION = 100
LONGEST_NAME = 1 << 16
LONGEST_STRING = 1 << 28
DEEPEST_JSON = 100
DEEPEST_STACK = 1024  # frames beyond are left out
MOST_DIMENSIONS = 64
MOST_DIMENSIONS_UNSTORED = 1024
MOST_ELEMENTS = 1 << 40
# An expansion costs no bytes in the file, yet judging it takes memory for every element.
FREE_EXPANSION = 1 << 24
FREE_EXPANSION_IN_SKETCHES = 1 << 26  # which are not replayed, and store no large tensor
FREE_EXPANSION_OF_A_RESULT = 1 << 20  # what an op wrote does not overlap, and twins copy it
MOST_EXPANSION = 256

_NAMES = {
    "ops": ("name", "overload", "root", "module"),
    "values": ("label",),
    "frames": ("file", "function", "code"),
    "results": ("name", "root"),
    "notes": ("topic",),
}


class PastLimit(ValueError):
    """Says what the trace declares, and the limit."""


def check_rows(name: str, count: int) -> None:
    """Before the table is read."""
    if count > MOST_ROWS and name != "text":
        raise PastLimit(f"/{name} has {count:,} rows, and may have {MOST_ROWS:,}")


def check_tables(tables: Tables, heap_size: int) -> None:
    """Their references are in range. Rows must not share bytes, or few could stand for many."""
    _check_strings(tables)
    _check_buffers(tables["buffers"], heap_size)
    ops = tables["ops"]
    if ops["inputs"].sum(dtype="f8") + ops["outputs"].sum(dtype="f8") > len(tables["operands"]):
        raise ValueError("its ops share their rows of /operands")


def _check_strings(tables: Tables) -> None:
    lengths = np.diff(tables["strings"], prepend=0)
    if lengths.min(initial=0) < 0:
        raise ValueError("its strings overlap")
    if (longest := int(lengths.max(initial=0))) > LONGEST_STRING:
        raise PastLimit(f"a string has {longest:,} bytes, and may have {LONGEST_STRING:,}")
    is_long = lengths > LONGEST_NAME
    for table, columns in _NAMES.items() if longest > LONGEST_NAME else ():
        for column in columns:
            if is_long[tables[table][column]].any():
                raise PastLimit(f"a {column} in /{table} has more than {LONGEST_NAME:,} bytes")


def _check_buffers(buffers: Table, heap_size: int) -> None:
    if np.any(buffers["start"] + buffers["stored"] > heap_size):
        raise ValueError("a tensor lies past the end of the file")
    if buffers["stored"].sum(dtype="f8") > heap_size:
        raise ValueError("its buffers overlap")
    is_stored, is_whole = buffers["stored"] > 0, buffers["base"] == NONE
    sizes = np.zeros(buffers["id"].max(initial=0) + 1, "i8")
    sizes[buffers["id"]] = np.where(is_stored, buffers["size"], 0)
    is_made = buffers["base"] == RECIPE
    if np.any(is_made & (buffers["size"] > largest_recipe(int(buffers["stored"].max(initial=0))))):
        raise PastLimit("a recipe makes a buffer that is larger than any that is stored")
    held = np.where(is_whole, buffers["stored"], sizes[buffers["base"].clip(0)])
    if np.any(is_stored & ~is_made & (buffers["size"] != held)):
        raise ValueError("a buffer's size is not that of its bytes")


def largest_recipe(largest_stored: int) -> int:
    """In bytes, of what it makes."""
    return max(FREE_EXPANSION, largest_stored)


def largest_expansion(tables: Tables, *, is_written: bool) -> int:
    """The gradient of a sum is one number, expanded to the size of some tensor that is stored."""
    free = FREE_EXPANSION_OF_A_RESULT if is_written else FREE_EXPANSION
    free = FREE_EXPANSION_IN_SKETCHES if "sketches" in tables else free
    buffers = tables["buffers"]
    return max(free, int(buffers["size"][buffers["stored"] > 0].max(initial=0)))


def is_overexpanded(layout: Layout, largest: int, *, is_written: bool) -> bool:
    count, most = math.prod(layout.shape), 1 if is_written else MOST_EXPANSION
    return count > largest and count > most * span(layout.shape, layout.strides)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a number in JSON")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def parse_json(text: str) -> Any:
    """Strict JSON, shallow enough for any recursion over it."""
    data = _decode(text)
    if text.count("[") + text.count("{") > DEEPEST_JSON:
        level = [data]
        for _ in range(DEEPEST_JSON):
            groups = (i.values() if isinstance(i, dict) else i for i in level)
            level = [item for group in groups for item in group if isinstance(item, list | dict)]
        if level:
            raise PastLimit(f"its JSON is nested more than {DEEPEST_JSON} deep")
    return data
