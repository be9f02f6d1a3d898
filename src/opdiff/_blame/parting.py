"""Sharpens a `structure` finding: the op that first makes numbers which the other side lacks."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from opdiff._blame.origins import origin_of
from opdiff._blame.relations import relation, whereabouts
from opdiff._blame.structure import IN_THE_END, called_otherwise
from opdiff._findings import Finding, Place, Side
from opdiff._findings.wording import number, other
from opdiff._graph.results import Result
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.parting import Parting, only_moves, parting_behind


def sharpened(links: Links, pairing: Pairing, findings: list[Finding]) -> list[Finding]:
    """Whole tensors show only where the sides' ops cease to agree, which may be a fair rewrite."""
    both = [each for each in pairing.mismatches if len(each.results) == 2]
    first = next((each for each in findings if each.cause != "kernel"), None)
    if not (pairing.twins and both and first and _is_about_ops(links, first)):
        return findings
    a, b = min(both, key=lambda each: each.results["candidate"].value.version[1]).results.values()
    if (parting := parting_behind(links, pairing.twins, (a.value, b.value))) is None:
        return findings
    found = first if _is_an_edit(links, first) else _best(links, parting, first)
    effect, details = _effect(parting, b, pairing.twins.apart((a.value, b.value)))
    message = f"{found.message.partition(IN_THE_END)[0].rstrip()} {effect}"
    found = dataclasses.replace(found, message=message, details={**found.details, **details})
    echoes = [f for f in findings if f is first or _is_about_ops(links, f)]
    return [found, *(f for f in findings if f not in echoes)]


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
    computing = np.flatnonzero(links.graphs[finding.side].have_role("compute"))
    before, after = np.split(computing, [computing.searchsorted(finding.index)])
    unlinked = before[~links.linked[finding.side][before]].tolist()
    if any(trace[index].source != finding.source for index in unlinked):
        return False
    later = (op for op in map(trace.__getitem__, after.tolist()) if op.source != finding.source)
    pairs = [links.pair(finding.side, op.index) for op in itertools.islice(later, 1)]
    return all(pair and pair.same_code for pair in pairs)


def _best(links: Links, parting: Parting, first: Finding) -> Finding:
    """The side under test is preferred. An op that only moves numbers about makes none."""
    sources = {
        side: [each for each in own if not only_moves(each.op)]
        for side, own in parting.sources.items()
    }
    side: Side = "candidate" if sources["candidate"] else "reference"
    if not sources[side] or (side == "reference" and first.side == "candidate"):
        return first
    source, op = sources[side][0], sources[side][0].op
    rivals = [each.op for each in sources[other(side)]]
    rival = min(rivals, key=lambda each: each.source != op.source, default=None)
    message = f"It is the {side}'s first op to make numbers that the {other(side)} never has."
    found = Finding.at(op, side, "structure", message)
    found = (called_otherwise(rival, op, None) if rival else None) or found
    if origin := origin_of(links, parting, side, source):
        message = f"{found.message.partition(IN_THE_END)[0].rstrip()} {origin.sentence}"
        found = dataclasses.replace(found, message=message, origin=origin.place)
    return dataclasses.replace(found, counterpart=Place.of(rival, other(side)) if rival else None)


def _effect(parting: Parting, result: Result, apart: float) -> tuple[str, dict[str, Any]]:
    how, details = relation(*parting.results)
    (a, b), name, is_read = parting.results, result.name, result.is_read
    if how:
        text = f"In exact arithmetic, the candidate's `{name}` is {how}."
    elif a.shape != b.shape:
        shapes = f"{list(b.shape)} on the candidate, but {list(a.shape)} on the reference"
        text = f"`{name}` has shape {shapes}."
    else:
        text = f"Even in exact arithmetic, `{name}` is {number(apart)} apart on the two sides."
    if is_read:
        text += " opdiff does not see what Python does with that number."
    where = "" if parting.wrong is None else whereabouts(parting.wrong)
    return f"{text} {where}".rstrip(), {"result": name, **details}
