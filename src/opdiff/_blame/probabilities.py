"""For results that are log-probabilities: the gap of each token, and the KL divergence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opdiff._findings import SIDES, LogProbabilities
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.parting import is_plain
from opdiff._match.results import ResultPair
from opdiff._ops import traits
from opdiff._trace import Value

_NORMALISED = 0.1  # how far from 0 a row's logsumexp may be, in 16 bits
_LISTED, _RESULTS = 4096, 4


def _are_logs(graph: Graph, value: Value) -> bool:
    """Picked, in any way, from a log-softmax, the log of a softmax, or a logit less a logsumexp."""
    names = set[str]()
    pending, seen = [value], {value.version}
    while pending and len(seen) < _LISTED:
        for part in graph.writing_parts(pending.pop()):
            name = traits.functional_name(part.op.name).removeprefix("aten.").lstrip("_")
            is_moving = traits.is_exact(part.op) or traits.role(part.op) == "move"
            names.add("" if is_moving else name)
            for each in filter(is_plain, part.dependencies):
                if (is_moving or name in ("log", "sub")) and each.version not in seen:
                    seen.add(each.version)
                    pending.append(each)
    return bool(names & {"log_softmax", "logsumexp"}) or {"log", "softmax"} <= names


def _by_token(result: ResultPair) -> tuple[Tensor, Tensor, bool]:
    """The gaps, the divergences, and whether those are estimates."""
    a, b = (value.peek().reshape(result.values[0].shape) for value in result.values)
    for dim in (each for each in reversed(range(a.dim())) if a.shape[each] > 1):
        if not a.float().logsumexp(dim).abs().max() < _NORMALISED:
            continue
        a, b = (each.movedim(dim, -1).reshape(-1, a.shape[dim]) for each in (a, b))
        top = a.argmax(-1, keepdim=True)
        rows = (
            (p.double().log_softmax(-1), q.double().log_softmax(-1))
            for p, q in zip(a.split(64), b.split(64), strict=True)
        )
        kl = torch.cat([(p.exp() * (p - q)).nan_to_num(0).sum(-1) for p, q in rows])
        return (b.gather(-1, top).double() - a.gather(-1, top)).flatten(), kl, False
    gaps = (b.double() - a).nan_to_num(0).flatten()
    return gaps, gaps.expm1() - gaps, True


def log_probabilities(links: Links, results: Sequence[ResultPair]) -> Iterator[LogProbabilities]:
    named = defaultdict(list)
    for result in results:
        if result.kind in ("output", "tensor") and all(map(is_plain, result.values)):
            named[result.name].append(result)
    differing = [own for own in named.values() if any(result.gap for result in own)]
    for own in differing[-_RESULTS:]:
        side = own[0].sides[0]
        values = [result.values[SIDES.index(side)] for result in own]
        if not _are_logs(links.graphs[side], values[0]) or any(v.peek().max() > 0 for v in values):
            continue
        each_gaps, each_kl, are_estimates = zip(*map(_by_token, own), strict=True)
        gaps, kl = torch.cat(each_gaps), float(torch.cat(each_kl).mean().clamp_min(0))
        sizes, listed = gaps.abs(), tuple(gaps[:_LISTED].tolist())
        figures = float(sizes.mean()), float(sizes.max()), int(sizes.argmax()), kl
        yield LogProbabilities(own[0].name, len(gaps), *figures, any(are_estimates), listed)
