"""When every op rounds correctly and a result is still ruined, finds whose rounding did it.

A side's own float64 rerun is its truth. Keeping the recorded rounding of the first k ops and
rerunning the rest, a bisection finds the k at which the damage appears.
"""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.budget import as_rows, shaken
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.departures import Departures
from opdiff._judge.ledger import Ledger
from opdiff._judge.metrics import differences, norm
from opdiff._judge.replay import Part
from opdiff._judge.rerun import Rerun
from opdiff._judge.results import ResultPair
from opdiff._judge.symptoms import input_finding, rounding_finding
from opdiff._judge.wording import number
from opdiff._ops import tables
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._trace import Op, Value

RUINED = 0.25  # the relative change of a result that counts as ruin
_JITTER = 1e-12  # a result that this much noise ruins is zero in exact arithmetic
_CALM = 0.01  # drift above this, carried in from earlier steps, may explain anything
_MOST_FINDINGS = 4


def damage(result: ResultPair, got: Tensor, want: Tensor) -> float:
    """The relative distance: of the worst row for an output, of the whole tensor for a gradient."""
    if got.shape != want.shape:
        return math.inf
    want, _, error = differences(want, got)
    if not error.isfinite().all():
        return math.inf
    error, want = (
        x.reshape(1, -1) if result.kind == "gradient" else as_rows(x) for x in (error, want)
    )
    apart, size = (torch.linalg.vector_norm(rows, dim=1) for rows in (error, want))
    return float((apart / size.clamp_min(norm(size) / math.sqrt(len(size)) + 1e-300)).max())


def _is_finite(value: Value) -> bool:
    return bool(as_float64(value.peek()).isfinite().all())


class _Side:
    """One side's reruns within one step."""

    def __init__(self, flow: Dataflow, step: int) -> None:
        self.flow, self.side, self._step = flow, flow.side, step

    def value(self, result: ResultPair) -> Value:
        return result.values[SIDES.index(self.side)]

    def parts(self, results: Sequence[ResultPair]) -> list[Part]:
        values = [self.value(result) for result in results]
        step = max((op.step for op in map(self.flow.writer, values) if op), default=self._step)
        return self.flow.ancestors(values, lambda part: part.op.step >= step)

    def rerun(
        self, results: Sequence[ResultPair], parts: Sequence[Part], rerun: Rerun | None = None
    ) -> list[Tensor]:
        return (rerun or Rerun(keep_kinks=True)).run(parts, map(self.value, results))


class PrecisionJudge:
    def __init__(self, flows: dict[Side, Dataflow], departures: Departures, ledger: Ledger) -> None:
        self._flows, self._departures, self._ledger = flows, departures, ledger
        self._blamed: set[tuple[Side, int]] = set()
        self._blamed_groups = 0
        self.zeros: set[ResultPair] = set()

    def judge(self, results: Sequence[ResultPair]) -> None:
        by_step: defaultdict[int, list[ResultPair]] = defaultdict(list)
        for result in results:
            by_step[result.step].append(result)
        derailed, carried = self._departures.derailed, 0.0
        for step in sorted(by_step):
            if derailed and step > derailed.step:
                break
            suspects = self._ruined(by_step[step])
            if suspects:
                self._judge_step(step, suspects, is_calm=carried < _CALM)
            if self._blamed:
                return  # later steps start from ruined weights
            gaps = (r.gap for r in by_step[step] if r.kind != "end" and r not in self.zeros)
            carried = max(carried, *gaps, 0.0)
        if derailed and not self._ledger.has():
            self._ledger.add(derailed)

    def _ruined(self, results: list[ResultPair]) -> list[ResultPair]:
        has_named = any(result.kind == "output" for result in results)
        ruined = []
        for result in results:
            sides = list(zip(SIDES, result.values, strict=True))
            if not result.gap or any(self._departures.value_inherits(s, [v]) for s, v in sides):
                continue
            if result.gap == math.inf and result.values[0].shape == result.values[1].shape:
                if result.kind != "output" and not any(map(_is_finite, result.values)):
                    continue  # both sides overflowed, as in GradScaler's first steps
            elif result.kind == "end" and has_named:
                continue
            elif result.kind == "gradient":
                if result.gap <= RUINED / (1 + RUINED):
                    continue
            elif damage(result, *(value.peek() for value in result.values[::-1])) <= RUINED:
                continue
            ruined.append(result)
        return sorted(ruined, key=lambda result: result.kind != "output")

    def _judge_step(self, step: int, results: list[ResultPair], is_calm: bool) -> None:
        sides = [_Side(self._flows[side], step) for side in reversed(SIDES)]
        truths = {side: side.rerun(results, side.parts(results)) for side in sides}
        self._find_zeros(sides[1], results, truths[sides[1]])
        unowned = []
        for place, result in enumerate(results):
            if result in self.zeros or self._blamed_groups >= _MOST_FINDINGS:
                continue
            own = {
                side: damage(result, side.value(result).peek(), truths[side][place])
                for side in sides
            }
            side = max(sides, key=lambda side: own[side])
            if own[side] <= RUINED:
                unowned.append((result, truths[sides[0]][place], truths[sides[1]][place]))
            elif not any(
                (side.side, part.op.index) in self._blamed for part in side.parts([result])
            ):
                self._blame_op(side, result, truths[side][place], own[side])
        for result, *exact in unowned[:_MOST_FINDINGS] if is_calm else ():
            if not self._ledger.has():
                self._blame_elsewhere(sides, result, dict(zip(sides, exact, strict=True)))

    def _find_zeros(self, side: _Side, results: list[ResultPair], truths: list[Tensor]) -> None:
        def jitter(part: Part, value: Value, tensor: Tensor) -> Tensor:
            return shaken(tensor, _JITTER, value.serial, value.dtype)

        jittered = side.rerun(results, side.parts(results), Rerun(adjust=jitter, keep_kinks=True))
        for result, noisy, truth in zip(results, jittered, truths, strict=True):
            if (
                is_inexact(truth.dtype)
                and damage(result, noisy, truth) > RUINED
                and result.gap < math.inf
            ):
                self.zeros.add(result)

    def _blame_op(self, side: _Side, result: ResultPair, truth: Tensor, own: float) -> None:
        parts = side.parts([result])
        if not parts:
            return

        @functools.cache
        def damage_keeping(count: int) -> float:
            return damage(result, side.rerun([result], parts[count:])[0], truth)

        goal = own if own == math.inf else min(own, 1) / 2
        place = _first(len(parts) - 1, lambda at: damage_keeping(at + 1) >= goal)
        part = parts[place]
        group = [other for other in parts if _same_site(other.op, part.op)]
        is_sudden = damage_keeping(place + 1) >= 2 * damage_keeping(place)
        if not (is_sudden or self._ruins_alone(side, result, truth, parts, group, goal)):
            self._ledger.notes.append(
                f"The {side.side}'s {result.name} is {number(own)} from its float64 rerun, "
                "through the rounding of many ops and no single one."
            )
            self._blamed.update(() if own < math.inf else [(side.side, part.op.index)])
            self._blamed_groups += 1
            return
        later = Rerun(keep_kinks=True)
        side.rerun([result], parts[place:], later)
        self._ledger.add(rounding_finding(side.flow, part, result, own, later.flipped, len(group)))
        self._blamed.update((side.side, member.op.index) for member in group)
        self._blamed_groups += 1

    @staticmethod
    def _ruins_alone(
        side: _Side,
        result: ResultPair,
        truth: Tensor,
        parts: list[Part],
        group: list[Part],
        goal: float,
    ) -> bool:
        """Whether one line's rounding does the damage, as when a loop adds to a stalled sum."""
        members = {part.key for part in group}

        def round_the_group(part: Part, value: Value, tensor: Tensor) -> Tensor:
            return tensor.to(value.dtype) if part.key in members else tensor

        rerun = Rerun(adjust=round_the_group, keep_kinks=True)
        return damage(result, side.rerun([result], parts, rerun)[0], truth) >= goal

    def _blame_elsewhere(
        self, sides: list[_Side], result: ResultPair, truths: dict[_Side, Tensor]
    ) -> None:
        """Each side is true to its own inputs, so look at what was rounded before the recording."""
        for side in sides:
            parts = side.parts([result])
            rounded = self._rounded_inputs(side.side, parts)

            def restoring(
                count: int,
                side: _Side = side,
                parts: list[Part] = parts,
                rounded: list[tuple[Op, Value, Value]] = rounded,
            ) -> Tensor:
                rerun = Rerun(keep_kinks=True)
                for _, narrow, wide in rounded[count:]:
                    rerun.substitute(narrow, wide.peek())
                return side.rerun([result], parts, rerun)[0]

            truth = restoring(0) if rounded else truths[side]
            if (own := damage(result, truths[side], truth)) > RUINED:
                keeping = functools.cache(
                    lambda count, truth=truth, run=restoring: damage(result, run(count), truth)
                )
                goal = own if own == math.inf else min(own, 1) / 2
                place = _first(
                    len(rounded) - 1, lambda at, goal=goal, keeping=keeping: keeping(at + 1) >= goal
                )
                if keeping(place + 1) >= 2 * keeping(place):
                    self._ledger.add(input_finding(side.side, *rounded[place], result, own))
                return
        self._blame_unknown(sides[0], result)

    def _rounded_inputs(self, side: Side, parts: list[Part]) -> list[tuple[Op, Value, Value]]:
        """Outside data that this side has in a narrower dtype: its first reader, and both forms."""
        mine = SIDES.index(side)
        narrower = {
            data[mine].version: (data[mine], data[1 - mine])
            for data in self._departures.outside_data.values()
            if unit(data[mine].dtype) > unit(data[1 - mine].dtype)
        }
        return [
            (part.op, *narrower.pop(value.version))
            for part in parts
            for value in part.inputs
            if value.version in narrower
        ]

    def _blame_unknown(self, side: _Side, result: ResultPair) -> None:
        ops = {part.op.index: part.op for part in side.parts([result])}
        flip = self._departures.first_flip
        if result.gap < math.inf and any(op.name in tables.KINKS for op in ops.values()):
            return
        if flip and flip.candidate.index in ops:
            message = (
                "A flipped choice: from inputs that differ only by rounding, the sides choose "
                f"differently here, and the {result.name} ends up different."
            )
            details = {"how": "flipped choice", "result": result.name}
            self._ledger.add(
                Finding.at(
                    flip.candidate,
                    "candidate",
                    "precision",
                    message,
                    metrics=flip.metrics,
                    details=details,
                )
            )
            return
        bar = math.inf if result.gap == math.inf else min(result.gap, RUINED) / 2
        apart = (
            d
            for d in self._ledger.differences
            if d.candidate_index in ops and d.metrics.relative_l2 >= bar
        )
        first = next(apart, None)
        if op := ops[first.candidate_index] if first else side.flow.writer(side.value(result)):
            message = (
                f"The sides first come far apart here, and the {result.name} ends up different, "
                "yet no op is wrong given its own inputs and no rounding accounts for it."
            )
            self._ledger.add(
                Finding.at(
                    op, "candidate", "tolerance", message, metrics=first.metrics if first else None
                )
            )


def _same_site(left: Op, right: Op) -> bool:
    return all(
        getattr(left, name) == getattr(right, name)
        for name in ("name", "source", "module", "phase")
    )


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """The first number below `count` for which `holds`, or `count`."""
    return bisect.bisect_left(range(count), True, key=holds)
