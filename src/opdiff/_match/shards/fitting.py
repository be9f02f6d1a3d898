"""Measures how far each rank's tensor is from its share of the whole one."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from opdiff._evidence.metrics import differences, norm, relative
from opdiff._graph.exchanges import exchange_of
from opdiff._graph.jobs import Job
from opdiff._match.shards.layouts import Layout, possible_cuts
from opdiff._ops.numbers import as_float64, unit
from opdiff._trace import Value
from opdiff._trace.folders import collectives

_CERTAIN = 64  # roundings within which no other layout need be tried
_ALIKE = 0.05  # no two different shares are this close


class Fit(NamedTuple):
    """The tensors are the whole one's part, and the job's.

    `apart` is their L2 distance relative to the larger, and `error` relative to the whole one's
    size. Where a tensor is nothing but rounding noise, the job's may be far larger.
    """

    apart: float
    error: float
    layout: Layout
    wanted: Tensor
    got: Tensor


def _is_readable(value: Value) -> bool:
    return bool(value.numel) and not value.skipped and value.state == "initialised"


def _fit(whole: Tensor, size: float, layout: Layout, total: Tensor) -> Fit:
    """A shard counts against the whole tensor's typical element, since its own may all be small."""
    wanted = layout.part_of(whole)
    got = total if layout.divisor == 1 else as_float64(total) / layout.divisor
    theirs, mine, apart = map(norm, differences(wanted, got))
    theirs = max(theirs, size * math.sqrt(got.numel()))
    error = math.inf if apart and not theirs else relative(apart, theirs)
    return Fit(relative(apart, max(theirs, mine)), error, layout, wanted, got)


class Fitter:
    """Where no placement says how a tensor is laid out, takes the layout that fits best."""

    def __init__(self, job: Job) -> None:
        self._counts = [n for n in range(2, job.world_size + 1) if job.world_size % n == 0]
        self._groups: defaultdict[int, set[tuple[int, ...]]] = defaultdict(set)
        for rank, trace in job.traces.items():
            exchanges = filter(None, map(exchange_of, collectives(trace)))
            self._groups[rank] = {each.ranks for each in exchanges} | {tuple(job.traces)}
        self._is_whole = len(job.traces) == job.world_size
        self._last: dict[Hashable, Layout] = {}

    def fit(
        self,
        whole: Value,
        parts: Mapping[int, Value],
        *,
        is_final: bool,
        stated: Mapping[int, Layout | None] | None = None,
    ) -> dict[int, Fit]:
        """By rank, for those where it can be told. A tensor that `is_final` is no term of a sum."""
        readable = {rank: value for rank, value in parts.items() if _is_readable(value)}
        if not _is_readable(whole):
            return {}

        @functools.cache
        def total(ranks: tuple[int, ...]) -> Tensor | None:
            if len({readable[r].shape if r in readable else None for r in ranks}) > 1:
                return None
            terms = [readable[rank].peek() for rank in ranks]
            return functools.reduce(Tensor.add, map(as_float64, terms)) if terms[1:] else terms[0]

        tensor, fits = whole.peek(), {}
        size = norm(differences(tensor, tensor)[0]) / math.sqrt(whole.numel)
        for rank, value in readable.items():
            key = rank, whole.shape, value.shape, is_final
            layouts = self._layouts(key, rank, whole, value, is_final)
            if layout := (stated or {}).get(rank):
                layouts = iter([layout])
            certain = min(_CERTAIN * max(unit(whole.dtype), unit(value.dtype)), _ALIKE)
            certain *= whole.numel > 1  # the ranks' losses are often that close to their mean
            best = _best(layouts, total, functools.partial(_fit, tensor, size), certain)
            # With a rank missing, a term of a sum cannot be told from a wrong tensor.
            if best and (self._is_whole or is_final or layout or best.apart < _ALIKE):
                fits[rank], self._last[key] = best, best.layout
        return fits

    def repeated_share(self, whole: Value, parts: Mapping[int, Value]) -> list[int]:
        """Ranks that hold the same share, while another part of the whole is on no rank."""
        fits = self.fit(whole, parts, is_final=True)
        if not self._is_whole or fits.keys() != self._groups.keys():
            return []
        holders = defaultdict(list)
        for rank, fit in fits.items():
            holders[fit.layout.cuts].append(rank)
        ranks = max(holders.values(), key=len)
        if len(ranks) < 2 or sum(parts[each[0]].numel for each in holders.values()) >= whole.numel:
            return []
        # A constant, or a tensor that was expanded along the batch, fits every share.
        tensor, own = whole.peek(), parts[ranks[0]]
        cuts = possible_cuts(whole.shape, own.shape, self._counts)
        tried = (_fit(tensor, 0.0, Layout(each, ()), own.peek()) for each in cuts)
        return ranks if sum(fit.apart <= _ALIKE for fit in tried) == 1 else []

    def _layouts(
        self, key: Hashable, rank: int, whole: Value, own: Value, is_final: bool
    ) -> Iterator[Layout]:
        """The divisors are those of a loss that is the mean over a rank's own share of a batch."""
        if key in self._last:
            yield self._last[key]
        cuts = possible_cuts(whole.shape, own.shape, self._counts)
        groups = sorted(g for g in self._groups[rank] if len(g) > 1 and rank in g and not is_final)
        for ranks in ((rank,), *groups):
            for divisor in (1,) if is_final else (1, *self._counts):
                yield from (Layout(each, ranks, divisor) for each in cuts)


def _best(
    layouts: Iterator[Layout],
    total: Callable[[tuple[int, ...]], Tensor | None],
    fit: Callable[[Layout, Tensor], Fit],
    certain: float,
) -> Fit | None:
    best = None
    for layout in layouts:
        if (got := total(layout.ranks)) is not None:
            found = fit(layout, got)
            if best is None or found.apart < best.apart:
                best = found
            if best.apart <= certain:
                break
    return best
