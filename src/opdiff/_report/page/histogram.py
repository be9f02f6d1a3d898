"""Lays out a histogram of errors. Both axes are logarithmic, so one wrong element still shows."""

import math
from typing import NamedTuple

from opdiff._findings.wording import number
from opdiff._report.page.pictures import Bar, Picture
from opdiff._report.text import counted

_LEFT, _RIGHT, _TOP, _BOTTOM = 84.0, 336.0, 20.0, 150.0
_EQUAL_AT, _NON_FINITE_AT, _ASIDE = 48.0, 358.0, 18.0
_TICKS = 6


class Column(NamedTuple):
    x: float
    width: float
    y: float
    kind: str
    title: str


class Histogram(NamedTuple):
    """In the units of the template's `viewBox`. Ticks are places with their labels."""

    columns: list[Column]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    allowed: float | None
    summary: str


def histogram(picture: Picture, allowed: float) -> Histogram:
    bars = picture.bars()
    most = max(picture.equal, picture.non_finite, *(bar.count for bar in bars))
    decades = max(math.ceil(math.log10(most)), 1)

    def height(count: int) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (math.log10(count) + 0.4) / (decades + 0.4)

    columns, x_ticks, mark = [], [(_EQUAL_AT, "0"), (_NON_FINITE_AT, "NaN, ∞")], None
    for (x, label), kind, count in zip(
        x_ticks, ("equal", "special"), (picture.equal, picture.non_finite), strict=True
    ):
        if count:
            title = f"{label}: {counted(count, 'element')}"
            columns.append(Column(x - _ASIDE / 2, _ASIDE, height(count), kind, title))
    if bars:
        scale = _Scale(bars, allowed)
        for bar in (bar for bar in bars if bar.count):
            x, kind = scale.x(bar.low), "over" if 0 < allowed <= bar.low else "error"
            title = f"{number(bar.low)} to {number(bar.high)}: {counted(bar.count, 'element')}"
            columns.append(Column(x, scale.x(bar.high) - x - 1, height(bar.count), kind, title))
        x_ticks += scale.ticks()
        mark = scale.x(allowed) if 0 < allowed < math.inf else None
    powers = range(0, decades + 1, math.ceil(decades / 5))
    y_ticks = [(height(10**power), number(10**power, 3)) for power in powers]
    return Histogram(columns, x_ticks, y_ticks, mark, _summary(picture))


class _Scale:
    def __init__(self, bars: list[Bar], allowed: float) -> None:
        ends = [bars[0].low, bars[-1].high] + [allowed] * (0 < allowed < math.inf)
        self._low = math.floor(math.log10(min(ends)) + 1e-9)
        self._high = max(math.ceil(math.log10(max(ends)) - 1e-9), self._low + 1)

    def x(self, error: float) -> float:
        return self._at(math.log10(error))

    def _at(self, power: float) -> float:
        return _LEFT + (_RIGHT - _LEFT - _ASIDE) * (power - self._low) / (self._high - self._low)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self._high, self._low - 1, -math.ceil((self._high - self._low) / _TICKS))
        return [(self._at(power), f"1e{power}" if power else "1") for power in powers]


def _summary(picture: Picture) -> str:
    kinds = (picture.equal, "equal"), (picture.non_finite, "NaN or infinite")
    facts = [f"{count:,} {kind}" for count, kind in kinds if count]
    return ", ".join([counted(math.prod(picture.shape), "element"), *facts])
