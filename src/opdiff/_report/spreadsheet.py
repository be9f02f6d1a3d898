"""The table of ops as CSV, in a form that a spreadsheet shows and does not run."""

import csv
import functools
import io
import re
from collections.abc import Iterator, Sequence

import numpy as np

from opdiff._findings import SIDES, Finding, Side
from opdiff._report.parts import Part
from opdiff._report.rows import FIGURES, Rows, findings_of, tensor_text
from opdiff._trace.schema import NONE, Table

_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 in a local code page
# Where a list separator is the semicolon, a cell can also begin after one.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])""")
_BATCH = 10_000
_HEADER = (
    "rank", "step", "phase", "reference_index", "reference_op", "candidate_index", "candidate_op",
    "module", "source", "code", "reference_output", "candidate_output", "status", "cause", *FIGURES,
)  # fmt: skip


def inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", text)


def csv_text(parts: Sequence[Part], findings: Sequence[Finding]) -> Iterator[str]:
    yield _BYTE_ORDER_MARK + ",".join(_HEADER) + "\r\n"
    for part in parts:
        rows = Rows(part.outlined(), findings_of(part, findings))
        texts, numbers = _text_columns(rows), _number_columns(rows)
        cells = np.array([inert(text) for text in rows.texts.numbers], object)
        for start in range(0, len(rows), _BATCH):
            batch = slice(start, start + _BATCH)
            columns = {name: cells[column[batch]] for name, column in texts.items()}
            columns |= {name: _spelled(name, column[batch]) for name, column in numbers.items()}
            file = io.StringIO()
            csv.writer(file).writerows(zip(*(columns[name] for name in _HEADER), strict=True))
            yield file.getvalue()


def _spelled(name: str, numbers: Table) -> Table:
    is_count = name not in FIGURES or name.endswith(("_nans", "_infinities"))
    is_known = numbers >= 0 if is_count else ~np.isnan(numbers)
    form = "%d" if is_count else "%.15g" if name == "cosine" else "%.6g"
    cells = np.full(len(numbers), "", object)
    cells[is_known] = [form % number for number in numbers[is_known].tolist()]
    return cells


def _number_columns(rows: Rows) -> dict[str, Table]:
    return {
        "rank": np.full(len(rows), NONE if rows.part.rank is None else rows.part.rank),
        "step": rows.either(lambda side: rows.ops(side, "step")),
        **{f"{side}_index": rows.indices[side] for side in SIDES},
        **rows.figures,
    }


def _text_columns(rows: Rows) -> dict[str, Table]:
    columns = {
        "phase": rows.phases(),
        "module": rows.either(lambda side: rows.strings(side, "module")),
        "source": rows.either(functools.partial(_sources, rows, "{0}")),
        "code": rows.either(functools.partial(_sources, rows, "{0.code}")),
        "status": rows.status,
        "cause": rows.cause,
    }
    nothing = np.zeros(len(rows), np.int32)
    for side in SIDES:
        columns[f"{side}_op"] = rows.strings(side, "name") if side in rows.sides else nothing
        columns[f"{side}_output"] = _first_outputs(rows, side) if side in rows.sides else nothing
    return columns


def _sources(rows: Rows, form: str, side: Side) -> Table:
    def spell(site: int) -> str:
        return form.format(frame) if (frame := rows.outline(side).source(site)) else ""

    return rows.texts.column(rows.ops(side, "site"), spell)


def _first_outputs(rows: Rows, side: Side) -> Table:
    outline, has_output = rows.outline(side), rows.ops(side, "outputs") > 0
    firsts = (rows.ops(side, "operands") + rows.ops(side, "inputs"))[has_output]
    layouts = np.full(len(rows), NONE)
    layouts[has_output] = outline.tables["values"]["layout"][outline.tables["operands"][firsts]]
    return rows.texts.column(layouts, functools.partial(tensor_text, outline))
