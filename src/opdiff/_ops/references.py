"""Formulas for ops that cannot be their own float64 reference.

Either the kernel has no float64 form, or it is fused and would repeat its logic errors there.
Each takes the op's arguments by name, and the op's record as `recorded`. It returns what the op
does, with None for scratch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._ops import (
    attention,
    collectives,
    dropout,
    fake_quantising,
    norms,
    npu,
    npu_attention,
    npu_decoding,
    npu_experts,
    optimizers,
)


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


def _split_qkv(qkv: Tensor, qkv_bias: Tensor, num_heads: int, **_: Any) -> tuple[Tensor, ...]:
    query, key, value = (qkv + qkv_bias).unflatten(-1, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
    return query * query.shape[-1] ** -0.5, key, value


def _int_mm(self: Tensor, mat2: Tensor, **_: Any) -> Tensor:
    product = self.double() @ mat2.double()  # exact, up to 2**39 terms
    return product if self.is_floating_point() else product.int()


def _int8_weight_mm(self: Tensor, mat2: Tensor, scales: Tensor, **_: Any) -> Tensor:
    return self @ mat2.double().T * scales


def _scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    product = (self * scale_a) @ (mat2 * scale_b)
    return product if bias is None else product + bias


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """`offs` cuts a matrix into groups: along the summed dimension if both operands are one."""
    if offs is None:
        return self @ mat2
    cuts, is_summed = offs.tolist()[:-1], self.dim() == mat2.dim()
    left = self.tensor_split(cuts, int(is_summed)) if self.dim() == 2 else self.unbind()
    right = mat2.tensor_split(cuts, int(not is_summed)) if mat2.dim() == 2 else mat2.unbind()
    products = [a @ b for a, b in zip(left, right, strict=True)]
    return torch.stack(products) if is_summed else torch.cat(products, self.dim() - 2)


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm": _grouped_mm,
    "aten._scaled_mm": _scaled_mm,
    "aten._int_mm": _int_mm,
    "aten._weight_int8pack_mm": _int8_weight_mm,
    **attention.FORMULAS,
    **collectives.FORMULAS,
    **dropout.FORMULAS,
    **fake_quantising.FORMULAS,
    **norms.FORMULAS,
    **npu.FORMULAS,
    **npu_attention.FORMULAS,
    **npu_decoding.FORMULAS,
    **npu_experts.FORMULAS,
    **optimizers.FORMULAS,
    "aten.mkldnn_rnn_layer": _lstm_layer,
    "aten.mkldnn_rnn_layer_backward": _lstm_layer_backward,
    "aten._transform_bias_rescale_qkv": _split_qkv,
    "aten.log_sigmoid_backward": _log_sigmoid_backward,
}
