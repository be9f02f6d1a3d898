"""Ascend's `npu_fusion_attention`, as the documentation of Ascend/op-plugin defines it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.attention import EVERYTHING, Attention, Band

# The batch, head and sequence axes. Where heads are folded into H, they count as unfolded.
AXES = {"BNSD": (0, 1, 2), "BSND": (0, 2, 1), "BSH": (0, 2, 1), "SBH": (1, 2, 0), "TND": (0, 2, 1)}
_FULL_MASK_MODES = (0, 1, 5)
_CORNER = 64


@dataclass(frozen=True)
class _Layout:
    name: str
    heads: int
    query_width: int

    def unpack(self, tensor: Tensor, heads: int) -> Tensor:
        """As `[batch, heads, length, size]`."""
        if self.name.endswith("H"):
            tensor = tensor.unflatten(-1, (heads, -1))
        return (tensor[None] if self.name == "TND" else tensor).permute(*AXES[self.name], 3)

    def pack(self, tensor: Tensor) -> Tensor:
        tensor = tensor.movedim((0, 1, 2), AXES[self.name])
        if self.name == "TND":
            return tensor[0]
        return tensor.flatten(-2) if self.name.endswith("H") else tensor

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        shared = self.heads * key.shape[-1] // self.query_width
        return [self.unpack(query, self.heads), *(self.unpack(t, shared) for t in (key, value))]


def _spans(ends: Tensor | list[int], total: int) -> list[slice]:
    """From cumulative lengths, which may end in zeros for sequences that take no part."""
    bounds = [0, *itertools.accumulate(ends.tolist() if isinstance(ends, Tensor) else ends, max)]
    if bounds[-1] != total:
        raise ValueError("the rows past the last sequence have no defined result")
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def _band(options: dict[str, Any], surplus: int, is_first: bool, is_last: bool) -> Band:
    """What a compressed mask stands for. `surplus` is how many more keys there are than queries."""
    mode = options["sparse_mode"]
    if mode == 4 or (mode == 7 and is_last) or (mode == 8 and is_first):
        return surplus - options["pre_tockens"], surplus + options["next_tockens"]
    return -math.inf, 0 if mode in (2, 8) else surplus


def _masking(
    options: dict[str, Any], queries: int, keys: int, place: int, count: int
) -> dict[str, Any]:
    """For sequence `place` of the `count` that are packed along one axis."""
    mask, mode = options["atten_mask"], options["sparse_mode"]
    if mask is None:  # the sparse mode then has no effect
        return {"band": EVERYTHING}
    if mode in _FULL_MASK_MODES:
        return {"hidden": mask[..., :queries, :keys].bool()}
    corner = mask[..., :_CORNER, :_CORNER].bool()
    if not torch.equal(corner, torch.ones_like(corner).triu(1)):
        raise ValueError(f"sparse_mode {mode} needs a mask that is True above its diagonal")
    masking: dict[str, Any] = {
        "band": _band(options, keys - queries, place == 0, place == count - 1)
    }
    if mode == 6 and options["prefix"]:
        packed = options["input_layout"] == "TND"
        prefix = options["prefix"][place : place + 1] if packed else options["prefix"]
        masking["prefix"] = torch.tensor(prefix).view(-1, 1, 1, 1)
    return masking


def _sequences(
    operands: list[Tensor], scale: float, options: dict[str, Any]
) -> Iterator[tuple[slice, Attention]]:
    """One for the whole batch, or in the TND layout one for each sequence."""
    query, key, value = operands
    spans = [(slice(None), slice(None))]
    if options["input_layout"] == "TND":
        rows = _spans(options["actual_seq_qlen"], query.shape[2])
        spans = list(zip(rows, _spans(options["actual_seq_kvlen"], key.shape[2]), strict=True))
        while len(spans) > 1 and all(span.start == span.stop for span in spans[-1]):
            spans.pop()
    pse, sink = options["pse"], options.get("sink")
    extras: dict[str, Any] = {
        "bias": None if pse is None else pse * scale,  # it is added before the scaling
        "sink": None if sink is None else sink.view(-1, 1, 1),
    }
    for place, (own, seen) in enumerate(spans):
        q, k, v = query[:, :, own], key[:, :, seen], value[:, :, seen]
        masking = _masking(options, q.shape[2], k.shape[2], place, len(spans))
        yield own, Attention(q, k, v, scale, **extras, **masking)


def _forward(query: Tensor, key: Tensor, value: Tensor, scale: float, **options: Any) -> Tensor:
    layout = _Layout(options["input_layout"], options["head_num"], query.shape[-1])
    sequences = _sequences(layout.operands(query, key, value), scale, options)
    return layout.pack(torch.cat([attention.forward() for _, attention in sequences], 2))


def _backward(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, scale_value: float, **options: Any
) -> list[Tensor | None]:
    layout = _Layout(options["input_layout"], options["head_num"], query.shape[-1])
    grad, saved = layout.unpack(dy, layout.heads), options["attention_in"]
    found: list[list[Any]] = []
    for rows, attention in _sequences(layout.operands(query, key, value), scale_value, options):
        out = (
            attention.forward() if saved is None else layout.unpack(saved, layout.heads)[:, :, rows]
        )
        found.append(attention.backward(grad[:, :, rows], out))
    *operands, _, sinks = zip(*found, strict=True)
    grad_sink = None if options.get("sink") is None else torch.stack(sinks).sum(0).flatten()
    return [*(layout.pack(torch.cat(pieces, 2)) for pieces in operands), None, grad_sink]


FORMULAS: dict[str, Callable[..., Any]] = {
    "npu.npu_fusion_attention": _forward,
    "npu.npu_fusion_attention_v3": _forward,
    "npu.npu_fusion_attention_grad": _backward,
    "npu.npu_fusion_attention_grad_v3": _backward,
}
