"""What the page shows of each finding."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opdiff._check.replay import plain_torch
from opdiff._errors import OpdiffError
from opdiff._findings import Finding, Place, Side
from opdiff._ops.numbers import dtype_name
from opdiff._printable import printable
from opdiff._report.page.evidence import evidence_for
from opdiff._report.page.histogram import Histogram, histogram
from opdiff._report.parts import Part
from opdiff._report.sentences import Context, places
from opdiff._trace import Frame, Trace
from opdiff._trace.schema import Table

_PICTURES = 50  # each may need a replay


class Excerpt(NamedTuple):
    frame: Frame
    lines: Sequence[tuple[int, str]]


class Figure(NamedTuple):
    caption: str
    tensor: str
    heat: Mapping[str, Any]
    histogram: Histogram


@dataclass(slots=True)
class Card:
    """`part` and `row` lead to its op in the table. `figure` may be why there is none."""

    finding: Finding
    number: int
    part: int | None = None
    row: int = 0
    partner: int | None = None  # the other side's op in that row
    stack: Sequence[Frame] = ()
    excerpts: Sequence[Excerpt] = ()
    places: Sequence[tuple[str, Place, Sequence[Excerpt]]] = ()  # its counterpart and its origin
    figure: Figure | str = "its trace could not be read when this page was written"


def fill(cards: Sequence[Card], part: Part, context: Context) -> None:
    """With what the part's traces hold about these findings."""
    known = {side: outline.excerpts() for side, outline in part.outlines.items()}
    with part.reopened(context.traces if part.rank is None else {}) as traces, plain_torch():
        for card in cards:
            finding = card.finding
            outline = part.outlines[finding.side]
            card.stack = outline.stack(int(outline.tables["ops"]["site"][finding.index]))
            card.excerpts = list(excerpts(finding, known[finding.side]))
            card.places = [
                (title, place, list(excerpts(place, known.get(place.side, {}))))
                for title, place in places(finding)
            ]
            card.figure = f"only the first {_PICTURES} findings get one"
            if card.number < _PICTURES:
                card.figure = _figure(finding, traces, card.partner, context)


def excerpts(
    finding: Finding | Place, known: Mapping[tuple[str, int], tuple[int, list[str]]]
) -> Iterator[Excerpt]:
    """A golden or an older trace has only the line itself."""
    for frame in filter(None, (finding.source, finding.user_source)):
        first, lines = known.get((frame.file, frame.line), (frame.line, [frame.code]))
        start, end = (_last_near(lines, frame.line - first, way) for way in (-1, 1))
        kept = textwrap.dedent("\n".join(map(printable, lines[start : end + 1]))).split("\n")
        yield Excerpt(frame, list(enumerate(kept, first + start)))


def _last_near(lines: Sequence[str], at: int, way: int) -> int:
    """The furthest line with text in that direction. Two blank lines end a definition."""
    near = (to for to in (at + way, at + 2 * way) if 0 <= to < len(lines) and lines[to])
    return at if (to := next(near, None)) is None else _last_near(lines, to, way)


def _figure(
    finding: Finding, traces: Mapping[Side, Trace], partner: int | None, context: Context
) -> Figure | str:
    try:
        evidence = evidence_for(finding, traces, partner, context.on)
    except OpdiffError as error:
        return str(error).rstrip(".")
    if isinstance(evidence, str):
        return evidence
    picture = evidence.picture
    heat = {
        "shape": picture.shape,
        "width": picture.grid.shape[1],
        "grid": _cells(picture.grid),
        "axes": {dim: _cells(strip) for dim, strip in picture.axes.items()},
        "worst": picture.worst,
        "off": _cells(np.array(picture.worst_error))[0],
    }
    tensor = f"{dtype_name(evidence.dtype)}{list(picture.shape)}"
    return Figure(evidence.caption, tensor, heat, histogram(picture, evidence.allowed))


def _cells(errors: Table) -> list[float]:
    """JSON has no infinity, so -1 stands for it."""
    return [
        -1 if error == math.inf else float(f"{min(error, 1e308):.2g}") or 0
        for error in errors.ravel().tolist()
    ]
