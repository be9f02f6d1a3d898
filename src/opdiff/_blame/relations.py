"""Says how two versions of a result differ, where that is simple, and in which elements."""

import itertools
from typing import Any

import torch
from torch import Tensor

from opdiff._findings.wording import number, percent
from opdiff._ops.numbers import as_float64

_FIT = 1e-4  # of the difference, how much a simple relation may leave unexplained
_MOST_RANGES = 3


def relation(reference: Tensor, candidate: Tensor) -> tuple[str, dict[str, Any]]:
    """What the candidate's is, as in "the reference's times 2", and the same as data."""
    a, b = as_float64(reference), as_float64(candidate)
    if a.numel() < 2 or a.is_complex() or b.is_complex() or not (a.sum() + b.sum()).isfinite():
        return "", {}
    slack = _FIT * float((a - b).norm() if a.shape == b.shape else a.norm())

    def is_it(guess: Tensor) -> bool:
        return guess.shape == b.shape and float((guess - b).norm()) <= slack

    if a.shape == b.shape and a.is_floating_point():
        factor, offset = float((a * b).sum() / a.square().sum()), float((b - a).mean())
        # An offset of numbers that are large and close together also fits a factor near 1.
        if is_it(a * factor) and not (abs(factor - 1) < _FIT and is_it(a + offset)):
            digits = next((n for n in range(5, 16) if number(factor, n) != "1"), 16)
            return f"the reference's times {number(factor, digits)}", {"factor": factor}
        if is_it(a + offset):
            return f"the reference's plus {number(offset, 5)}", {"offset": offset}
    for first, second in itertools.combinations(range(a.dim()), 2):
        if is_it(a.transpose(first, second)):
            text = f"the reference's with dimensions {first} and {second} swapped"
            return text, {"transposed": [first, second]}
    for dim, by in itertools.product(range(a.dim()) if a.shape == b.shape else (), (1, -1)):
        kept = a.shape[dim] - 1
        left, right = a.narrow(dim, int(by < 0), kept), b.narrow(dim, int(by > 0), kept)
        if kept > 1 and float((left - right).norm()) <= slack:
            return f"the reference's shifted by {by} along dimension {dim}", {"shifted": [dim, by]}
    if a.numel() == b.numel() and float((a.flatten() - b.flatten()).norm()) > slack:
        left, right = (each.reshape(-1).sort().values for each in (a, b))
        if float((left - right).norm()) <= slack:
            return "the reference's numbers in another order", {"permuted": True}
    return "", {}


def whereabouts(wrong: Tensor) -> str:
    """As an index of the smallest block that holds them all: `[0:2, :, 8:]`."""
    if wrong.all() or not wrong.any():
        return ""
    rows = (wrong.movedim(dim, 0).reshape(size, -1).any(1) for dim, size in enumerate(wrong.shape))
    ranges = [_ranges(row) for row in rows]
    share = percent(float(wrong.double().mean()))
    within = f", all within [{', '.join(ranges)}]" if set(ranges) != {":"} else ""
    return f"{share} of its elements differ{within}."


def _ranges(flags: Tensor) -> str:
    edges = torch.diff(flags, prepend=flags.new_zeros(1), append=flags.new_zeros(1))
    spans = edges.nonzero().view(-1, 2).tolist()
    if len(spans) > _MOST_RANGES:
        spans = [[spans[0][0], spans[-1][1]]]
    texts = (
        f"{start or ''}:{stop if stop < len(flags) else ''}"
        if stop > start + 1 or len(flags) == 1
        else str(start)
        for start, stop in spans
    )
    return " and ".join(texts)
