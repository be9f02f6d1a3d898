"""Attention in plain arithmetic, and torch's fused attention ops in terms of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_BLOCK = 1 << 23  # scores held at a time, so that a long sequence fits in memory
Band = tuple[float, float]  # the least and the most that a key may lie after its query
EVERYTHING: Band = (-math.inf, math.inf)


@dataclass(frozen=True)
class Attention:
    """Tensors are `[..., heads, length, size]`, and several query heads may share a key's.

    `hidden` is True where a key is excluded. Keys before `prefix` are seen in spite of `band`.
    A `sink` is one more score for each head, whose weight goes to no value.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None = None
    hidden: Tensor | None = None
    band: Band = EVERYTHING
    prefix: Tensor | None = None
    sink: Tensor | None = None

    def forward(self) -> Tensor:
        value = self._per_query_head(self.value)
        return torch.cat([weights @ value for _, weights in self._blocks()], -2)

    def backward(self, grad: Tensor, out: Tensor, *, of_bias: bool = False) -> list[Tensor | None]:
        """For query, key, value, bias and sink.

        Trusts the saved `out` but not the saved softmax: a kernel must answer for relying on that.
        """
        key, value = map(self._per_query_head, (self.key, self.value))
        expected = (grad * out).sum(-1, keepdim=True)
        grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
        for_query, for_bias, for_sink = [], [], []
        for rows, weights in self._blocks():
            scores = weights * (grad[..., rows, :] @ value.mT - expected[..., rows, :])
            grad_key = grad_key + scores.mT @ self.query[..., rows, :] * self.scale
            grad_value = grad_value + weights.mT @ grad[..., rows, :]
            for_query.append(scores @ key * self.scale)
            for_bias += [scores] * of_bias
            for_sink.append((weights.sum(-1, keepdim=True) - 1) * expected[..., rows, :])
        return [
            torch.cat(for_query, -2),
            *(g.unflatten(-3, (self.key.shape[-3], -1)).sum(-3) for g in (grad_key, grad_value)),
            _summed_like(for_bias, self.bias),
            _summed_like(for_sink, self.sink),
        ]

    def _per_query_head(self, tensor: Tensor) -> Tensor:
        if tensor.dim() < 3 or self.query.dim() < 3 or self.query.shape[-3] <= tensor.shape[-3]:
            return tensor
        return tensor.repeat_interleave(self.query.shape[-3] // tensor.shape[-3], -3)

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        key, length = self._per_query_head(self.key), self.query.shape[-2]
        step = max(_BLOCK // max(math.prod(self.query.shape[:-2]) * key.shape[-2], 1), 1)
        for start in range(0, max(length, 1), step):
            rows = slice(start, min(start + step, length))
            scores = self._masked(self.query[..., rows, :] @ key.mT * self.scale, rows)
            if self.sink is not None:
                scores = torch.cat([scores, self.sink.expand(*scores.shape[:-1], 1)], -1)
            no_keys = (scores == -math.inf).all(-1, keepdim=True)
            weights = scores.masked_fill(no_keys, 0).softmax(-1).masked_fill(no_keys, 0)
            yield rows, weights[..., : key.shape[-2]]

    def _masked(self, scores: Tensor, rows: slice) -> Tensor:
        if self.bias is not None:
            scores = scores + _rows(self.bias, rows)
        if self.hidden is not None:
            scores = scores.masked_fill(_rows(self.hidden, rows), -math.inf)
        if self.band == EVERYTHING:
            return scores
        keys = torch.arange(scores.shape[-1], dtype=torch.float64)
        ahead = keys - torch.arange(rows.start, rows.stop)[:, None]
        outside = (ahead < self.band[0]) | (ahead > self.band[1])
        if self.prefix is not None:
            outside = outside & (keys >= self.prefix)
        return scores.masked_fill(outside, -math.inf)


def _rows(mask: Tensor, rows: slice) -> Tensor:
    return mask if mask.dim() < 2 or mask.shape[-2] == 1 else mask[..., rows, :]


def _summed_like(blocks: list[Tensor], like: Tensor | None) -> Tensor | None:
    return torch.cat(blocks, -2).sum_to_size(like.shape) if blocks and like is not None else None


def _described(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    scale: float | None = None,
    from_the_end: bool = False,
    **_: Any,
) -> Attention:
    mask = attn_bias if attn_mask is None else attn_mask
    hidden = ~mask if mask is not None and mask.dtype == torch.bool else None
    diagonal = key.shape[-2] - query.shape[-2] if from_the_end else 0
    return Attention(
        query,
        key,
        value,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        bias=mask if hidden is None else None,
        hidden=hidden,
        band=(-math.inf, diagonal) if is_causal else EVERYTHING,
    )


def _forward(**arguments: Any) -> Tensor:
    return _described(**arguments).forward()


def _backward(out: Tensor, **arguments: Any) -> list[Tensor | None]:
    grad = arguments["grad_out" if "grad_out" in arguments else "grad_out_"]
    of_bias = arguments.get("grad_input_mask", [False])[-1]
    return _described(**arguments).backward(grad, out, of_bias=of_bias)[:4]


def _from_the_end(formula: Callable[..., Any]) -> Callable[..., Any]:
    """CUDA's flash kernel alone lines a causal mask up with the last key, not the first."""
    return lambda **arguments: formula(**arguments, from_the_end=True)


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.scaled_dot_product_attention": _forward,
    "aten._scaled_dot_product_flash_attention_for_cpu": _forward,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _backward,
    "aten._scaled_dot_product_flash_attention": _from_the_end(_forward),
    "aten._scaled_dot_product_flash_attention_backward": _from_the_end(_backward),
    "aten._scaled_dot_product_efficient_attention": _forward,
    "aten._scaled_dot_product_efficient_attention_backward": _backward,
    "aten._scaled_dot_product_cudnn_attention": _forward,
    "aten._scaled_dot_product_cudnn_attention_backward": _backward,
    "aten._scaled_dot_product_fused_attention_overrideable": _forward,
    "aten._scaled_dot_product_fused_attention_overrideable_backward": _backward,
}
