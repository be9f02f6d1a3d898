"""Says why a job's tensor is not its share of the single process's, and on which rank."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opdiff._blame import explanations
from opdiff._blame.ranks import Placed
from opdiff._evidence.constants import argument_differences, is_round, is_same_number
from opdiff._evidence.metrics import Tolerance, measure, norm
from opdiff._findings import Finding
from opdiff._findings.wording import number, op_list
from opdiff._graph.graph import Graph
from opdiff._graph.jobs import Job, listed
from opdiff._match.shards.fitting import Fit, Fitter
from opdiff._match.shards.pairing import is_plumbing
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64
from opdiff._trace import Op, Value

_LASTING_SHARE, _FAR_PAST = 0.1, 100


@dataclass(frozen=True, eq=False)
class Misfit:
    """The first op of a chain whose outputs do not fit. `fits` has the ranks that are off."""

    op: Op
    twins: Mapping[int, Op]
    fits: Mapping[int, Fit]
    allowed: float

    def lasts_in(self, apart: float) -> bool:
        """Whether a later distance is still this one. That of a wrong layout ends in rounding."""
        first = max((fit.apart for fit in self.fits.values()), default=math.inf)
        return apart > max(first * _LASTING_SHARE, self.allowed * _FAR_PAST)


def _evidence(fit: Fit) -> str:
    wanted, got = as_float64(fit.wanted), as_float64(fit.got)
    factor = norm(got) / max(norm(wanted), 1e-300)
    if abs(factor - 1) > 1e-3 and norm(got - factor * wanted) < 1e-3 * fit.apart * norm(got):
        return f"{number(factor, 4)} times the reference's"
    return f"{number(fit.apart)} from the reference's in relative L2"


def _first_off(fits: Mapping[int, Fit]) -> tuple[int, Fit]:
    """The lowest of the ranks that are about as far off as any."""
    worst = max(fit.apart for fit in fits.values())
    return next((rank, fit) for rank, fit in fits.items() if fit.apart >= worst / 2)


def other_argument(op: Op, twins: Mapping[int, Op], drift: float) -> Placed | None:
    for rank, twin in twins.items():
        differing = argument_differences(
            op,
            twin,
            lambda a, b: (
                is_same_number(a, b)
                or (not (is_round(a) or is_round(b)) and math.isclose(a, b, rel_tol=drift))
            ),
        )
        if plain := next((each for each in differing if each.is_plain), None):
            return Placed.on(rank, explanations.argument(twin, plain, None))
    return None


@dataclass(frozen=True)
class Explainer:
    """`pairs` has each rank's op for each of the single process's."""

    single: Graph
    job: Job
    pairs: Mapping[int, Mapping[int, int]]
    fitter: Fitter
    allowed_for: Callable[[Value], float]
    _repeats: dict[int, tuple[int, Placed] | None] = field(default_factory=dict)

    def explain(self, mismatch: Misfit) -> Placed:
        op, twins = mismatch.op, mismatch.twins
        rank, fit = _first_off(mismatch.fits)
        if op.rng is not None:
            return Placed.on(rank, explanations.random("candidate", twins[rank], op))
        if found := other_argument(op, {r: twins[r] for r in (rank, *fit.layout.ranks)}, 0.0):
            return found
        inputs = {member: traits.read_inputs(twin) for member, twin in twins.items()}
        for place, value in traits.read_inputs(op).items():
            parts = {member: own[place] for member, own in inputs.items() if place in own}
            is_final = op.phase != "backward" and bool(value.label or op.phase == "optimizer")
            fits = self.fitter.fit(value, parts, is_final=is_final)
            if off := {r: f for r, f in fits.items() if f.apart > self.allowed_for(value)}:
                member, first = _first_off(off)
                return self.explain_value(value, member, parts[member], twins[member], first)
        if op.step not in self._repeats:
            self._repeats[op.step] = self._first_repeat(op.step)
        if (repeat := self._repeats[op.step]) and repeat[0] <= op.index:
            return repeat[1]
        whose = f"Summed over {listed(fit.layout.ranks)}, its" if fit.layout.ranks[1:] else "Its"
        message = (
            f"{whose} result is {_evidence(fit)}, where its inputs explain "
            f"{number(mismatch.allowed, 1)}. Each rank's inputs are a share of the reference's, so "
            "the ranks may hold the same share, or a sum or a statistic across them is missing."
        )
        metrics = measure(fit.wanted, fit.got, Tolerance())
        return Placed.on(
            rank, Finding.at(twins[rank], "candidate", "structure", message, metrics=metrics)
        )

    def _first_repeat(self, step: int) -> tuple[int, Placed] | None:
        """Where the step first reads data that ranks were given alike, as without a sampler."""
        traces = self.job.traces
        for index in sorted(set.intersection(*map(set, self.pairs.values()))):
            if (op := self.single.trace[index]).step != step or op.phase != "forward":
                continue
            twins = {rank: traces[rank][pairs[index]] for rank, pairs in self.pairs.items()}
            inputs = {rank: traits.read_inputs(twin) for rank, twin in twins.items()}
            for place, whole in traits.read_inputs(op).items():
                parts = {rank: own[place] for rank, own in inputs.items() if place in own}
                if ranks := self.fitter.repeated_share(whole, parts):
                    message = (
                        f"An input ({parts[ranks[1]]}) is the same share of the reference's "
                        f"({whole}) on {listed(ranks)}, and another share is on no rank. A "
                        "`DistributedSampler` may be missing."
                    )
                    details = {"tensor": whole.label or None}
                    found = Finding.at(
                        twins[ranks[1]], "candidate", "input", message, details=details
                    )
                    return index, Placed.on(ranks[1], found)
        return None

    def explain_value(self, whole: Value, rank: int, own: Value, reader: Op, fit: Fit) -> Placed:
        """No paired op made the difference, so the data did, or ops that only one side runs."""
        metrics = measure(fit.wanted, fit.got, Tolerance())
        graph, pairs = Graph("candidate", self.job.traces[rank]), self.pairs[rank]
        mine, theirs = _detour(graph, own, set(pairs.values())), _detour(self.single, whole, pairs)
        written = [op for op in mine if not is_plumbing(op)]
        exchanged = [op for op in mine if op.kind == "collective"]
        is_data = self.single.writer(whole) is None or not (mine or theirs or own.writer)
        if not written and (is_data or (whole.label and not theirs)):
            name = f"`{whole.label}`" if whole.label else "An input"
            message = (
                f"{name} ({own}) is no share of the reference's ({whole}). The closest one is "
                f"{number(fit.apart)} away in relative L2."
            )
            details = {"tensor": whole.label or None}
            found = Finding.at(reader, "candidate", "input", message, details=details)
            return Placed.on(rank, found)
        culprit = written[0] if written else exchanged[-1] if exchanged and not theirs else reader
        message = (
            f"The rank runs {op_list(mine)} where the reference runs {op_list(theirs)}. "
            f"What comes of it is {_evidence(fit)}."
        )
        return Placed.on(
            rank, Finding.at(culprit, "candidate", "structure", message, metrics=metrics)
        )


def _detour(graph: Graph, value: Value, paired: Mapping[int, int] | set[int]) -> list[Op]:
    """The computing ops between the value and the paired ones that it comes from."""
    step = writer.step if (writer := graph.writer(value)) else 0
    indices = graph.upstream(
        [value], lambda v: v.writer not in paired and graph.trace[v.writer or 0].step == step
    )
    return [op for op in map(graph.trace.__getitem__, indices) if traits.role(op) == "compute"]
