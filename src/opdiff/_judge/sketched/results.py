"""Judges what two sketched runs give in the end, once their ops have been judged."""

import math
from collections import defaultdict

from opdiff._findings import Drift
from opdiff._judge.estimates import Distance
from opdiff._judge.gradients import lone_gradient
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import on_sides
from opdiff._judge.pairs import ValuePair
from opdiff._judge.results import ResultPair
from opdiff._judge.sketched.automatic import AutomaticJudge
from opdiff._judge.sketched.departures import FALL, Departures
from opdiff._judge.sketched.ends import Ends

Measured = list[tuple[ResultPair, Distance | None]]


def judge_results(
    judge: AutomaticJudge, results: Measured, ends: Ends, ledger: Ledger, *, is_golden: bool
) -> None:
    departures = judge.departures
    for result, apart in results:
        if not judge.garbage.is_in(on_sides(result.values)):
            _judge_exit(departures, result.values, apart, result.name)
    twins, lost = ends.search(departures.are_twins)
    for values in twins:
        for side, value in on_sides(values):
            departures.clear(side, [value])
    sources = ([(end.side, end.value)] for end in lost)
    lost = [
        end
        for end, source in zip(lost, sources, strict=True)
        if not (judge.garbage.is_in(source) or departures.lineage.rerouted.reaches(source))
    ]
    for values in ends.rivals(lost):
        _judge_exit(departures, values, None, "last tensor")
    traces = (flow.trace for flow in departures.flows.values())
    if not judge.first_flip and (lone := lone_gradient(*traces)):
        ledger.add(lone)
    if departures.steering.derailed and not ledger.has_findings:
        ledger.add(departures.steering.derailed)
    if is_golden and not ledger.has_findings:
        for end in lost:
            for suspect in departures.lineage.suspects([(end.side, end.value)]):
                departures.convict(suspect)
    if is_golden and not ledger.has_findings:
        for finding in ends.omissions(lost):
            ledger.add(finding)


def _judge_exit(
    departures: Departures, values: ValuePair, apart: Distance | None, what: str
) -> None:
    sources = on_sides(values)
    lineage = departures.lineage
    suspect = next(iter(lineage.suspects(sources)), None)
    if lineage.inherits(sources):
        return
    has_fallen = suspect is None or (apart is not None and apart.relative < suspect.level / FALL)
    is_alike = values[0].shape == values[1].shape and has_fallen
    is_plain = suspect is None and departures.anchors.is_plain(*values)
    if is_plain or (apart and is_alike and departures.explains(values, apart)):
        for side, value in sources:
            departures.clear(side, [value])
    elif suspect or not lineage.rerouted.reaches(sources):
        departures.convict(suspect or departures.suspect([values], None, [], what))


def length_of(result: ResultPair, apart: Distance) -> float:
    """Identical tensors are never read, so their distance knows no size."""
    if apart.rms:
        return apart.rms * math.sqrt(result.values[0].numel)
    sketch = next(filter(None, (v.stored_sketch for v in result.values)), None)
    sketch = sketch or result.values[0].sketch()
    return sketch.norm if sketch else 0.0


def joint_gap(gradients: list[tuple[ResultPair, Distance]]) -> float:
    """All gradients as one vector, which is how an optimizer sees them."""
    worst = max(apart.relative for _, apart in gradients)
    if worst in (0, math.inf):
        return worst
    size = math.hypot(*(length_of(*entry) for entry in gradients))
    apart = math.hypot(*(length_of(*entry) * entry[1].relative for entry in gradients))
    return apart / size if size else 1.0


def drift_per_step(results: Measured) -> tuple[Drift, ...]:
    steps: defaultdict[int, list[tuple[ResultPair, Distance]]] = defaultdict(list)
    for result, apart in results:
        if apart:
            steps[result.step].append((result, apart))
    drifts = []
    for step, found in sorted(steps.items()):
        outputs = [apart.relative for result, apart in found if result.kind != "gradient"]
        gradients = [entry for entry in found if entry[0].kind == "gradient"]
        drifts.append(
            Drift(step, max(outputs, default=None), joint_gap(gradients) if gradients else None)
        )
    return tuple(drifts)
