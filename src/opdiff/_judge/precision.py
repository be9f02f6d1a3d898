"""When every op rounds correctly and a result is still ruined, finds whose rounding did it.

A side's own float64 rerun is its truth. Keeping the recorded rounding of the first k ops and
rerunning the rest, a bisection finds the k at which the damage appears.
"""

import bisect
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opdiff._findings import SIDES, Side
from opdiff._judge import symptoms
from opdiff._judge.budget import as_rows, shaken
from opdiff._judge.chunking import CHUNK
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.departures import Departures
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import on_sides
from opdiff._judge.metrics import differences, is_all_finite, norm
from opdiff._judge.pairs import Pair
from opdiff._judge.replay import Part
from opdiff._judge.rerun import Rerun
from opdiff._judge.results import ResultPair
from opdiff._judge.wording import number
from opdiff._ops import tables
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value

RUINED = 0.25  # the relative change of a result that counts as ruin
_JITTER = 1e-12  # a result that this much noise ruins is zero in exact arithmetic
_CALM = 0.01  # drift above this, carried in from earlier steps, may explain anything
_MOST_BISECTIONS = 4
_NEARBY_STEPS = 5


def damage(result: ResultPair, got: Tensor, want: Tensor) -> float:
    """The relative distance: of the worst row for an output, of the whole tensor for a gradient."""
    if got.shape != want.shape:
        return math.inf
    lengths, dim = [], None if result.kind == "gradient" else 1
    rows = [x.reshape(-1, 1) if dim is None else as_rows(x) for x in (want, got)]
    for chunk in zip(*(x.split(max(CHUNK // x.shape[1], 1)) for x in rows), strict=True):
        kept, _, error = differences(*chunk)
        lengths.append(
            torch.stack([torch.linalg.vector_norm(x, dim=dim).view(-1) for x in (error, kept)])
        )
    both = torch.cat(lengths, 1)
    apart, size = torch.linalg.vector_norm(both, dim=1, keepdim=True) if dim is None else both
    if not apart.isfinite().all():
        return math.inf
    return float((apart / size.clamp_min(norm(size) / math.sqrt(len(size)) + 1e-300)).max())


def damage_between_sides(result: ResultPair) -> float:
    if result.kind == "gradient" or result.gap in (0, math.inf):
        return result.gap
    reference, candidate = (value.peek() for value in result.values)
    return damage(result, candidate.reshape(reference.shape), reference)


def _onset(count: int, own: float, keeping: Callable[[int], float]) -> tuple[int, bool]:
    """Which of `count` roundings brings half the damage, and whether it does so at one stroke.

    `keeping` gives the damage that the first so many of them do.
    """
    keeping = functools.cache(keeping)
    goal = min(own, 1) / 2
    place = bisect.bisect_left(range(count - 1), True, key=lambda at: keeping(at + 1) >= goal)
    return place, keeping(place + 1) >= 2 * keeping(place)


class _Side:
    """One side's reruns, each within the step that made the results."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.side = flow, flow.side

    def value(self, result: ResultPair) -> Value:
        return result.values[SIDES.index(self.side)]

    def parts(self, *results: ResultPair) -> list[Part]:
        values = [self.value(result) for result in results]
        step = max((op.step for op in map(self.flow.writer, values) if op), default=0)
        return self.flow.ancestors(values, lambda part: part.op.step >= step)

    def rerun(self, result: ResultPair, parts: list[Part], rerun: Rerun | None = None) -> Tensor:
        return (rerun or Rerun(keep_kinks=True)).run(parts, [self.value(result)])[0]

    def rerun_all(self, results: list[ResultPair], rerun: Rerun) -> dict[ResultPair, Tensor]:
        found = rerun.run(self.parts(*results), map(self.value, results))
        return dict(zip(results, found, strict=True))


class PrecisionJudge:
    def __init__(self, flows: dict[Side, Dataflow], departures: Departures, ledger: Ledger) -> None:
        self.zeros: set[ResultPair] = set()
        self._candidate, self._reference = _Side(flows["candidate"]), _Side(flows["reference"])
        self._departures, self._ledger = departures, ledger
        self._blamed: set[tuple[Side, int]] = set()
        self._bisections = 0
        self._diffuse: list[tuple[float, str]] = []
        self._by_step: defaultdict[int, list[ResultPair]] = defaultdict(list)

    def judge(self, results: Sequence[ResultPair]) -> None:
        by_step = self._by_step
        for result in results:
            by_step[result.step].append(result)
        derailed, carried = self._departures.steering.derailed, 0.0
        for step in sorted(by_step):
            if self._blamed or (derailed and step > derailed.step):
                break  # from here on, the weights themselves differ
            if ruined := self._ruined(by_step[step]):
                self._judge_step(ruined, is_calm=carried < _CALM and not derailed)
            gaps = (r.gap for r in by_step[step] if r.kind != "end" and r not in self.zeros)
            carried = max(carried, *gaps, 0.0)
        if self._diffuse:
            own, name = max(self._diffuse)
            self._ledger.notes.append(
                f"The {name} is {number(own)} from its float64 rerun in relative L2. That is "
                "taken as noise: no single op causes it, or it is small beside the other gradients."
            )
        if derailed and not self._ledger.has_findings:
            self._ledger.add(derailed)

    def _ruined(self, results: list[ResultPair]) -> list[ResultPair]:
        has_outputs = any(result.kind == "output" for result in results)

        def is_ruined(result: ResultPair) -> bool:
            if not result.gap or self._departures.lineage.inherits(on_sides(result.values)):
                return False
            if result.gap < math.inf:
                is_log = result.kind == "end" and has_outputs
                if is_log or (apart := damage_between_sides(result)) <= RUINED:
                    return False
                return apart * result.size >= RUINED * self._usual_size(result)
            # Both sides' gradients overflow in GradScaler's first steps.
            finite = map(is_all_finite, result.values)
            return result.kind == "output" or any(finite)

        # Outputs first, then the worst, since only a few get a bisection.
        ruined = filter(is_ruined, results)
        return sorted(
            ruined, key=lambda r: (0, 0) if r.kind == "output" else (1, -min(r.gap, 0.99))
        )

    def _usual_size(self, result: ResultPair) -> float:
        """In a long run, a small result now and then cancels to nearly nothing, by chance."""
        steps = range(result.step - _NEARBY_STEPS, result.step + _NEARBY_STEPS + 1)
        nearby = (other for step in steps for other in self._by_step.get(step, ()))
        return statistics.median_high(other.size for other in nearby if other.name == result.name)

    def _is_negligible(self, gradient: ResultPair, own: float) -> bool:
        """Beside all the gradients of a step together, at their largest so far."""
        earlier = (results for step, results in self._by_step.items() if step <= gradient.step)
        totals = (math.hypot(*(r.size for r in rs if r.kind == "gradient")) for rs in earlier)
        return own * gradient.size < RUINED * max(totals)

    def _judge_step(self, results: list[ResultPair], is_calm: bool) -> None:
        sides = self._candidate, self._reference
        truths = {side: side.rerun_all(results, Rerun(keep_kinks=True)) for side in sides}
        self._find_zeros(truths[self._reference])
        unowned = []
        self._bisections = 0
        for result in results:
            if result in self.zeros:
                continue
            own = {s: damage(result, s.value(result).peek(), truths[s][result]) for s in sides}
            side = max(sides, key=own.__getitem__)
            if own[side] <= RUINED:
                unowned.append(result)
            elif self._bisections < _MOST_BISECTIONS and not self._is_more_noise(result, own[side]):
                self._blame_op(side, result, truths[side][result], own[side])
        for result in unowned[:_MOST_BISECTIONS] if is_calm else ():
            if not self._ledger.has_findings and not any(
                self._blame_input(side, result, truths[side][result]) for side in sides
            ):
                self._blame_unknown(result)

    def _is_more_noise(self, result: ResultPair, own: float) -> bool:
        """Once gradients have often proved to be only noisy, one must be all but lost to count."""
        return (
            result.kind == "gradient" and len(self._diffuse) >= 2 * _MOST_BISECTIONS and own < 0.9
        )

    def _find_zeros(self, truths: dict[ResultPair, Tensor]) -> None:
        def jitter(part: Part, value: Value, tensor: Tensor) -> Tensor:
            return shaken(tensor, _JITTER, value.serial, value.dtype)

        noisy = self._reference.rerun_all(list(truths), Rerun(adjust=jitter, keep_kinks=True))
        for result, truth in truths.items():
            is_comparable = is_inexact(truth.dtype) and result.gap < math.inf
            if is_comparable and damage(result, noisy[result], truth) > RUINED:
                self.zeros.add(result)

    def _blame_op(self, side: _Side, result: ResultPair, truth: Tensor, own: float) -> None:
        parts = side.parts(result)
        if not parts or any((side.side, part.op.index) in self._blamed for part in parts):
            return
        self._bisections += 1
        place, is_sudden = _onset(
            len(parts), own, lambda kept: damage(result, side.rerun(result, parts[kept:]), truth)
        )
        part = parts[place]
        group = {other.op.index for other in parts if _site(other.op) == _site(part.op)}
        if part.op.forward is not None and not is_inexact(part.output_values[0].dtype):
            # A mask made in backward only repeats a decision of its forward op, such as `clamp`.
            part = next(iter(side.flow.parts(part.op.forward)), part)
        side.rerun(result, parts[place:], later := Rerun(keep_kinks=True))
        skip = self._departures.steering.lone_skip
        skips = skip is not None and (skip[0], skip[1].step) == (side.side, result.step)
        found = symptoms.rounding(side.side, part, result, own, later.flipped, len(group), skips)

        def ruins(by_the_group: bool) -> bool:
            """With only this line's rounding, or with all but that."""

            def rounded(member: Part, value: Value, tensor: Tensor) -> Tensor:
                rounds = (member.op.index in group) == by_the_group
                return tensor.to(value.dtype) if rounds else tensor

            rerun = side.rerun(result, parts, Rerun(adjust=rounded, keep_kinks=True))
            return damage(result, rerun, truth) >= min(own, 1) / 2

        if result.kind == "gradient" and own < math.inf:
            # A gradient is a sum that cancels as training converges, and noise in it is normal.
            is_vague = found.details["how"] not in ("underflow", "stalled sum")
            is_noise = is_vague and (self._is_negligible(result, own) or ruins(by_the_group=False))
            if is_noise or not (is_sudden or ruins(by_the_group=True)):
                self._diffuse.append((own, f"{side.side}'s {result.name}"))
                return
        self._ledger.add(found)
        if found.details["how"] == "overflow":  # the same line may overflow in other layers
            same_line = (other for other in parts if _site(other.op)[:3] == _site(part.op)[:3])
            for twin in (other for other in same_line if other is not part):
                repeat = symptoms.rounding(side.side, twin, result, own, [], 1, skips)
                if repeat.details["how"] == "overflow":
                    self._ledger.add(repeat)
        self._blamed.update((side.side, index) for index in group)

    def _blame_input(self, side: _Side, result: ResultPair, exact: Tensor) -> bool:
        """Returns whether what was rounded before the recording explains the damage."""
        parts = side.parts(result)
        rounded = self._rounded_inputs(side.side, parts)

        def keeping(count: int) -> Tensor:
            rerun = Rerun(keep_kinks=True)
            for _, narrow, wide in rounded[count:]:
                rerun.substitute(narrow, wide.peek())
            return side.rerun(result, parts, rerun)

        if not rounded or (own := damage(result, exact, truth := keeping(0))) <= RUINED:
            return False
        place, is_sudden = _onset(len(rounded), own, lambda n: damage(result, keeping(n), truth))
        found = symptoms.cast_input(side.side, *rounded[place], result, own)
        if found.details["how"] == symptoms.LOST_DIGITS and self._flip_behind(result):
            return False  # any rounding would have tipped that tie
        if result.kind != "gradient" or (is_sudden and not self._is_negligible(result, own)):
            self._ledger.add(found)
        return True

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

    def _flip_behind(self, result: ResultPair) -> Pair | None:
        """The first choice that the sides made differently, if the result depends on it."""
        flip = self._departures.first_flip
        ancestors = (part.op.index for part in self._candidate.parts(result))
        return flip if flip and flip.candidate.index in ancestors else None

    def _blame_unknown(self, result: ResultPair) -> None:
        ops = {part.op.index: part.op for part in self._candidate.parts(result)}
        if result.gap < math.inf and any(op.name in tables.KINKS for op in ops.values()):
            return
        if result.kind == "gradient" and self._is_negligible(result, result.gap):
            return
        if flip := self._flip_behind(result):
            self._ledger.add(symptoms.flip_between_sides(flip, result))
            return
        if damage_between_sides(result) < 2 * RUINED:  # each side may own just under a quarter
            return
        bar = math.inf if result.gap == math.inf else min(result.gap, RUINED) / 2
        apart = (d for d in self._ledger.differences if d.metrics.relative_l2 >= bar)
        first = next((d for d in apart if d.candidate_index in ops), None)
        if op := ops[first.candidate_index] if first else next(reversed(ops.values()), None):
            self._ledger.add(symptoms.unaccounted(op, result, first.metrics if first else None))


def _site(op: Op) -> tuple[object, ...]:
    return op.name, op.source, op.phase, op.module
