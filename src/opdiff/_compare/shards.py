"""Walks the single process's ops, and holds the ranks' shares of each output against it.

A layout may be a guess, so an output that does not fit is only a suspect. It becomes a finding if
the difference reaches a module's output, a parameter, or a tensor that the run ends with.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from opdiff._blame import explanations, symptoms
from opdiff._blame import ranks as blame
from opdiff._blame.ranks import Placed
from opdiff._blame.shards import Explainer, Misfit, other_argument
from opdiff._check.replay import plain_torch
from opdiff._compare.merging import merged
from opdiff._evidence.bounds import expected_error, kind_of, margin, rounding_of
from opdiff._evidence.distances import distance, rms_of
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._findings import Coverage, Finding, Outcome, Progress, ResultGap, Side
from opdiff._graph.graph import Graph, garbage_read_by
from opdiff._graph.jobs import Job
from opdiff._graph.parts import Part, parts_of
from opdiff._graph.results import Result, are_named, results_of
from opdiff._graph.versions import Taint, inputs_of
from opdiff._match.errors import Errors
from opdiff._match.shards.fitting import Fit, Fitter
from opdiff._match.shards.layouts import Placements
from opdiff._match.shards.pairing import keys_of, paired
from opdiff._ops import sensitivity, traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import RUINED
from opdiff._trace import Op, Trace, Value, Version
from opdiff._trace.folders import collectives
from opdiff._trace.schema import PHASES

_SINGLE: Side = "reference"
_AGREEING = 0.3  # past this, tensors are not alike, whatever their inputs would excuse


class _Gap(NamedTuple):
    """The L2 norms of a result's error, of what that counts against, and of one rounding."""

    apart: float
    size: float
    rounding: float
    result: Result
    rank: int
    last: Op


class _Walk:
    def __init__(self, single: Trace, job: Job, tolerance: Tolerance) -> None:
        keys = keys_of(single)
        self.pairs = {rank: paired(keys, keys_of(trace)) for rank, trace in job.traces.items()}
        self.computing, self.fitted = len(keys), set[int]()
        self.found: dict[object, Placed] = {}
        self.shown: list[ResultGap] = []
        self.unfitted: list[Result] = []
        self._gaps: defaultdict[Hashable, list[_Gap]] = defaultdict(list)
        self._single, self._job, self._tolerance = single, job, tolerance
        self._graph = Graph(_SINGLE, single)
        graphs = {_SINGLE: self._graph}
        self._errors, self._garbage = Errors(graphs), Taint()
        self._fitter = Fitter(job)
        self._placements = {r: Placements(t, r, job.world_size) for r, t in job.traces.items()}
        self._suspects: dict[Version, Misfit] = {}
        self._rounding = 0.0  # of the job's narrowest dtype so far
        self._scalar_drift = 0.0  # of the numbers that Python has read out of tensors
        self._exchanged = {rank: _roundings(trace) for rank, trace in job.traces.items()}
        self._explainer = Explainer(self._graph, job, self.pairs, self._fitter, self._allowed_for)

    def judge(self, op: Op) -> None:
        if isinstance(op.returned, float):
            self._scalar_drift = max([self._scalar_drift, *map(self._error_of, op.input_values)])
        if traits.role(op) not in ("compute", "move"):
            return
        if garbage_read_by(op) or self._garbage.reaches(inputs_of((_SINGLE, op))):
            self._garbage.add_op(_SINGLE, op)
            return
        pairs = ((rank, pairs.get(op.index)) for rank, pairs in self.pairs.items())
        twins = {rank: self._job.traces[rank][at] for rank, at in pairs if at is not None}
        measured: list[tuple[Value, float]] = []
        for part in parts_of(op):
            carried = (self._suspects.get(value.version) for value in part.dependencies)
            suspect = next(filter(None, carried), None)
            for position, value in zip(part.outputs, part.output_values, strict=True):
                fits = self._fits(op, position, twins)
                self.fitted |= {op.index} if fits else set()
                apart = self._judge_output(part, position, twins, fits, suspect)
                measured += [(value, apart)] if apart is not None else []
        if len(measured) < len(traits.result_outputs(op)):
            self._errors.predict(_SINGLE, op)
        for value, apart in measured:
            self._errors.measured(_SINGLE, op, value, apart)
        # Ranks scale a loss by their share of the batch.
        is_scaling = op.phase != "optimizer" and kind_of(op) in sensitivity.SCALING
        if not (is_scaling or self._tolerance.is_given):
            self._judge_settings(op, twins)

    def _judge_settings(self, op: Op, twins: Mapping[int, Op]) -> None:
        """Another learning rate or epsilon could hide in the noise that is allowed."""
        if found := other_argument(op, twins, 16 * self._scalar_drift):
            self.found.setdefault((op.name, op.source, "argument"), found)

    def judge_results(self) -> None:
        """Each of the single process's results must be found in the job, in shares or whole."""
        graphs = {rank: Graph("candidate", trace) for rank, trace in self._job.traces.items()}
        named = are_named(self._single, *self._job.traces.values())
        theirs = {rank: _by_name(results_of(g, by_name=named)) for rank, g in graphs.items()}
        results = results_of(self._graph, by_name=named)
        has_updates = any(result.kind == "weight" and not result.root for result in results)
        has_gradients = has_updates or any(result.kind == "gradient" for result in results)
        for key, own in _by_name(results).items():
            alike = {r: named[key] for r, named in theirs.items() if len(named[key]) == len(own)}
            for call, result in enumerate(own):
                # What the optimizer or backward went on from is answered for by what they gave.
                is_needed = result.is_end and not (has_gradients and result.value.numel == 1)
                is_needed |= result.is_named
                is_spare = result.kind == "gradient" and not result.is_named
                if is_spare and (has_updates or _is_adjusted(result, results)):
                    continue
                shares = {rank: found[call] for rank, found in alike.items()}
                if not self._judge_result(result, shares, graphs) and is_needed:
                    self.unfitted.append(result)

    def _judge_result(
        self, result: Result, shares: Mapping[int, Result], graphs: Mapping[int, Graph]
    ) -> bool:
        """Returns whether it could be held against the job's."""
        value, parts = result.value, {rank: share.value for rank, share in shares.items()}
        fits = self._fitter.fit(value, parts, is_final=bool(value.shape))
        if not fits or self._garbage.reaches([(_SINGLE, value)]):
            return value.writer in self.fitted
        rank = max(fits, key=lambda rank: fits[rank].apart)
        fit, suspect = fits[rank], self._suspects.get(value.version)
        last = graphs[rank].maker(parts[rank])
        allowed = self._allowed_for(value)
        is_close = fit.apart <= allowed and not (suspect and suspect.lasts_in(fit.apart))
        if self._tolerance.is_given:
            limits = self._tolerance.resolved(value.dtype, parts[rank].dtype)
            is_close = not measure(fit.wanted, fit.got, Tolerance(*limits)).share_off
        if is_close:
            self.shown.append(ResultGap(result.name, result.kind, result.step, fit.apart, "values"))
            if not self._tolerance.is_given:
                self._judge_rounding(result, fit, rank, last)
        elif suspect and not self._tolerance.is_given:
            self._convict(suspect)
        elif self._is_summed_later(value, parts, rank, graphs[rank]):
            return False
        else:
            found = self._explainer.explain_value(value, rank, parts[rank], last, fit)
            self.found.setdefault(value.version, found)
        return True

    def _is_summed_later(
        self, value: Value, parts: Mapping[int, Value], rank: int, graph: Graph
    ) -> bool:
        """As FSDP's gradients are, which then have no name."""
        fit = self._fitter.fit(value, parts, is_final=False)[rank]
        return len(fit.layout.ranks) > 1 and graph.is_consumed(parts[rank])

    def _judge_rounding(self, result: Result, fit: Fit, rank: int, last: Op) -> None:
        """A result that is as close as its inputs explain may still be ruined."""
        value, apart = result.value, fit.apart
        if not is_inexact(value.dtype) or value.numel == 1:
            return
        size = rms_of(self._single, value) * math.sqrt(value.numel)
        if result.kind == "weight" and result.start and (moved := distance(result.start, value)):
            own = apart * size, moved.relative * size, unit(last.output_values[0].dtype) * size
        else:
            own = apart * size, size, 0.0
        group = (result.kind, result.step) if result.kind in ("gradient", "weight") else result
        self._gaps[group].append(_Gap(*own, result, rank, last))

    def judge_rounding(self) -> None:
        """Gradients count as one vector, and so do the updates of weights."""
        for gaps in () if self.found else self._gaps.values():
            apart, size, rounding = np.linalg.norm([gap[:3] for gap in gaps], axis=0).tolist()
            if apart > max(RUINED * size, rounding):
                *_, result, rank, last = max(gaps, key=lambda gap: gap.apart)
                found = symptoms.accumulated("candidate", last, result, apart / (size or apart))
                self.found[result] = Placed.on(rank, found)
                return

    def _fits(self, op: Op, position: int, twins: Mapping[int, Op]) -> dict[int, Fit]:
        whole = op.output_values[position]
        place = next((p for p, at in traits.output_places(op).items() if at == position), None)
        places = ((rank, traits.output_places(twin).get(place)) for rank, twin in twins.items())
        own = {rank: at for rank, at in places if at is not None}
        parts = {rank: twins[rank].output_values[at] for rank, at in own.items()}
        stated = {r: self._placements[r].layout(twins[r], at, whole.shape) for r, at in own.items()}
        exchanged = (u for r in own for u, at in self._exchanged[r].items() if at < twins[r].index)
        self._rounding = max(
            self._rounding, 0.0, *exchanged, *(unit(v.dtype) for v in parts.values())
        )
        # A norm for clipping is a sum across ranks. All else in the optimizer is theirs to keep.
        is_final = op.phase == "optimizer" and whole.numel > 1
        return self._fitter.fit(whole, parts, is_final=is_final, stated=stated)

    def _judge_output(
        self,
        part: Part,
        position: int,
        twins: Mapping[int, Op],
        fits: Mapping[int, Fit],
        suspect: Misfit | None,
    ) -> float | None:
        """Returns its distance, if that is what later ops inherit."""
        op, value = part.op, part.op.output_values[position]
        if fits and self._tolerance.is_given:
            suspect = suspect or self._past_tolerance(op, twins, fits)
        elif fits:
            allowed = self._allowed(part, position)
            apart = max(fit.apart for fit in fits.values())
            # One noisy input, such as a bias that Adam moved at random, would excuse a suspect too.
            lasts = suspect and (apart > _AGREEING or suspect.lasts_in(apart))
            if apart <= allowed and not lasts:
                error = max(fit.error for fit in fits.values())
                return error if is_inexact(value.dtype) else float(apart > 0)
            off = {rank: fit for rank, fit in fits.items() if fit.apart > allowed}
            suspect = suspect or Misfit(op, twins, off, allowed)
            is_end = (
                not any(map(self._graph.is_consumed, part.output_values))
                and value is op.output_values[0]
            )
            if off and (is_end or (op.phase == "optimizer" and value.numel > 1)):
                self._convict(suspect)
        if suspect:
            self._suspects[value.version] = suspect
        return None

    def _error_of(self, value: Value) -> float:
        return max(self._errors.of(_SINGLE, value), self._rounding * is_inexact(value.dtype))

    def _allowed(self, part: Part, position: int) -> float:
        trace, value = self._single, part.op.output_values[position]
        rounding = max(rounding_of(trace, part, position), 2 * self._rounding)
        size = rms_of(trace, value)
        expected = expected_error(trace, part, position, self._error_of, rounding, size)
        return margin(rounding) * expected

    def _allowed_for(self, value: Value) -> float:
        """Of a value whose own error is known. Collectives and casts may have added a little."""
        rounding = max(self._rounding, unit(value.dtype))
        return margin(rounding) * max(self._error_of(value), rounding * is_inexact(value.dtype))

    def _convict(self, suspect: Misfit) -> None:
        if suspect not in self.found and not self._graph.is_dead(suspect.op.index):
            self.found[suspect] = self._explainer.explain(suspect)

    def _past_tolerance(
        self, op: Op, twins: Mapping[int, Op], fits: Mapping[int, Fit]
    ) -> Misfit | None:
        for rank, fit in fits.items():
            dtypes: list[torch.dtype] = [fit.wanted.dtype, twins[rank].output_values[0].dtype]
            limits = self._tolerance.resolved(*dtypes)
            if (metrics := measure(fit.wanted, fit.got, Tolerance(*limits))).share_off:
                found = explanations.past_tolerance(twins[rank], metrics, limits)
                self.found[op.index] = Placed.on(rank, found)
                return Misfit(op, twins, {rank: fit}, 0.0)
        return None


def _roundings(trace: Trace) -> dict[float, int]:
    """Of each dtype that was exchanged, the first op. Gradients may be narrowed for the way."""
    firsts: dict[float, int] = {}
    for op in collectives(trace):
        for value in op.output_values:
            firsts.setdefault(unit(value.dtype), op.index)
    return firsts


def _by_name(results: Sequence[Result]) -> defaultdict[Hashable, list[Result]]:
    """A tensor without a name goes by the op and the code that made it."""
    found: defaultdict[Hashable, list[Result]] = defaultdict(list)
    for result in (each for each in results if each.kind != "state"):
        key = result.name.partition(" at ")[0], result.step, bool(result.earlier)
        found[key].append(result)
    return found


def _is_adjusted(gradient: Result, results: Sequence[Result]) -> bool:
    return any(result.earlier is gradient for result in results)


def _other_steps(single: Trace, job: Job) -> Iterator[Placed]:
    for rank, trace in job.traces.items():
        counts = [
            len({op.step for op in each.select("phase", PHASES.index("optimizer"))})
            for each in (single, trace)
        ]
        if counts[0] != counts[1] and not (single.ended_early or trace.ended_early):
            message = (
                f"The optimizer takes {counts[1]} steps on this rank, and {counts[0]} in the "
                "single process."
            )
            yield Placed.on(rank, Finding.at(trace[-1], "candidate", "structure", message))


def _of_the_reference(own: Outcome | None) -> list[Finding]:
    """Its kernels were checked as if it were a candidate."""
    findings = own.findings if own else ()
    return [dataclasses.replace(finding, side=_SINGLE) for finding in findings]


def _paired_only(walk: _Walk, job: Job, rank: int) -> Outcome:
    """With a tolerance, no op is replayed."""
    trace, compared = job.traces[rank], len(walk.fitted & walk.pairs[rank].keys())
    ops = sum(traits.role(op) in ("compute", "move") for op in trace)
    doubts = (f"It ended early: {trace.ended_early}",) if trace.ended_early else ()
    coverage = Coverage(ops, compared, {"unpaired": ops - compared}, 0, {})
    return Outcome((), coverage, {"candidate": len(trace)}, doubts)


def judge_sharded(
    single: Trace,
    own: Outcome | None,
    job: Job,
    checked: Mapping[int, Outcome],
    tolerance: Tolerance,
    progress: Progress,
) -> tuple[Outcome, dict[int, Outcome]]:
    """`own` and `checked` are what came of each trace alone. Returns the job's and each rank's."""
    with plain_torch():
        walk = _Walk(single, job, tolerance)
        for op in single:
            progress("Fitting shards", op.index, len(single))
            walk.judge(op)
        walk.judge_results()
        walk.judge_rounding()
    outcomes = dict(checked) or {rank: _paired_only(walk, job, rank) for rank in job.traces}
    found = [each for rank, outcome in checked.items() for each in blame.placed(rank, outcome)]
    for finding in _of_the_reference(own):
        for rank, pairs in list(walk.pairs.items())[:1]:
            later = (at for index, at in pairs.items() if index >= finding.index)
            found.append(Placed(finding, rank, next(later, len(job.traces[rank]) - 1)))
    findings = blame.ordered(
        job, [*found, *walk.found.values()] or _other_steps(single, job), are_sifted=False
    )
    share = f"{len(walk.fitted):,} of the reference's {walk.computing:,} computing ops"
    doubts = [f"The reference ended early: {single.ended_early}"] if single.ended_early else []
    if walk.unfitted or not walk.fitted:
        names = ", ".join(dict.fromkeys(result.name for result in walk.unfitted[:3]))
        doubts.append(
            f"The job's counterpart of the reference's {names or 'results'} could not be found. "
            f"{share} have one."
        )
    outcome = merged(outcomes, findings, doubts, [f"The ranks' shares were held against {share}."])
    basis = "held to the tolerance" if tolerance.is_given else "held to float64 and the reference"
    lengths = {_SINGLE: len(single), **outcome.trace_lengths}
    return dataclasses.replace(
        outcome, trace_lengths=lengths, basis=basis, results=tuple(walk.shown)
    ), outcomes
