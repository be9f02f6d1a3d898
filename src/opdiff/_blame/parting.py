"""Sharpens a `structure` finding: the op that first makes numbers which the other side lacks."""

import dataclasses
import math
from typing import Any

import numpy as np

from opdiff._blame.origins import with_origin
from opdiff._blame.relations import relation, whereabouts
from opdiff._blame.structure import IN_THE_END, called_otherwise
from opdiff._evidence.metrics import gap
from opdiff._findings import SIDES, Finding, Place, Side
from opdiff._findings.wording import number, other
from opdiff._graph.results import Result
from opdiff._match.factors import Factor, mending_factor
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.parting import Parting, Way, only_moves, only_reshapes, parting_behind
from opdiff._ops import traits
from opdiff._trace import Op, Value
from opdiff._trace.model import NAMED

_NOTHING = 1e-6  # a factor


def sharpened(links: Links, pairing: Pairing, findings: list[Finding]) -> list[Finding]:
    """Whole tensors show only where the sides' ops cease to agree, which may be a fair rewrite."""
    both = [tuple(each.results.values()) for each in pairing.mismatches if len(each.results) == 2]
    first = next((each for each in findings if each.cause != "kernel"), None)
    if first and first.cause == "argument":
        return [with_origin(links, f, None) if f is first else f for f in findings]
    if not (pairing.twins and both and first and _is_about_ops(links, first)):
        return findings
    both.sort(key=lambda results: _lateness(links, results[1].value))
    a, b = both[0]
    right = [each.values for each in pairing.pairs if each.sides == SIDES]
    if (parting := parting_behind(links, pairing.twins, (a.value, b.value), right)) is None:
        return findings
    found = dataclasses.replace(first, message=first.message.partition(IN_THE_END)[0].rstrip())
    if not _is_an_edit(links, first):
        found = _at_the_line(links, parting, both, found)
    found = _badly_quantised(links, parting) or with_origin(links, found, parting)
    effect, details = _effect(parting, b)
    message, details = f"{found.message} {effect}", {**found.details, **details}
    found = dataclasses.replace(found, message=message, details=details)
    echoes = [f for f in findings if f is first or _is_about_ops(links, f)]
    return [found, *(f for f in findings if f not in echoes)]


def _lateness(links: Links, value: Value) -> tuple[int, bool, int]:
    """A gradient follows from the forward pass, even if it is complete before the loss is."""
    op = links.graphs["candidate"].writer(value)
    return (op.step, op.phase == "backward", op.index) if op else (-1, False, -1)


def _is_about_ops(links: Links, finding: Finding) -> bool:
    """And not about a draw, or about a result that only one side has."""
    op = links.graphs[finding.side].trace[finding.index]
    is_lone = finding.details.keys() & {"lost", "parameters", "outside_torch"}
    return finding.cause == "structure" and not is_lone and op.rng is None


def _is_an_edit(links: Links, finding: Finding) -> bool:
    """Whether the sides run one code up to this line, and again after it."""
    trace = links.graphs[finding.side].trace
    if finding.side == "reference" and only_moves(trace[finding.index]):
        return False
    op = trace[finding.index]
    is_view = links.is_rewritten and traits.role(op) == "view"
    if is_view and (links.graphs[other(finding.side)].runs(op) or _is_in_pieces(links)):
        return False
    computing = np.flatnonzero(links.graphs[finding.side].have_role("compute"))
    before, after = np.split(computing, [computing.searchsorted(finding.index)])
    unlinked = before[~links.linked[finding.side][before]].tolist()
    if any(trace[index].source != finding.source for index in unlinked):
        return False
    later = [at for at in after.tolist() if trace[at].source != op.source]
    if not later and (finding.side == "candidate" or links.graphs["candidate"].runs(op)):
        return True
    # Where nothing runs after it, the line before must show that there is one code.
    near = (at for at in (*later, *before[::-1].tolist()) if trace[at].source != op.source)
    pair = next((links.pair(finding.side, at) for at in near), None)
    return bool(pair and pair.same_code)


def _is_in_pieces(links: Links) -> bool:
    """Whether one side calls its model more often, and so has a fair reason to take slices."""
    calls = (
        {r.after for r in t.results if r.root != NAMED and not r.parameter} for t in links.traces
    )
    return len(set(map(len, calls))) > 1


def _at_the_line(
    links: Links, parting: Parting, results: list[tuple[Result, ...]], first: Finding
) -> Finding:
    """Where scaling one operand makes the twins equal, that is the line, whatever comes first."""
    way, scaled = parting.ways["candidate"], parting
    found = _first_source(links, parting, first)
    if found.cause != "structure":
        return found
    larger = next(((a.value, b.value) for a, b in results if b.value.numel > 1), None)
    if way.value.numel == 1 and larger:  # any factor would mend a loss
        scaled = parting_behind(links, parting.twins, larger) or parting
    if factor := mending_factor(scaled, "candidate"):
        return _by_a_factor(links, way, factor, found)
    return _with_a_missing_term(scaled, found)


def _first_source(links: Links, parting: Parting, first: Finding) -> Finding:
    """The side under test is preferred."""
    sources = {side: [each.op for each in way.sources] for side, way in parting.ways.items()}
    side: Side = "candidate" if sources["candidate"] else "reference"
    is_aside = first.side == "reference" or first.phase == "backward"
    if side == "reference" and is_aside and (last := _last_to_arrange(links, parting)):
        message = "The candidate makes no numbers of its own, and this gives its result."
        place = Place.of(sources[side][0], side) if sources[side] else _place_of(links, first)
        return Finding.at(last, "candidate", "structure", message, counterpart=place)
    if not sources[side] or (side == "reference" and first.side == "candidate"):
        return first
    op = sources[side][0]
    rival = min(sources[other(side)], key=lambda each: each.source != op.source, default=None)
    message = f"It is the {side}'s first op to make numbers that the {other(side)} never has."
    if entry := _entry(links, parting, side, op, rival):
        message = f"It lets in numbers that the {other(side)} has no use for, such as padding's."
        op = entry
    found = Finding.at(op, side, "structure", message, details={"lets_in": True} if entry else {})
    found = (called_otherwise(rival, op, None) if rival else None) or found
    return dataclasses.replace(found, counterpart=Place.of(rival, other(side)) if rival else None)


def _place_of(links: Links, finding: Finding) -> Place:
    return Place.of(links.graphs[finding.side].trace[finding.index], finding.side)


def _last_to_arrange(links: Links, parting: Parting) -> Op | None:
    """Of the lines that only the candidate runs. A reshape keeps the order, so it comes last."""
    graph, value = links.graphs["candidate"], parting.ways["candidate"].value
    base, views = graph.route(value)
    ops = [*(op for op, _ in views), *filter(None, [graph.writer(base)])]
    own = (op for op in ops if not links.graphs["reference"].runs(op))
    return min(own, key=only_reshapes, default=None)


def _entry(links: Links, parting: Parting, side: Side, source: Op, rival: Op | None) -> Op | None:
    """A line that both sides run, and that goes wrong on one only, was given more to work on."""
    way = parting.ways[side]
    if not links.graphs[other(side)].runs(source) or (rival and _is_one_line(rival, source)):
        return None
    if rival:
        return next((each.op for each in way.own if _is_one_line(each.op, rival)), None)
    views = links.graphs[side].route(way.value).views
    cuts = (op for op, at in views if op.output_values[at].numel < op.input_values[0].numel)
    return next(cuts, None)


def _is_one_line(left: Op, right: Op) -> bool:
    return bool(left.source and right.source and left.source.code == right.source.code)


def _by_a_factor(links: Links, way: Way, factor: Factor, found: Finding) -> Finding:
    trace, by = links.graphs["candidate"].trace, factor.value
    is_extra = abs(by) < _NOTHING
    ops = [(each.op, f"`{each.argument}`") for each in factor.operands]
    is_forward = not any(each.op.phase == "backward" for each in way.own)
    if is_forward and all(op.phase == "backward" for op, _ in ops):
        # The loss is wrong already, so the fault is in the op that this is the backward of.
        own = {each.op.index: each.op for each in way.own}
        if not (ops := [(own[op.forward], "output") for op, _ in ops if op.forward in own]):
            return found
    op, what = max(ops, key=lambda each: _likelihood(each[0], by))
    scaled = (value for each in factor.operands for value in each.op.values_of(each.argument))
    is_first = found.side == "candidate" and found.index in {v.writer for v in scaled}
    if is_first and not is_extra and _likelihood(op, by) < 0:  # nothing speaks for a later op
        op, what = trace[found.index], "output, as it is read,"
    change = f"Without its {what}" if is_extra else f"With its {what} times {number(by, 5)}"
    message = f"{change} in every run of this line, the sides would be equal."
    details = {"extra_term" if is_extra else "scale": by}
    place = found.counterpart if found.side == "candidate" else None
    return Finding.at(op, "candidate", "structure", message, details=details, counterpart=place)


def _with_a_missing_term(parting: Parting, found: Finding) -> Finding:
    if (factor := mending_factor(parting, "reference")) and abs(factor.value) < _NOTHING:
        op, name = factor.operands[-1]
        message = (
            f"{found.message} A term is missing: without the `{name}` of {op.name} at {op.source}, "
            "the reference would equal the candidate."
        )
        place = Place.of(op, "reference") if found.side == "candidate" else found.counterpart
        details = {**found.details, "missing_term": True}
        return dataclasses.replace(found, message=message, details=details, counterpart=place)
    return found


def _badly_quantised(links: Links, parting: Parting) -> Finding | None:
    for side, way in parting.ways.items():
        unfit = {q.code.storage: q for q in links.leaves.quantised[side] if not q.restored}
        ops = map(links.graphs[side].trace.__getitem__, way.route if unfit else ())
        uses = ((each, v) for each in ops for v in each.input_values if v.storage in unfit)
        for op, value in uses:
            weight, code, *_ = unfit[value.storage]
            message = (
                f"Its {code} is a quantised copy of the {other(side)}'s "
                f"`{weight.label or weight}`, but no scale and zero point that the {side} uses "
                "turn it back into that."
            )
            return Finding.at(op, side, "input", message, details={"quantised": weight.label})
    return None


def _likelihood(op: Op, factor: float) -> float:
    """A sum that should be a mean, or else the constant that the factor makes the roundest."""
    counts = {v.numel / max(op.output_values[0].numel, 1) for v in op.input_values[:1]} - {1}
    is_reduction = op.name in ("aten.sum", "aten.mean")
    if is_reduction and any(math.isclose(factor**s, n) for n in counts for s in (1, -1) if factor):
        return math.inf
    numbers = [x for x in traits.scalar_arguments(op).values() if type(x) in (int, float)]
    numbers = [x for x in numbers if x not in (0, 1) and traits.is_pointwise(op)]
    scale = 1 / factor if "div" in op.name and factor else factor
    return max((_digits(x) - _digits(x * scale) for x in numbers), default=-0.5)


def _digits(x: float) -> int:
    return next((n for n in range(1, 5) if math.isclose(float(f"{x:.{n}g}"), x, rel_tol=1e-7)), 5)


def _effect(parting: Parting, result: Result) -> tuple[str, dict[str, Any]]:
    a, b = (way.exact for way in parting.ways.values())
    (how, details), name, is_read = relation(a, b), result.name, result.is_read
    if how:
        text = f"In exact arithmetic, the candidate's `{name}` is {how}."
    elif a.shape != b.shape:
        shapes = f"{list(b.shape)} on the candidate, but {list(a.shape)} on the reference"
        text = f"`{name}` has shape {shapes}."
    else:
        apart = f"{number(gap(a, b))} apart in relative L2"
        text = f"Even in exact arithmetic, `{name}` is {apart}."
    if is_read:
        text += " opdiff does not see what Python does with that number."
    where = "" if parting.wrong is None else whereabouts(parting.wrong)
    return f"{text} {where}".rstrip(), {"result": name, **details}
