"""Formulas for ops that cannot be their own float64 reference.

Either the kernel has no float64 form, or it is fused and would repeat its logic errors there.
Each takes the op's arguments by name and returns what the op does, with None for scratch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    if tensor.dim() < 3 or tensor.shape[-3] in (1, query.shape[-3]):
        return tensor
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _attention_weights(
    query: Tensor,
    key: Tensor,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    scores = query @ _per_query_head(key, query).mT * _scale(query, scale)
    if attn_mask is not None:
        keeps = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if keeps else scores + attn_mask
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    no_keys = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(no_keys, 0).softmax(-1).masked_fill(no_keys, 0)


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    return _attention_weights(query, key, **options) @ _per_query_head(value, query)


def _attention_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    """Trusts the saved `out` but not `logsumexp`: a kernel must answer for relying on that."""
    weights = _attention_weights(query, key, **options)
    expected = (grad_out * out).sum(-1, keepdim=True)
    grad_scores = weights * (grad_out @ _per_query_head(value, query).mT - expected)
    grad_scores = grad_scores * _scale(query, options.get("scale"))

    def shared(gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient, -3, (key.shape[-3], -1)).sum(-3)

    grad_query = grad_scores @ _per_query_head(key, query)
    return grad_query, shared(grad_scores.mT @ query), shared(weights.mT @ grad_out)


def _lstm(tensors: list[Tensor], reverse: bool, has_biases: bool) -> tuple[Tensor, ...]:
    sequence, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = tensors
    projected = sequence @ input_weight.mT
    if has_biases:
        projected = projected + input_bias + hidden_bias
    outputs = []
    for step in projected.flip(0) if reverse else projected:
        enter, forget, proposal, leave = (step + hidden @ hidden_weight.mT).chunk(4, -1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * proposal.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if reverse else outputs), hidden, cell


def _tensors_first(arguments: dict[str, Any]) -> list[Tensor]:
    """The two LSTM schemas give their first seven arguments different names."""
    return list(arguments.values())[:7]


def _lstm_layer(**arguments: Any) -> tuple[Tensor, ...]:
    return _lstm(_tensors_first(arguments), arguments["reverse"], arguments["has_biases"])


def _lstm_layer_backward(**arguments: Any) -> tuple[Tensor | None, ...]:
    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        return _lstm(list(tensors), arguments["reverse"], arguments["has_biases"])

    outputs, pull_back, *_ = torch.func.vjp(forward, *_tensors_first(arguments))
    given = (arguments[name] for name in ("grad_output", "grad_hy", "grad_cy"))
    cotangents = tuple(
        torch.zeros_like(output) if gradient is None else gradient.reshape(output.shape)
        for output, gradient in zip(outputs, given, strict=True)
    )
    gradients: list[Tensor | None] = list(pull_back(cotangents))
    if not arguments["has_biases"]:
        gradients[3:5] = None, None
    return tuple(gradients)


def _log_sigmoid_backward(grad_output: Tensor, self: Tensor, **_: Any) -> Tensor:
    return grad_output * torch.sigmoid(-self)


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.scaled_dot_product_attention": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "aten.mkldnn_rnn_layer": _lstm_layer,
    "aten.mkldnn_rnn_layer_backward": _lstm_layer_backward,
    "aten.log_sigmoid_backward": _log_sigmoid_backward,
}
