"""Formulas for the norms that only accelerators have, and the textbook steps of any norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._trace import Op


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def _batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
    **_: Any,
) -> tuple[Tensor, ...]:
    mean, variance, count = running_mean, running_var, input.numel() // input.shape[1]
    if training:
        mean = _channel_sums(input) / count
        variance = _channel_sums((input - _per_channel(mean, input)).square()) / count
        if running_mean is not None:
            running_mean.lerp_(mean, exponential_average_factor)
            running_var.lerp_(variance * count / (count - 1), exponential_average_factor)
    rstd = (variance + epsilon).rsqrt()
    out = (input - _per_channel(mean, input)) * _per_channel(rstd * weight, input)
    return out if bias is None else out + _per_channel(bias, input), mean, rstd


def _batch_norm_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    save_mean: Tensor,
    save_var: Tensor,
    **_: Any,
) -> tuple[Tensor, ...]:
    """Only training reaches this op. Despite its name, `save_var` is one over the deviation."""
    normalised = (input - _per_channel(save_mean, input)) * _per_channel(save_var, input)
    grad_weight, grad_bias = _channel_sums(grad_output * normalised), _channel_sums(grad_output)
    shared = _per_channel(grad_bias, input) + normalised * _per_channel(grad_weight, input)
    centred = grad_output - shared / (input.numel() // input.shape[1])
    return centred * _per_channel(save_var * weight, input), grad_weight, grad_bias


def _rms(x: Tensor, weight: Tensor | None, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    rstd = ((x * x.conj()).mean(list(range(-rank, 0)), keepdim=True) + eps).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


def _rms_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, rank: int, rstd: Tensor
) -> tuple[Tensor, Tensor | None]:
    rstd = rstd.reshape(*x.shape[:-rank], *[1] * rank)
    normalised, scaled = x * rstd, grad if weight is None else grad * weight
    along = (scaled * normalised).mean(list(range(-rank, 0)), keepdim=True)
    grad_weight = None if weight is None else (grad * normalised).sum_to_size(weight.shape)
    return (scaled - normalised * along) * rstd, grad_weight


def _fused_rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    eps: float | None,
    recorded: Op,
) -> tuple[Tensor, Tensor]:
    if eps is None:  # it then depends on the dtype that the op really ran in
        eps = torch.finfo(torch.promote_types(recorded.input_values[0].dtype, torch.float32)).eps
    return _rms(input, weight, len(normalized_shape), eps)


def _fused_rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    return _rms_backward(grad_out, input, weight, len(normalized_shape), rstd)


def _npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float, **_: Any) -> tuple[Tensor, ...]:
    return _rms(self, gamma, gamma.dim(), epsilon)


def _npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor, **_: Any
) -> tuple[Tensor, Tensor | None]:
    return _rms_backward(dy, self, gamma, gamma.dim(), rstd)


def _npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, **_: Any
) -> tuple[Tensor, ...]:
    return *_rms(x1 + x2, gamma, gamma.dim(), epsilon), x1 + x2


def normalising_steps(name: str, arguments: dict[str, Any]) -> list[Tensor]:
    """What a norm that is written by hand computes. torch's decompositions fold much of it away."""
    x, gain = arguments.get("input"), arguments.get("weight")
    if not isinstance(x, Tensor) or not x.numel():
        return []
    if name.endswith("layer_norm"):
        groups = x.flatten(-len(arguments["normalized_shape"]))
    elif name.endswith("group_norm"):
        groups = x.reshape(len(x), arguments.get("group") or arguments["num_groups"], -1)
    elif name.endswith("batch_norm"):
        x = x.transpose(0, 1)
        groups = x.reshape(len(x), -1)
    else:
        return []
    centred = groups - groups.mean(-1, keepdim=True)
    squares = centred.square()
    variance = squares.mean(-1, keepdim=True)
    spread = variance + arguments.get("eps", arguments.get("epsilon", 0))
    normalised = (centred / spread.sqrt()).view(x.shape)
    steps = [centred, squares, squares.sum(-1), variance, spread, spread.sqrt(), normalised]
    if gain is not None and not name.endswith("layer_norm"):
        normalised = normalised.movedim(int(name.endswith("group_norm")), -1)
    return steps if gain is None else [*steps, normalised * gain]


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.cudnn_batch_norm": _batch_norm,
    "aten.cudnn_batch_norm_backward": _batch_norm_backward,
    "aten.rms_norm": _fused_rms_norm,
    "aten._fused_rms_norm": _fused_rms_norm,
    "aten._fused_rms_norm_backward": _fused_rms_norm_backward,
    "npu.npu_rms_norm": _npu_rms_norm,
    "npu.npu_rms_norm_backward": _npu_rms_norm_backward,
    "npu.npu_add_rms_norm": _npu_add_rms_norm,
}
