"""Lays out where the drift comes from: layer by layer, and over the steps."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff._findings import Drift
from opdiff._report.rows import Rows
from opdiff._trace.schema import PHASES, Table

_MOST_LAYERS = 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 44.0, 470.0, 12.0, 140.0
_TICKS = 5


class Layer(NamedTuple):
    """`added` is how much larger the difference is after it than after the layer before."""

    name: str
    difference: float
    added: float


class Layers(NamedTuple):
    step: int
    layers: list[Layer]

    @property
    def steepest(self) -> Layer:
        return max(self.layers, key=lambda layer: layer.added)


class Point(NamedTuple):
    x: float
    y: float
    step: int
    gap: float


class Chart(NamedTuple):
    """In the units of the template's `viewBox`. Ticks are places with their labels."""

    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def by_layer(rows: Rows, compiled: Table) -> Layers | None:
    """In the first forward pass that differs, since later ones start from other weights."""
    gaps = np.fmax(rows.figures["relative_l2"], compiled)
    steps = rows.either(lambda side: rows.ops(side, "step"))
    phases = rows.either(lambda side: rows.ops(side, "phase"))
    modules = rows.either(lambda side: rows.strings(side, "module"))
    differs = (phases == PHASES.index("forward")) & (modules > 0) & (gaps > 0) & (gaps < math.inf)
    if not differs.any():
        return None
    step, texts = int(steps[differs].min()), list(rows.texts.numbers)
    chosen = differs & (steps == step)
    last: dict[str, float] = {}
    for module, gap in zip(modules[chosen].tolist(), gaps[chosen].tolist(), strict=True):
        last[_layer_of(texts[module])] = gap
    before = [0.0, *last.values()]
    layers = [Layer(name, gap, gap - before[at]) for at, (name, gap) in enumerate(last.items())]
    return Layers(step, layers[:_MOST_LAYERS])


def _layer_of(module: str) -> str:
    """A numbered block, such as `model.layers.3`, counts as one with all that is in it."""
    block = re.match(r"([^.]*\.)*?\d+(?=\.|$)", module)
    return block[0] if block else module


def over_steps(drifts: Sequence[Drift]) -> Chart | None:
    """On a log scale, with zero at its foot and infinity at its head."""
    series = {
        name: [(d.step, gap) for d in drifts if (gap := getattr(d, name)) is not None]
        for name in ("output", "gradients")
    }
    sizes = [gap for points in series.values() for _, gap in points if 0 < gap < math.inf]
    if len(drifts) < 2 or not sizes:
        return None
    first, last = drifts[0].step, drifts[-1].step
    low, high = math.floor(math.log10(min(sizes))), math.floor(math.log10(max(sizes))) + 1

    def x(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first), 1)

    def y(power: float) -> float:
        return round(
            _BOTTOM - (_BOTTOM - _TOP) * (min(max(power, low), high) - low) / (high - low), 1
        )

    lines = {
        name: [Point(x(at), y(math.log10(gap) if gap else low), at, gap) for at, gap in points]
        for name, points in series.items()
        if points
    }
    steps = range(first, last + 1, math.ceil((last - first) / _TICKS))
    powers = range(low, high + 1, math.ceil((high - low) / _TICKS))
    y_ticks = [(y(power), f"1e{power}" if power else "1") for power in powers]
    return Chart(lines, [(x(step), f"{step:,}") for step in steps], y_ticks)
