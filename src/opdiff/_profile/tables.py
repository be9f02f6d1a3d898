"""Profiles as text. Two targets stand side by side, in neighbouring columns."""

from collections.abc import Callable, Sequence
from typing import Any

from opdiff._printable import printable
from opdiff._profile.results import Kernels, Memory, ModuleRow
from opdiff._report.text import aligned, counted, paragraph

_LONGEST_NAME = 72
_MOST_SHAPES = 2
Column = tuple[str, Callable[[Any], str]]


def _mib(size: int | None) -> str:
    if size is None:
        return "-"
    shown = f"{size / 2**20:.3f}"
    return "<0.001" if size and shown == "0.000" else shown


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def _shapes(shapes: list[list[int]]) -> str:
    shown = ["x".join(map(str, shape)) or "scalar" for shape in shapes[:_MOST_SHAPES]]
    more = [f"{len(shapes) - _MOST_SHAPES} more"] if len(shapes) > _MOST_SHAPES else []
    return ", ".join(shown + more) or "-"


def _passage(row: ModuleRow) -> str:
    return f"{_shapes(row.input_shapes)} -> {_shapes(row.output_shapes)}" if row.calls else ""


_MEMORY: list[Column] = [
    ("Parameters", lambda row: _mib(row.parameter_bytes)),
    ("Activations", lambda row: _mib(row.activation_bytes)),
    ("Peak", lambda row: _mib(row.peak_bytes)),
    ("Time", lambda row: _ms(row.forward_seconds)),
    ("Calls", lambda row: f"{row.calls:,}"),
]
_KERNELS: list[Column] = [
    ("Count", lambda row: f"{row.count:,}"),
    ("Time", lambda row: _ms(row.seconds)),
    ("In graphs", lambda row: f"{row.compiled_count:,}"),
]


def memory_table(sides: Sequence[Memory]) -> str:
    rows = [{row.module: row for row in side.modules} for side in sides]
    first = {path: side[path] for side in reversed(rows) for path in side}
    names = list(dict.fromkeys(path for side in rows for path in side))
    before = [["Module", "Type"], *([path or "(model)", first[path].type] for path in names)]
    after = ["Shapes", *(_passage(first[path]) for path in names)]
    lines = ["Memory in MiB, and forward time in ms", *_grid(before, _MEMORY, rows, names, after)]
    for number, side in enumerate(sides, 1):
        totals = side.totals
        peak = "" if totals.peak_bytes is None else f" Peak {_mib(totals.peak_bytes)}."
        text = (
            f"Parameters {_mib(totals.parameter_bytes)}. Activations "
            f"{_mib(totals.activation_bytes)}, of which {_mib(totals.unique_activation_bytes)} "
            f"unique.{peak}"
        )
        lines += _summary(side, number * (len(sides) > 1), text)
    return "\n".join(lines)


def kernel_table(sides: Sequence[Kernels]) -> str:
    rows = [{row.name: row for row in side.kernels} for side in sides]
    names = list(dict.fromkeys(name for side in rows for name in side))
    cut = (n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 3] + "..." for n in names)
    before = [["Kernel"], *([name] for name in cut)]
    lines = ["Kernels of one call, and their time in ms"]
    lines += _grid(before, _KERNELS, rows, names, [""] * len(before))
    for number, side in enumerate(sides, 1):
        totals = side.totals
        text = f"{counted(totals.count, 'kernel')} in {_ms(totals.seconds)} ms. "
        text += (
            f"In compiled graphs: {totals.compiled_count_share:.0%} of them, and "
            f"{totals.compiled_time_share:.0%} of the time."
            if totals.compiled_count
            else "None in compiled graphs."
        )
        text += f" Skipped: {sum(side.skipped.values()):,}." if side.skipped else ""
        text += f" Timeline: {side.chrome_trace}" if side.chrome_trace else ""
        lines += _summary(side, number * (len(sides) > 1), text)
    return "\n".join(lines)


def _summary(side: Memory | Kernels, number: int, text: str) -> list[str]:
    heading = printable(f"{number}: {side.target}" if number else side.target)
    return ["", heading, *(line for part in (text, *side.notes) for line in paragraph(part))]


def _grid(
    before: list[list[str]],
    columns: list[Column],
    sides: Sequence[dict[str, Any]],
    names: list[str],
    after: list[str],
) -> list[str]:
    """Text to the left and right, and between them each figure for each side."""
    grid = [aligned(cells) for cells in zip(*before, strict=True)]
    for title, show in columns:
        for number, side in enumerate(sides, 1):
            heading = title if len(sides) == 1 else f"{title} 1" if number == 1 else "2"
            cells = [show(side[name]) if name in side else "-" for name in names]
            grid.append(aligned([heading, *cells], right=True))
    return ["", *("  ".join(line).rstrip() for line in zip(*grid, after, strict=True))]
