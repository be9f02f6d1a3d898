"""torch's own ops: the CPU's kernels, except where Ascend's are documented to differ."""

import functools
import math
import warnings

import numpy as np
import torch

from simulated_npu import memory, settings
from simulated_npu.dispatch import ATEN, kernel

aten = torch.ops.aten
# These only make another view, which the CPU's code does for any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_ON_METADATA = (*_VIEWS, "set_", "is_set_to")
_UNFINISHED = []


def _hf32(switch, tensor):
    """Ten bits of mantissa, rounded to nearest."""
    if not switch.allow_hf32 or tensor.dtype != torch.float32:
        return tensor
    mantissa, exponent = tensor.frexp()
    return torch.ldexp((mantissa.double() * 2048).round() / 2048, exponent).float()


def _product(left, right):
    """Adds its terms from the last, so that it does not round as the CPU does."""
    left, right = _hf32(settings.MATMUL, left), _hf32(settings.MATMUL, right)
    return left.flip(-1) @ right.flip(-min(right.dim(), 2))


def _addmm(bias, left, right, **scales):
    left, right = _hf32(settings.MATMUL, left), _hf32(settings.MATMUL, right)
    return torch.addmm(bias, left.flip(1), right.flip(0), **scales)


def _matmul_backward(grad, left, right, wanted):
    """As in op-plugin, only a matrix against a batch is summed here. Autograd sums the rest."""
    a, b = torch.atleast_2d(left), right[:, None] if right.dim() == 1 else right
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    grad = grad.reshape(*batch, a.shape[-2], b.shape[-1])
    for_left = for_right = None
    if wanted[0] and math.prod(a.shape[:-2]) == 1:
        rows = grad.movedim(-2, 0).flatten(1)
        for_left = _product(rows, b.mT.reshape(-1, b.shape[-2])).view(left.shape)
    elif wanted[0]:
        for_left = _product(grad, b.mT)
    if wanted[1] and math.prod(b.shape[:-2]) == 1:
        for_right = _product(a.flatten(0, -2).mT, grad.flatten(0, -2)).view(right.shape)
    elif wanted[1]:
        for_right = _product(a.mT, grad)
    return for_left, for_right


def _convolution(x, weight, *options):
    return aten.convolution(_hf32(settings.CONV, x), _hf32(settings.CONV, weight), *options)


def _convolution_backward(grad, x, weight, *options):
    rounded = (_hf32(settings.CONV, tensor) for tensor in (grad, x, weight))
    for_x, for_weight, for_bias = aten.convolution_backward(*rounded, *options)
    return for_x, for_weight, None if for_bias is None else grad.transpose(0, 1).flatten(1).sum(1)


def _layer_norm(x, shape, weight, bias, eps):
    """Its statistics are float32 even for 16-bit inputs."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
    out, mean, rstd = aten.native_layer_norm(x.to(wide), shape, weight, bias, eps)
    return out.to(x.dtype), mean, rstd


def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    wide = [None if t is None else t.to(mean.dtype) for t in (grad, x, weight, bias)]
    found = aten.native_layer_norm_backward(*wide[:2], shape, mean, rstd, *wide[2:], wanted)
    return tuple(
        None if gradient is None else gradient.to(like.dtype)
        for gradient, like in zip(found, (x, weight, bias), strict=True)
    )


def _dropout(x, p, train):
    if p in (0, 1) or train is False:
        keeps = p == 0 or train is False
        return x * keeps, torch.full(x.shape, keeps)
    bits = torch.rand(math.ceil(x.numel() / 128) * 128) >= p
    mask = torch.from_numpy(np.packbits(bits.numpy(), bitorder="little")).clone()
    return _dropout_backward(x, mask, 1 / (1 - p)), mask


def _dropout_backward(grad, mask, scale):
    if mask.dtype == torch.uint8:
        bits = np.unpackbits(np.array(mask.tolist(), np.uint8), bitorder="little")
        mask = torch.from_numpy(bits[: grad.numel()]).view(grad.shape)
    return grad * mask * scale


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    device, dtype = device or tensor.device, dtype or tensor.dtype
    if device.type == memory.DEVICE.type and dtype == torch.float64 != tensor.dtype:
        warnings.warn("The simulated NPU has no float64, and casts to float32.", stacklevel=1)
        dtype = torch.float32
    order = memory_format or torch.preserve_format
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=order).copy_(tensor)
    if device.type == "cpu" and non_blocking:
        _UNFINISHED.append((torch.zeros_like(copy), copy))
        return _UNFINISHED[-1][0]
    if device.type == "cpu":
        finish_copies()
    return copy


def finish_copies():
    """A non-blocking copy to the host arrives only when something waits for the device."""
    with torch._C._DisableTorchDispatch(), torch.inference_mode():
        while _UNFINISHED:
            torch.Tensor.copy_(*_UNFINISHED.pop())


_OWN = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_dropout.default: _dropout,
    aten.native_dropout_backward.default: _dropout_backward,
    aten._copy_from.default: lambda source, target, non_blocking=False: target.copy_(source),
}
if not settings.IS_COMPATIBLE:
    _OWN |= {
        aten.matmul.default: _product,
        aten.matmul_backward.default: _matmul_backward,
        aten.gelu.default: lambda x, **_: aten.gelu(x, approximate="tanh"),
        aten.gelu_backward.default: lambda g, x, **_: aten.gelu_backward(g, x, approximate="tanh"),
    }


def _cpu_ops():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CPU"
        ):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


for _op in {*_cpu_ops(), *_OWN}:
    if _op.overloadpacket.__name__ in _ON_METADATA:
        ATEN.impl(_op, functools.partial(_op.redispatch, memory.ON_CPU), "PrivateUse1")
    else:
        kernel(_op, _OWN.get(_op))
ATEN.impl(aten._to_copy.default, _to_copy, "PrivateUse1")
# So that `Module.to` moves parameters in place, and tied weights stay tied.
for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    ATEN.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, _key)
