"""Ops that return indices. Ties may break either way, so an index is judged by what it picks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.tables import names

_ALONG_A_DIMENSION = names("topk sort max min kthvalue median nanmedian mode cummax cummin")
_INDICES_ALONE = names("argmax argmin argsort")
POOLS = {  # and how many dimensions each pools
    "aten.max_pool2d_with_indices": 2,
    "aten.max_pool3d_with_indices": 3,
    "aten.adaptive_max_pool2d": 2,
    "aten.adaptive_max_pool3d": 3,
}
CHOICES = _ALONG_A_DIMENSION | _INDICES_ALONE | frozenset(POOLS)


def picked(
    name: str, arguments: Mapping[str, Any], outputs: dict[int, Tensor]
) -> dict[int, Tensor]:
    """`outputs` with indices replaced by the elements of `self` that they point at."""
    at = 0 if name in _INDICES_ALONE else 1
    if name not in CHOICES or at not in outputs or not arguments["self"].numel():
        return outputs
    source, indices, dim = arguments["self"].double(), outputs[at], arguments.get("dim", -1)
    if pooled := POOLS.get(name):
        source, indices, dim = source.flatten(-pooled), indices.flatten(-pooled), -1
    elif dim is None or not source.dim():
        source, indices, dim = source.flatten(), indices.flatten(), 0
    elif indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    if indices.dim() != source.dim() or indices.dtype not in (torch.int32, torch.int64):
        return outputs  # no kernel returns such indices
    valid = (indices >= 0) & (indices < source.shape[dim])
    chosen = source.gather(dim, indices * valid).masked_fill(~valid, math.nan)
    if name in ("aten.topk", "aten.sort", "aten.argsort") and indices.numel():
        ordered, order = indices.sort(dim)
        repeated = (
            ordered.diff(dim=dim, prepend=torch.full_like(ordered.narrow(dim, 0, 1), -1)) == 0
        )
        chosen = chosen.masked_fill(torch.zeros_like(valid).scatter(dim, order, repeated), math.nan)
    outputs = outputs | {at: chosen.reshape(outputs[at].shape)}
    if arguments.get("sorted") is False:
        return {position: tensor.sort(dim).values for position, tensor in outputs.items()}
    return outputs
