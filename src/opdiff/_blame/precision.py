"""`precision`: every op rounds correctly, yet a result is harmed. Finds whose rounding it was.

A side's own twin is its truth. Keeping the recorded rounding of the first k ops and rerunning the
rest, a bisection finds the k at which the damage appears.
"""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from torch import Tensor

from opdiff._blame import symptoms
from opdiff._blame.damage import (
    Ruin,
    by_step,
    damage,
    damage_between_sides,
    first_far_apart,
    gradients_among,
    joint_gap,
    lost_updates,
    outputs_among,
    ruins,
    weighed_gap,
)
from opdiff._blame.ledger import Ledger
from opdiff._blame.shares import Share, route_of, shares_of
from opdiff._check.budget import shaken
from opdiff._check.twin import Twin
from opdiff._evidence.metrics import Tolerance, differences, finite_norm, norm
from opdiff._findings import SIDES, Finding, Side
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._match.links import Links, Mark
from opdiff._match.pairs import Pair
from opdiff._match.results import ResultPair
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import DOMINANT, NOTICEABLE, RUINED
from opdiff._trace import Op, Value

_JITTER = 1e-12  # a result that this much noise makes grow is zero in exact arithmetic
_MOST_BISECTIONS = 4  # in one step
_OUT_OF_RANGE = ("overflow", "underflow", "stalled sum")


def _onset(count: int, own: float, keeping: Callable[[int], float]) -> tuple[int, bool]:
    """Which of `count` roundings brings half the damage, and whether it does so at one stroke.

    `keeping` gives the damage that the first so many of them do.
    """
    keeping = functools.cache(keeping)
    goal = min(own, 1) / 2
    place = bisect.bisect_left(range(count - 1), True, key=lambda at: keeping(at + 1) >= goal)
    return place, keeping(place + 1) >= 2 * keeping(place)


def _site(op: Op) -> tuple[object, ...]:
    return op.name, op.source, op.phase, op.module


class _Rerun:
    """One side's way to one result, within its step. For a weight, that is the whole run."""

    def __init__(self, links: Links, side: Side, result: ResultPair) -> None:
        self.graph, self.side, self.result = links.graphs[side], side, result
        self.value = result.values[SIDES.index(side)]
        self.route = route_of(links, side, [result], 0 if result.kind == "weight" else None)

    def run(self, start: int = 0, twin: Twin | None = None) -> Tensor:
        """As recorded before the op at `start` of the route, and in float64 from there."""
        return (twin or Twin(self.graph)).values(self.route[start:], [self.value])[0]

    @functools.cached_property
    def truth(self) -> Tensor:
        return self.run()

    @functools.cached_property
    def own(self) -> float:
        return damage(self.result, self.value.peek(), self.truth)

    def onset(self) -> tuple[Op, bool]:
        """The op whose rounding brings half the damage, and whether it does so at one stroke."""
        place, is_sudden = _onset(
            len(self.route), self.own, lambda kept: damage(self.result, self.run(kept), self.truth)
        )
        return self.graph.trace[self.route[place]], is_sudden

    def rounding_in(self, rounds: Callable[[Op], bool]) -> Tensor:
        def rounded(part: Part, value: Value, tensor: Tensor) -> Tensor:
            return tensor.to(value.dtype) if rounds(part.op) else tensor

        return self.run(twin=Twin(self.graph, adjust=rounded))

    def is_zero(self) -> bool:
        def jitter(part: Part, value: Value, tensor: Tensor) -> Tensor:
            if traits.is_exact(part.op):  # backward finds a maximum again by equality
                return tensor
            return shaken(tensor, _JITTER, value.serial, value.dtype)

        if not is_inexact(self.value.dtype) or self.result.gap == math.inf:
            return False
        # Rounding that the sides share makes no gap, but it is all that there is of a zero.
        steps = self.graph.trace.columns.ops["step"]
        since = min(steps[self.route[:1]], default=math.inf)
        route = self.graph.upstream([self.value], lambda value: steps[value.writer] >= since)
        twins = Twin(self.graph), Twin(self.graph, adjust=jitter)
        exact, noisy = (norm(twin.values(route, [self.value])[0]) for twin in twins)
        return 10 * exact <= noisy < math.inf


class Precision:
    """Attributes:
    zeros: the results that are zero in exact arithmetic, and so are none.
    shares: whose rounding makes the gap of the first results that have one.
    """

    def __init__(self, links: Links, results: Sequence[ResultPair], ledger: Ledger) -> None:
        self.zeros: set[ResultPair] = set()
        self.shares: list[Share] = []
        self._links, self._results, self._ledger = links, results, ledger
        self._blamed: set[tuple[Side, int]] = set()
        self._settled: dict[Hashable, bool] = {}  # small gradients, and whether they are zero

    def findings(self, *, explains_drift: bool) -> list[Finding]:
        """`explains_drift` asks for `shares` even of a gap that is too small to be a finding."""
        updates = lost_updates(self._results)
        for step in ruins(self._links.graphs, self._results):
            found = self._judge_step(step)
            if found:  # from here on, the weights themselves differ
                is_built_up = (
                    step[0].result.step and found[0].details["how"] == symptoms.ACCUMULATED
                )
                if not (updates and is_built_up):
                    return found
                self._blamed.clear()  # that step is on the way to the last weights
                return self._judge(Ruin(updates)) or found
        return (self._judge(Ruin(updates)) if updates else []) or self._dominant_line(
            explains_drift
        )

    def _judge_step(self, step: list[Ruin]) -> list[Finding]:
        found: list[list[Finding]] = []
        for ruin in step:
            found += filter(None, [self._judge(ruin)])
            if len(found) == _MOST_BISECTIONS or (
                found and found[-1][0].details["how"] == symptoms.ACCUMULATED
            ):
                break
        sharp = [f for own in found for f in own if f.details["how"] != symptoms.ACCUMULATED]
        return sharp or [own[0] for own in found]

    def blame(self, result: ResultPair) -> list[Finding]:
        """The op whose rounding ruins this result on its own side, if there is one."""
        rerun = max(self._reruns(result), key=lambda each: each.own)
        return self._blame_op(rerun, is_grave=True) if rerun.own > RUINED else []

    def _reruns(self, result: ResultPair) -> list[_Rerun]:
        return [_Rerun(self._links, side, result) for side in reversed(result.sides)]

    def _judge(self, ruin: Ruin) -> list[Finding]:
        result, key = ruin.result, (ruin.result.name, ruin.result.values[0].shape)
        if not ruin.is_grave and (key in self._settled or not _has_shrunk(result)):
            return []
        reruns = self._reruns(result)
        if any((each.side, index) in self._blamed for each in reruns for index in each.route):
            return []
        if reruns[-1].is_zero():
            self.zeros.add(result)
            self._settled[key] = True
            return []
        rerun = max(reruns, key=lambda each: each.own)
        if rerun.own > RUINED:
            found = self._blame_op(rerun, ruin.is_grave)
        else:
            found = next(filter(None, (self._blame_leaf(each, ruin) for each in reruns)), [])
            found = found or (self._blame_no_one(rerun) if ruin.is_grave else [])
        if not (found or ruin.is_grave):
            self._settled[key] = False
        return found

    def _blame_op(self, rerun: _Rerun, is_grave: bool) -> list[Finding]:
        result, graph, route, own = rerun.result, rerun.graph, rerun.route, rerun.own
        if not route:
            return []
        op, is_sudden = rerun.onset()
        group = {index for index in route if _site(graph.trace[index]) == _site(op)}
        rerun.run(route.index(op.index), later := Twin(graph))
        if op.forward is not None and not is_inexact(op.output_values[0].dtype):
            op = graph.trace[op.forward]  # a mask made in backward repeats what `clamp` decided
        found = symptoms.rounding(
            rerun.side, _part_for(op, rerun), result, own, later.flipped, len(group)
        )

        def ruins_with(by_the_group: bool) -> bool:
            tensor = rerun.rounding_in(lambda each: (each.index in group) == by_the_group)
            return damage(result, tensor, rerun.truth) >= min(own, 1) / 2

        is_plain = own == math.inf or found.details["how"] in _OUT_OF_RANGE
        is_alone = result.kind != "gradient" or is_plain or (is_grave and not ruins_with(False))
        if not (is_alone and (is_sudden or found.details["how"] == "overflow" or ruins_with(True))):
            if not is_grave:
                return []
            found = symptoms.accumulated(rerun.side, op, result, max(result.gap, own))
        self._blamed.update((rerun.side, index) for index in group)
        return [found, *self._repeats(rerun, op)] if found.details["how"] == "overflow" else [found]

    @staticmethod
    def _repeats(rerun: _Rerun, first: Op) -> Iterator[Finding]:
        """The same line may overflow in other layers."""
        for op in map(rerun.graph.trace.__getitem__, rerun.route):
            if op.index != first.index and _site(op)[:3] == _site(first)[:3]:
                found = symptoms.rounding(
                    rerun.side, _part_for(op, rerun), rerun.result, rerun.own, None, 1
                )
                yield from [found] * (found.details["how"] == "overflow")

    def _blame_leaf(self, rerun: _Rerun, ruin: Ruin) -> list[Finding]:
        """Weights or data that were rounded before the recording."""
        result, casts = ruin.result, self._links.leaves.cast_on(rerun.side)
        rounded = [
            (op, *casts.pop(value.version))
            for op in map(rerun.graph.trace.__getitem__, rerun.route)
            for value in traits.read_inputs(op).values()
            if value.version in casts
        ]

        def keeping(count: int) -> Tensor:
            twin = Twin(rerun.graph)
            for _, narrow, wide in rounded[count:]:
                twin.substitute(narrow, wide.peek())
            return rerun.run(twin=twin)

        if not rounded or (own := damage(result, rerun.truth, truth := keeping(0))) <= RUINED:
            return []
        place, is_sudden = _onset(len(rounded), own, lambda n: damage(result, keeping(n), truth))
        found = symptoms.cast_input(rerun.side, *rounded[place], result, own)
        if found.details["how"] == symptoms.LOST_DIGITS and self._flip_behind(result):
            return []  # any rounding would have tipped that tie
        is_alone = result.kind != "gradient" or (is_sudden and ruin.is_grave)
        if is_alone:
            self._blamed.add((rerun.side, found.index))
        return [found] * is_alone

    def _blame_no_one(self, rerun: _Rerun) -> list[Finding]:
        """Neither side is far from its own twin within this step, and yet they are far apart."""
        result = rerun.result
        if flip := self._flip_behind(result):
            found = symptoms.flipped_choice(
                flip, f"the {result.name} ends up different", result=result.name
            )
        elif result.gap > RUINED or result.kind == "weight":
            at = first_far_apart(self._links, result, min(result.gap, 1) / 2)
            side: Side = rerun.side if at is None else "candidate"
            op = self._links.graphs[side].trace[(rerun.value.writer or 0) if at is None else at]
            found = symptoms.accumulated(
                side,
                op,
                result,
                result.gap if result.kind != "weight" else damage_between_sides(result),
            )
        else:
            return []
        self._blamed.update((rerun.side, index) for index in rerun.route)
        return [found]

    def _flip_behind(self, result: ResultPair) -> Pair | None:
        """The first choice that the sides made differently, if the result depends on it."""
        links = self._links
        if not (links.marks["candidate"] & Mark.FLIP).any() or "candidate" not in result.sides:
            return None
        route = links.graphs["candidate"].upstream([result.values[1]])
        flips = (index for index in route if links.marks["candidate"][index] & Mark.FLIP)
        return next((links.pair("candidate", index) for index in flips), None)

    def _dominant_line(self, is_first: bool) -> list[Finding]:
        """Only a gap that is new in its step, and far larger than before, can have one source."""
        earlier = 0.0
        for step in by_step(r for r in self._results if r not in self.zeros).values():
            for results, gap in _groups(self._links.graphs, step):
                is_new = gap > max(NOTICEABLE, DOMINANT * earlier)
                earlier = max(earlier, gap)
                if not (is_new or (is_first and gap)):
                    continue
                shares = shares_of(self._links, results)
                self.shares, is_first = self.shares or shares, False
                if is_new and (found := self._blame_line(results, shares)):
                    return [found]
        return []

    def _blame_line(self, results: Sequence[ResultPair], shares: Sequence[Share]) -> Finding | None:
        """If it gives most of the gap, and taking its rounding away leaves the sides close."""
        lines: defaultdict[Hashable, list[Share]] = defaultdict(list)
        for each in shares:
            lines[each.side, each.leaf[0].storage if each.leaf else each.op.source].append(each)
        own = max(lines.values(), key=lambda own: sum(each.share for each in own), default=[])
        worst = max(results, key=lambda result: result.gap * result.size)
        if abs(sum(each.share for each in shares) - 1) > 0.5:  # too far from linear to tell
            rerun = max(self._reruns(worst), key=lambda each: each.own)
            own = [Share(rerun.side, rerun.onset()[0], 1.0)] if rerun.route else []
        if sum(each.share for each in own) < 0.5 or (top := own[0]).op.kind == "compiled":
            return None
        if top.is_quantised:  # which was asked for
            return None
        registered = traits.registration(top.op)
        if not top.leaf and Tolerance(registered.rtol, registered.atol).is_given:
            return None  # the user has accepted this op's error
        graph, at = self._links.graphs[top.side], SIDES.index(top.side)
        results = [result for result in results if top.side in result.sides]

        def rounded(part: Part, value: Value, tensor: Tensor) -> Tensor:
            return (
                tensor
                if not top.leaf and part.op.source == top.op.source
                else tensor.to(value.dtype)
            )

        twin = Twin(graph, adjust=rounded)
        if top.leaf:
            twin.substitute(top.leaf[0], top.leaf[1].peek())
        mended = twin.values(
            route_of(self._links, top.side, results), [r.values[at] for r in results]
        )
        left = (
            norm(
                differences(
                    r.values[1 - at].peek() / r.scales[1 - at],
                    t.reshape(r.values[1 - at].shape) / r.scales[at],
                )[2]
            )
            for r, t in zip(results, mended, strict=True)
        )
        if DOMINANT * math.hypot(*left) > math.hypot(*(r.gap * r.size for r in results)):
            return None
        if _Rerun(self._links, top.side, worst).is_zero():
            return None
        if top.leaf:
            return symptoms.cast_input(top.side, top.op, top.leaf[0], top.leaf[1], worst, worst.gap)
        return symptoms.rounding(top.side, parts_of(top.op)[0], worst, worst.gap, None, 1)


def _groups(
    graphs: Mapping[Side, Graph], step: Sequence[ResultPair]
) -> Iterator[tuple[list[ResultPair], float]]:
    """A step's worst output, its worst other tensor, and its gradients as one."""
    tensors = [r for r in step if r.kind == "tensor" and r.elements > 1]
    for own in (outputs_among(step), tensors):
        gaps = {
            r: weighed_gap(graphs, r)
            for r in own
            if is_inexact(r.values[1].dtype) and r.gap < math.inf
        }
        if gaps:
            yield [worst := max(gaps, key=gaps.__getitem__)], gaps[worst]
    if gradients := [result for result in gradients_among(step) if result.gap < math.inf]:
        yield gradients, joint_gap(gradients)


def _has_shrunk(result: ResultPair) -> bool:
    """Noise makes the narrower side's gradient larger. Underflow and stalled sums lose it."""
    sizes = [finite_norm(v) / scale for v, scale in zip(result.values, result.scales, strict=True)]
    small, large = sorted((0, 1), key=sizes.__getitem__)
    is_narrower = unit(result.values[small].dtype) >= unit(result.values[large].dtype)
    return is_narrower and sizes[small] < (1 - RUINED / 2) * sizes[large]


def _part_for(op: Op, rerun: _Rerun) -> Part:
    """Of an op over lists, the member that writes the result."""
    parts = parts_of(op)
    own = (p for p in parts if any(v.storage == rerun.value.storage for v in p.output_values))
    return next(own, parts[0])
