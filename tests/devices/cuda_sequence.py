"""CUDA's op sequence without a GPU: its real ops and derivatives, with CPU kernels written here.

A trace made this way shows the names, arguments and output shapes of a CUDA run, not its numbers.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from opdiff._quiet import no_warnings
from opdiff._trace.writer import TraceWriter

aten = torch.ops.aten
ATTENTION = "_scaled_dot_product_{}_attention".format


def _like_cuda(op, arguments, results):
    """Fills in the remaining outputs with noise, in the shapes that torch's meta kernel gives."""
    shapes = op(**tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))

    def noise(like):
        made = torch.empty(like.shape, dtype=like.dtype)
        return made.random_(100, generator=torch.Generator().manual_seed(id(like)))

    return (*results, *tree_map_only(torch.Tensor, noise, tuple(shapes[len(results) :])))


def _weights(query, key, is_causal, scale, attn_bias=None, **_):
    scores = torch.einsum("bhqd,bhkd->bhqk", query.float(), key.float()) * scale
    scores = scores if attn_bias is None else scores + attn_bias
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
    return scores.softmax(-1)


def _attention(op, value, **call):
    weights = _weights(**call).to(value.dtype)  # as the kernels do, for their second product
    out = (weights.float() @ value.float()).to(value.dtype)
    return _like_cuda(op, call | {"value": value}, [out])


def _attention_backward(op, query, key, value, **call):
    grad = call.get("grad_out", call.get("grad_out_")).float()
    weights = _weights(query, key, **call)
    scores = aten._softmax_backward_data(grad @ value.float().mT, weights, -1, torch.float32)
    scaled = scores * call["scale"]
    found = [
        g.to(query.dtype)
        for g in (scaled @ key.float(), scaled.mT @ query.float(), weights.mT @ grad)
    ]
    if "grad_input_mask" in call:
        found.append(scores.to(query.dtype) if call["grad_input_mask"][3] else None)
    return tuple(found)


def _batch_norm(op, **call):
    return *aten.native_batch_norm(*call.values()), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(op, input, grad_output, epsilon, reserveSpace, **saved):
    return aten.native_batch_norm_backward(
        grad_output, input, *saved.values(), True, epsilon, [True] * 3
    )


def _rms_norm(op, input, normalized_shape, weight, eps):
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rstd = (input.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (input * rstd * weight).to(input.dtype), rstd


def _rms_norm_backward(op, grad_out, input, normalized_shape, rstd, weight, output_mask):
    x, grad = input.float(), grad_out.float() * weight
    for_input = rstd * grad - x * rstd.pow(3) * (x * grad).mean(-1, keepdim=True)
    for_weight = (grad_out * (x * rstd)).flatten(0, -2).sum(0)
    return for_input.to(input.dtype), for_weight.to(weight.dtype)


KERNELS = {
    **{ATTENTION(kind): _attention for kind in ("flash", "efficient", "cudnn")},
    **{
        f"{ATTENTION(kind)}_backward": _attention_backward
        for kind in ("flash", "efficient", "cudnn")
    },
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


def _by_name(op, compute, spoil):
    def kernel(*args, **kwargs):
        named = {argument.name: argument.default_value for argument in op._schema.arguments}
        result = compute(op, **named | dict(zip(named, args, strict=False)) | kwargs)
        if spoil:
            spoil(result[0])
        return result

    return kernel


def _sdpa(kind):
    def call(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
        size, op = q.shape[-1], getattr(aten, ATTENTION(kind))
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": 1 / math.sqrt(size)}
        if kind == "flash":  # it pads the head size to a multiple of 8
            padded = (F.pad(t, (0, -size % 8)) if size % 8 else t for t in (q, k, v))
            return op(*padded, **options)[0][..., :size]
        if attn_mask is not None:
            additive = torch.where(attn_mask, 0.0, -math.inf).to(q.dtype)
            length = k.shape[2]  # and this one pads its bias
            attn_mask = F.pad(additive, (0, 8 - length % 8))[..., :length].expand(
                *q.shape[:3], length
            )
        return op(q, k, v, attn_mask, True, **options)[0]

    return call


@contextlib.contextmanager
def labelled_cuda():
    """Traces recorded inside say that their tensors were on `cuda:0`."""
    write = TraceWriter.layout

    def relabel(writer, layout):
        return write(writer, dataclasses.replace(layout, device="cuda:0"))

    with mock.patch.object(TraceWriter, "layout", relabel):
        yield


@contextlib.contextmanager
def as_on_cuda(attention="flash", spoiled=None):
    """`torch.nn.functional` calls the ops that it would on CUDA. `spoiled` maps ops to faults."""
    functions = {
        "scaled_dot_product_attention": _sdpa(attention),
        "batch_norm": lambda x, mean, var, w, b, *rest: aten.cudnn_batch_norm(
            x, w, b, mean, var, *rest
        )[0],
        "rms_norm": lambda *arguments: aten._fused_rms_norm(*arguments)[0],
        "dropout": lambda x, p, *_: aten.native_dropout(x, p, True)[0] if p else x,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        with no_warnings():  # about overriding a kernel
            for name, compute in KERNELS.items():
                kernel = _by_name(getattr(aten, name).default, compute, (spoiled or {}).get(name))
                library.impl(name, kernel, "CPU")
        with mock.patch.multiple(F, **functions), labelled_cuda():
            yield
