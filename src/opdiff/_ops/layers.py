"""The textbook steps of the layers that torch runs as one op, and has no decomposition of."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from opdiff._ops.norms import normalising_steps


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
    **_: Any,
) -> list[Tensor]:
    """The last is its output."""
    steps = list[Tensor]()
    triples = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    for each in triples:
        steps += _linear(*each)
    q, k, v = (each.unflatten(-1, (num_head, -1)).transpose(1, 2) for each in steps[1::2])
    products, scale = q @ k.mT, q.shape[-1] ** -0.5
    scores = products * scale
    if mask is not None:  # type 1 hides keys, whoever asks
        hidden = mask[:, None, None] if mask_type == 1 else mask
        scores = scores.masked_fill(hidden != 0, -math.inf)
    mixed = ((weights := scores.softmax(-1)) @ v).transpose(1, 2).flatten(2)
    steps += [q * scale, products, products * scale, scores, weights]
    return [*steps, mixed, *_linear(mixed, proj_weight, proj_bias)]


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [product := x @ weight.mT, product + bias]


def _encoder_layer(
    src: Tensor, num_heads: int, use_gelu: bool, norm_first: bool, eps: float, **given: Any
) -> list[Tensor]:
    steps = list[Tensor]()

    def norm(x: Tensor, which: int) -> Tensor:
        weight, bias = given[f"norm_weight_{which}"], given[f"norm_bias_{which}"]
        arguments = {"input": x, "normalized_shape": x.shape[-1:], "weight": weight, "eps": eps}
        steps.extend(normalising_steps("layer_norm", arguments))
        steps.append(F.layer_norm(x, x.shape[-1:], weight, bias, eps))
        return steps[-1]

    def feed_forward(x: Tensor) -> list[Tensor]:
        wide = _linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        active = F.gelu(wide[-1]) if use_gelu else wide[-1].relu()
        return [*wide, active, *_linear(active, given["ffn_weight_2"], given["ffn_bias_2"])]

    def attend(x: Tensor) -> list[Tensor]:
        return _attention(x, x, x, num_heads, **given)

    x = src
    for which, block in enumerate((attend, feed_forward), 1):
        inner = block(norm(x, which) if norm_first else x)
        steps += [*inner, x := x + inner[-1]]
        x = x if norm_first else norm(x, which)
    return steps


STEPS: dict[str, Callable[..., list[Tensor]]] = {
    "aten._native_multi_head_attention": _attention,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
}
