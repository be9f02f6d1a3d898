"""Walks the single process's ops, and holds the ranks' shares of each output against it.

A layout may be a guess, so an output that does not fit is only a suspect. It becomes a finding if
the difference reaches a module's output, a parameter, or a tensor that the run ends with.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import torch

from opdiff._findings import Coverage, Finding, Outcome, Side
from opdiff._judge import Progress, explanations
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import rms_of
from opdiff._judge.garbage import Garbage
from opdiff._judge.metrics import Tolerance, measure
from opdiff._judge.ranks import blame
from opdiff._judge.ranks.blame import Placed
from opdiff._judge.ranks.jobs import Job
from opdiff._judge.ranks.merging import merged
from opdiff._judge.ranks.sharded.explaining import Explainer, Mismatch, other_argument
from opdiff._judge.ranks.sharded.fitting import Fit, Fitter
from opdiff._judge.ranks.sharded.layouts import Placements
from opdiff._judge.ranks.sharded.pairing import keys_of, paired
from opdiff._judge.replay import Part, parts_of, plain_torch
from opdiff._judge.sketched.bounds import expected_error, margin, rounding_of
from opdiff._judge.sketched.errors import Errors
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Result, Trace, Value, Version
from opdiff._trace.folders import collectives

_SINGLE: Side = "reference"
_AGREEING = 0.3  # past this, tensors are not alike, whatever their inputs would excuse


class _Walk:
    def __init__(self, single: Trace, job: Job, tolerance: Tolerance) -> None:
        keys = keys_of(single)
        self.pairs = {rank: paired(keys, keys_of(trace)) for rank, trace in job.traces.items()}
        self.computing, self.fitted = len(keys), set[int]()
        self.found: dict[object, Placed] = {}
        self._single, self._job, self._tolerance = single, job, tolerance
        self._flow = Dataflow(_SINGLE, single)
        flows = {_SINGLE: self._flow}
        self._errors, self._garbage = Errors(flows), Garbage(flows)
        self._fitter = Fitter(job)
        self._placements = {r: Placements(t, r, job.world_size) for r, t in job.traces.items()}
        self._suspects: dict[Version, Mismatch] = {}
        self._rounding = 0.0  # of the job's narrowest dtype so far
        self._scalar_drift = 0.0  # of the numbers that Python has read out of tensors
        self._exchanged = {rank: _roundings(trace) for rank, trace in job.traces.items()}
        self._explainer = Explainer(self._flow, job, self.pairs, self._fitter, self._allowed_for)

    def judge(self, op: Op) -> None:
        if isinstance(op.returned, float):
            self._scalar_drift = max([self._scalar_drift, *map(self._error_of, op.input_values)])
        if traits.role(op) not in ("compute", "move") or self._garbage.explains_op(_SINGLE, op):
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
        if op.phase == "optimizer" and not self._tolerance.is_given:
            self._judge_settings(op, twins)

    def _judge_settings(self, op: Op, twins: Mapping[int, Op]) -> None:
        """A normalised step magnifies noise so much that another learning rate would hide in it."""
        if found := other_argument(op, twins, 16 * self._scalar_drift):
            self.found.setdefault((op.name, op.source, "argument"), found)

    def judge_results(self) -> None:
        """A module's outputs are complete on each rank, whatever ops made them."""
        theirs = {rank: _outputs(trace) for rank, trace in self._job.traces.items()}
        for key, results in _outputs(self._single).items():
            alike = {r: own[key] for r, own in theirs.items() if len(own[key]) == len(results)}
            for call, result in enumerate(results):
                self._judge_result(result.value, {r: own[call] for r, own in alike.items()})

    def _judge_result(self, value: Value, results: Mapping[int, Result]) -> None:
        if self._garbage.is_in([(_SINGLE, value)]) or self._tolerance.is_given:
            return
        parts = {rank: result.value for rank, result in results.items()}
        fits = self._fitter.fit(value, parts, is_final=bool(value.shape))
        rank = max(fits, key=lambda rank: fits[rank].apart, default=None)
        if rank is None:
            return
        apart, suspect = fits[rank].apart, self._suspects.get(value.version)
        if apart <= self._allowed_for(value) and not (suspect and suspect.lasts_in(apart)):
            return
        if suspect:
            self._convict(suspect)
        elif len(self._fitter.fit(value, parts, is_final=False)[rank].layout.ranks) == 1:
            last = self._job.traces[rank][max(results[rank].after - 1, 0)]
            found = self._explainer.explain_value(value, rank, parts[rank], last, fits[rank])
            self.found.setdefault(value.version, found)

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
        suspect: Mismatch | None,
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
            suspect = suspect or Mismatch(op, twins, off, allowed)
            is_end = self._flow.is_end(part) and value is op.output_values[0]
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

    def _convict(self, suspect: Mismatch) -> None:
        if suspect not in self.found and not self._flow.is_dead(suspect.op):
            self.found[suspect] = self._explainer.explain(suspect)

    def _past_tolerance(
        self, op: Op, twins: Mapping[int, Op], fits: Mapping[int, Fit]
    ) -> Mismatch | None:
        for rank, fit in fits.items():
            dtypes: list[torch.dtype] = [fit.wanted.dtype, twins[rank].output_values[0].dtype]
            limits = self._tolerance.resolved(*dtypes)
            if (metrics := measure(fit.wanted, fit.got, Tolerance(*limits))).share_off:
                found = explanations.past_tolerance(twins[rank], metrics, limits)
                self.found[op.index] = Placed.on(rank, found)
                return Mismatch(op, twins, {rank: fit}, 0.0)
        return None


def _roundings(trace: Trace) -> dict[float, int]:
    """Of each dtype that was exchanged, the first op. Gradients may be narrowed for the way."""
    firsts: dict[float, int] = {}
    for op in collectives(trace):
        for value in op.output_values:
            firsts.setdefault(unit(value.dtype), op.index)
    return firsts


def _outputs(trace: Trace) -> defaultdict[tuple[str, int], list[Result]]:
    found = defaultdict(list)
    for result in trace.results:
        if not result.parameter:
            found[result.name, trace[max(result.after - 1, 0)].step].append(result)
    return found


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
    outcomes = dict(checked) or {rank: _paired_only(walk, job, rank) for rank in job.traces}
    found = [each for rank, outcome in checked.items() for each in blame.placed(rank, outcome)]
    for finding in _of_the_reference(own):
        for rank, pairs in list(walk.pairs.items())[:1]:
            later = (at for index, at in pairs.items() if index >= finding.index)
            found.append(Placed(finding, rank, next(later, len(job.traces[rank]) - 1)))
    findings = blame.ordered(job, [*found, *walk.found.values()], are_sifted=False)
    share = f"{len(walk.fitted):,} of the reference's {walk.computing:,} computing ops"
    doubts = [f"The reference ended early: {single.ended_early}"] if single.ended_early else []
    if len(walk.fitted) < walk.computing / 2 or not walk.fitted:
        doubts.append(f"Only {share} have a counterpart in the job.")
    outcome = merged(outcomes, findings, doubts, [f"The ranks' shares were held against {share}."])
    basis = "held to the tolerance" if tolerance.is_given else "held to float64 and the reference"
    lengths = {_SINGLE: len(single), **outcome.trace_lengths}
    return dataclasses.replace(outcome, trace_lengths=lengths, basis=basis), outcomes
