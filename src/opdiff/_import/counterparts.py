"""Finds, for each tensor of a dump, the tensor of a recorded trace that stands for it."""

import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from opdiff._evidence.distances import distance
from opdiff._evidence.statistics import statistics_of
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._thresholds import RUINED
from opdiff._trace import Op, Trace, Value
from opdiff._trace.arguments import positions
from opdiff._trace.filters import in_module
from opdiff._trace.schema import FIRST_STEP

_SHORTLIST = 4  # by statistics, before any two tensors are compared whole


class Held(NamedTuple):
    """A recorded tensor, and the op that returned it or was given it."""

    op: Op
    value: Value
    is_output: bool


def stem(name: str) -> str:
    """The same for `Functional.layer_norm` and `aten.native_layer_norm`."""
    return re.sub(r"^native_|_data$", "", name.rpartition(".")[2].strip("_").lower())


def is_a_hooks_view(op: Op) -> bool:
    """msProbe's hooks group the gradient of a module's input into a sum that no other run forms."""
    return op.name.startswith("Module.") and op.name.endswith("_backward")


class Counterparts:
    """A dump names no aten op, so the nearest tensor of that shape on the same line is taken."""

    def __init__(self, dump: Trace, recorded: Trace) -> None:
        self._recorded = recorded
        steps = np.unique(recorded.columns.ops["step"]).tolist()
        first = dump.environment.get(FIRST_STEP)
        if len(steps) != dump.steps and isinstance(first, int):
            steps = [step for step in steps if step >= first]
        self._steps = dict(enumerate(steps))
        self._gradients = {
            (recorded.step_before(result.after), result.parameter): result.value
            for result in recorded.results
        }
        self._pool = functools.lru_cache(1)(self._tensors_in)
        self._statistics = functools.cache(_statistics)

    def outputs(self, op: Op) -> Iterator[Held | None]:
        returned = op.returned if op.name.endswith("_parameter_gradients") else None
        names = {
            at: f"{op.module}.{name}".lstrip(".")
            for name, item in (returned.items() if isinstance(returned, dict) else ())
            for at in positions(item)
        }
        for at, value in enumerate(op.output_values):
            own = self._gradients.get((self._steps.get(op.step, -1), names.get(at, "")))
            if own and own.writer is not None and _kind(own) == _kind(value) and not own.skipped:
                yield Held(self._recorded[own.writer], own, True)
            else:
                yield None if is_a_hooks_view(op) else self._nearest(op, value, is_output=True)

    def input(self, op: Op, value: Value) -> Held | None:
        return None if is_a_hooks_view(op) else self._nearest(op, value, is_output=False)

    def _nearest(self, op: Op, value: Value, is_output: bool) -> Held | None:
        pool = self._pool(self._steps.get(op.step, -1)).get((op.phase, _kind(value)), [])
        if named := [each for each in pool if value.label and each.value.label == value.label]:
            return named[0]
        own = [each for each in pool if each.is_output == is_output and _is_within(each.op, op)]
        # A gradient may pass through a call's node untouched, and so belong to another line.
        rivals = pool if op.phase == "backward" or not own else own
        wanted = self._statistics(value)
        shortlist = sorted(rivals, key=lambda each: _apart(wanted, self._statistics(each.value)))
        gaps = {each: _gap(value, each.value) for each in shortlist[:_SHORTLIST]}
        alike = [each for each in own if stem(each.op.name) == stem(op.name)]
        best = min(gaps, key=lambda e: (gaps[e], e not in alike, e not in own), default=None)
        if best is not None and gaps[best] < RUINED:
            return best
        # Nothing is near it. What the call ends with still stands for it, as does outside data.
        last = own[-1:] if is_output else [each for each in own if each.value.writer is None]
        return next(iter(alike + last * (op.phase != "backward")), None)

    def _tensors_in(self, step: int) -> dict[Hashable, list[Held]]:
        found: defaultdict[Hashable, list[Held]] = defaultdict(list)
        seen = set()
        for op in self._recorded.select("step", step):
            sides = (False, traits.read_inputs(op).values()), (True, op.output_values)
            for is_output, value in ((o, value) for o, values in sides for value in values):
                key = value.version, value.layout, value.offset, is_output, op.source, op.module
                if value.state == "initialised" and not value.skipped and key not in seen:
                    seen.add(key)
                    found[op.phase, _kind(value)].append(Held(op, value, is_output))
        return found


def _kind(value: Value) -> tuple[tuple[int, ...], bool]:
    return value.shape, is_inexact(value.dtype)


def _is_within(recorded: Op, dumped: Op) -> bool:
    """The files may lie in other folders, and a dump of APIs alone names no modules."""
    if dumped.name.startswith("Module."):
        return not dumped.module or in_module(recorded.module, dumped.module)
    a, b = recorded.source, dumped.source
    is_same_line = not (a and b) or (a.function, a.code[:200]) == (b.function, b.code[:200])
    return is_same_line and dumped.module in ("", recorded.module)


def _statistics(value: Value) -> list[float]:
    known = statistics_of(value) if value.numel else ()
    return np.nan_to_num(np.array(known, float), posinf=1e300, neginf=-1e300).tolist()  # type: ignore[no-any-return]


def _apart(wanted: list[float], other: list[float]) -> float:
    return sum(abs(a - b) for a, b in zip(wanted, other, strict=True) if a)


def _gap(dumped: Value, recorded: Value) -> float:
    apart = distance(dumped, recorded)
    return apart.relative if apart else 0.0
