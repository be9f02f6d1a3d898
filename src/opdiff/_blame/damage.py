"""How much harm rounding has done to the results, and which of them are ruined."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._check.budget import as_rows
from opdiff._evidence.chunking import CHUNK
from opdiff._evidence.distances import distance, rms_of
from opdiff._evidence.metrics import differences, is_all_finite, norm
from opdiff._findings import SIDES, Drift, Side
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.results import ResultPair
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, unit
from opdiff._thresholds import RUINED


def damage(result: ResultPair, got: Tensor, want: Tensor) -> float:
    """The relative distance: of the worst row for an output, of the whole tensor for the rest.

    For a weight it is that of the updates, which may be lost while the weight stays close. For
    integers it is the share that differs.
    """
    if got.shape != want.shape:
        return math.inf
    if not is_inexact(got.dtype):
        return float((as_comparable(got) != as_comparable(want)).double().mean())
    if result.kind == "weight" and result.start and result.start.shape == got.shape:
        got, want = (as_float64(tensor) - result.start.peek() for tensor in (got, want))
    lengths, dim = [], 1 if result.kind in ("output", "tensor") else None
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
    is_stored = not any(value.skipped for value in result.values)
    if result.kind == "gradient" or result.gap in (0, math.inf) or not is_stored:
        return result.gap
    reference, candidate = (value.peek() for value in result.values)
    return max(damage(result, candidate.reshape(reference.shape), reference), result.gap)


def joint_gap(results: Sequence[ResultPair]) -> float:
    """Of all as one vector, which is how an optimizer sees gradients."""
    if (worst := max((result.gap for result in results), default=0.0)) in (0, math.inf):
        return worst
    size = math.hypot(*(result.size for result in results))
    apart = math.hypot(*(result.gap * result.size for result in results))
    return min(apart / size, worst) if size else worst


def by_step(results: Iterable[ResultPair]) -> dict[int, list[ResultPair]]:
    steps = defaultdict(list)
    for result in results:
        steps[result.step].append(result)
    return dict(sorted(steps.items()))


def gradients_among(results: Iterable[ResultPair]) -> list[ResultPair]:
    """Both sides' gradients overflow in `GradScaler`'s first steps, and those are left out."""

    def overflow(result: ResultPair) -> bool:
        stored = (not v.skipped and is_all_finite(v) for v in result.values)
        return result.gap == math.inf and not result.result.is_end and not any(stored)

    found = (r for r in results if r.kind == "gradient" and not r.result.earlier)
    return [result for result in found if not overflow(result)]


def _chance(graphs: Mapping[Side, Graph], result: ResultPair) -> float:
    """How many times smaller a sum is than its terms would make it, by cancelling by chance."""
    side, value = result.sides[0], result.values[SIDES.index(result.sides[0])]
    graph = graphs[side]
    while value.numel == 1 and (op := graph.writer(value)) and op.input_values:
        if traits.functional_name(op.name) in ("aten.sum", "aten.mean"):
            terms = op.input_values[0]
            length = rms_of(graph.trace, terms) * math.sqrt(terms.numel)
            total = rms_of(graph.trace, value) * (terms.numel if "mean" in op.name else 1)
            return max(length / total, 1.0) if total else math.inf
        if len(inputs := [v for v in traits.read_inputs(op).values() if v.writer is not None]) != 1:
            break
        value = inputs[0]
    return 1.0


def weighed_gap(graphs: Mapping[Side, Graph], result: ResultPair) -> float:
    """A lone number that is a sum counts against its terms."""
    if result.elements > 1 or result.gap in (0, math.inf):
        return result.gap
    return result.gap / _chance(graphs, result)


class Ruin(NamedTuple):
    """One that is not `is_grave` is a gradient that is small beside the others."""

    result: ResultPair
    is_grave: bool = True


def ruins(graphs: Mapping[Side, Graph], results: Sequence[ResultPair]) -> Iterator[list[Ruin]]:
    """For each step that has any: the outputs first, and then the worst."""
    largest = 0.0  # gradients shrink as training converges, and their noise does not
    for own in by_step(results).values():
        outputs = (r for r in own if r.kind in ("output", "tensor") and r.gap)
        found = [Ruin(r) for r in outputs if _output_damage(graphs, r) > RUINED]
        gradients = gradients_among(own)
        if any(result.gap for result in gradients):
            largest = max(largest, math.hypot(*(result.size for result in gradients)))
            errors = {r: r.gap if r.gap == math.inf else r.gap * r.size for r in gradients}
            is_grave = math.hypot(*errors.values()) > RUINED * largest
            for result in sorted(errors, key=errors.__getitem__, reverse=True):
                if result.gap > RUINED:
                    found.append(Ruin(result, is_grave))
        if found:
            yield found


def _output_damage(graphs: Mapping[Side, Graph], result: ResultPair) -> float:
    if not is_inexact(result.values[1].dtype):
        return _share_chosen_otherwise(graphs, result)
    return damage_between_sides(result) if result.elements > 1 else weighed_gap(graphs, result)


def _share_chosen_otherwise(graphs: Mapping[Side, Graph], result: ResultPair) -> float:
    """Indices are no nearer for being neighbours. Ties may break either way, so where an op
    returns the values beside them, those answer for both."""
    graph = graphs[result.sides[0]]
    op = graph.writer(graph.route(result.values[SIDES.index(graph.side)]).base)
    if op and op.name in CHOICES and len(op.output_values) > 1:
        return 0.0
    if any(value.skipped for value in result.values):
        return result.gap
    reference, candidate = (as_comparable(value.peek()).reshape(-1) for value in result.values)
    return float((reference != candidate).double().mean())


def lost_updates(results: Sequence[ResultPair]) -> ResultPair | None:
    """The weight whose updates differ most, if those of all the weights of its dtype are ruined.

    That counts only once the weights are further apart than rounding them would leave them.
    """
    groups: defaultdict[float, dict[ResultPair, float]] = defaultdict(dict)
    for result in results:
        is_trained = result.kind == "weight" and result.sides == SIDES and not result.result.root
        if is_trained and result.start and (moved := distance(result.start, result.values[0])):
            rounding = max(unit(value.dtype) for value in result.values)
            groups[rounding][result] = moved.relative * moved.rms * math.sqrt(result.elements)
    for rounding, updates in groups.items():
        errors = {r: r.gap if r.gap == math.inf else r.gap * r.size for r in updates}
        is_ruined = math.hypot(*errors.values()) > RUINED * math.hypot(*updates.values())
        if is_ruined and joint_gap(list(updates)) > rounding:
            return max(errors, key=errors.__getitem__)
    return None


def drift_per_step(results: Sequence[ResultPair]) -> tuple[Drift, ...]:
    steps = by_step(result for result in results if result.kind != "weight")
    # A last `loss.item()` or a log line makes a step of its own, which holds no result.
    named = {step: own for step, own in steps.items() if any(r.kind != "tensor" for r in own)}
    return tuple(
        Drift(
            step,
            max((result.gap for result in outputs_among(own)), default=None),
            joint_gap(gradients) if (gradients := gradients_among(own)) else None,
        )
        for step, own in (named or steps).items()
    )


def outputs_among(results: Sequence[ResultPair]) -> list[ResultPair]:
    """The modules' outputs, or else the tensors that the program ends with, or else its numbers."""
    unnamed = [result for result in results if result.kind == "tensor"]
    tensors = [result for result in unnamed if result.elements > 1]
    return [result for result in results if result.kind == "output"] or tensors or unnamed


def gaps_before(links: Links, result: ResultPair) -> Iterator[tuple[int, float]]:
    """The candidate's linked ops on the way to the result, each with its distance."""
    route = set(
        links.graphs["candidate"].upstream([result.values[1]] * ("candidate" in result.sides))
    )
    exact = ((row.candidate_index, row.metrics.relative_l2) for row in links.differences)
    estimated = ((row.candidate_index, row.relative_l2) for row in links.estimates)
    for index, gap in itertools.chain(exact, estimated):
        if index in route and links.linked["candidate"][index]:
            yield index, gap


def first_far_apart(links: Links, result: ResultPair, bar: float) -> int | None:
    return next((index for index, gap in gaps_before(links, result) if gap >= bar), None)
