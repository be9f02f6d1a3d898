"""Findings for imported traces. Each says no more than a dump can show."""

import math
from typing import Any

from opdiff._findings import Cause, Finding, Side
from opdiff._import.gaps import Gap
from opdiff._judge.pairs import Pair
from opdiff._judge.wording import number
from opdiff._trace import Op


def _at(
    op: Op, cause: Cause, text: str, gap: Gap, side: Side = "candidate", **more: Any
) -> Finding:
    details = {"dumped": "statistics" if gap.statistics else "tensors", **more.pop("details", {})}
    first, stop, rest = text.partition(". ")
    message = " ".join(filter(None, (first + stop.strip(), gap.describe(), rest)))
    return Finding.at(op, side, cause, message, details=details, **more)


def _apart(gap: Gap) -> str:
    if gap.relative == math.inf:
        return "has a NaN or an infinity on one side only"
    if gap.statistics:
        return f"has statistics that are {number(gap.relative)} apart, relative to its size"
    return f"is {number(gap.relative)} apart in relative L2"


def _worst(gaps: list[Gap]) -> Gap:
    return max(gaps, key=lambda gap: gap.relative * gap.size if gap.size else gap.relative)


def jump(pair: Pair, outputs: list[Gap], allowed: float) -> Finding:
    op, gap = pair.candidate, _worst(outputs)
    if op.rng is not None:
        text = f"This op draws random numbers, and its output {_apart(gap)}."
        return _at(op, "random", text, gap, metrics=pair.metrics)
    text = (
        f"Its output {_apart(gap)}, where rounding and the difference in its inputs explain "
        f"about {number(allowed, 1)}. It cannot be replayed, so which side is wrong is unknown."
    )
    if gap.statistics:
        text += " If an earlier op only reordered elements, this is where that first shows."
    return _at(op, "tolerance", text, gap, metrics=pair.metrics)


def overflow(pair: Pair, outputs: list[Gap]) -> Finding:
    narrow = min(pair.sides, key=lambda entry: entry[1].output_values[0].dtype.itemsize)
    text = f"Both sides round correctly, yet its output {_apart(gap := _worst(outputs))}."
    details = {"how": "overflow"}
    return _at(narrow[1], "precision", text, gap, narrow[0], metrics=pair.metrics, details=details)


def differing_input(op: Op, gap: Gap, is_data: bool) -> Finding:
    """`is_data` where no op, dumped or not, can have made the tensor."""
    value = gap.values[1]
    name = f"`{value.label}`" if value.label else "An input"
    text = f"{name} ({value}) {_apart(gap)}, and no dumped op accounts for that."
    if is_data:
        return _at(op, "input", text, gap, details={"tensor": value.label or None})
    text += " It is a weight or data, or comes from an op that msProbe left out."
    return _at(op, "tolerance", text, gap)


def other_ops(side: Side, op: Op, gap: Gap) -> Finding:
    text = f"Only the {side} runs this op, and the result that the next op takes {_apart(gap)}."
    return _at(op, "structure", text, gap, side)


def past_tolerance(op: Op, gap: Gap, limits: tuple[float, float]) -> Finding:
    rtol, atol = limits
    text = f"Its output's statistics are outside rtol={number(rtol, 3)}, atol={number(atol, 3)}."
    return _at(op, "tolerance", text, gap, details={"rtol": rtol, "atol": atol})
