"""Programs that run on the CPU or the simulated NPU. As a script, this records the NPU's sides.

The simulation cannot be unloaded, so the process that compares never imports it.
"""

import contextlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from faults import noisy, one_element, scaled
from torch import nn
from torch.nn import functional as F

import opdiff
from opdiff._quiet import no_warnings

npu = torch.ops.npu
PROGRAMS = {}


def program(*variants):
    """Each variant is a function's options, and is recorded as `function-options.h5`."""

    def register(function):
        for variant in variants or [()]:
            options = variant if isinstance(variant, tuple) else (variant,)
            PROGRAMS[name_of(function, *options)] = function, options
        return function

    return register


def name_of(function, *options):
    return "-".join(map(str, (function.__name__, *options)))


def data(device, *shapes, dtype="float32", grad=True):
    made = (torch.randn(shape).to(device, getattr(torch, dtype)) for shape in shapes)
    return [tensor.requires_grad_(grad) for tensor in made]


def finish(result):
    weights = torch.randn(result.shape).to(result.device)
    (result.float().tanh() * weights).sum().backward()


@contextlib.contextmanager
def spoiled(name, spoil):
    """Spoil the first output of one of the simulation's kernels."""
    namespace, _, op = name.partition("::")
    real = torch.library.get_kernel(name, "PrivateUse1")

    def faulty(keys, *args, **kwargs):
        result = real.call_boxed(keys, *args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) else result
        spoil(host := first.cpu())
        first.copy_(host)
        return result

    with torch.library._scoped_library(namespace, "IMPL") as library:
        with no_warnings():
            library.impl(op, faulty, "PrivateUse1", with_keyset=True)
        yield


def faulty_on(device, name, spoil):
    return spoiled(name, spoil) if device == "npu" and spoil else contextlib.nullcontext()


@program(
    *(
        (how, dtype)
        for how in ("causal", "boolean", "additive", "grouped")
        for dtype in ("float32", "bfloat16")
    ),
    ("dropout", "float32"),
)
def sdpa(device, how, dtype):
    shared = 2 if how == "grouped" else 4
    q, k, v = data(device, (2, 4, 9, 16), (2, shared, 9, 16), (2, shared, 9, 16), dtype=dtype)
    keeps = (torch.rand(2, 1, 1, 9) > 0.3).to(device)
    options = {
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": keeps},
        "additive": {"attn_mask": keeps.to(q.dtype)},
        "grouped": {"enable_gqa": True, "scale": 0.2},
        "dropout": {"dropout_p": 0.2},
    }[how]
    finish(F.scaled_dot_product_attention(q * 1.5, k, v, **options))


@program(
    "BNSD", "BSH", "SBH", "no scale", "no mask", "inverted mask", "wrong kernel", "wrong backward"
)
def ported_attention(device, how):
    """Attention as teams port it by hand, with the usual slips."""
    q, k, v = (2 * tensor for tensor in data(device, *[(2, 4, 9, 8)] * 3))
    if device == "cpu":
        return finish(F.scaled_dot_product_attention(q, k, v, is_causal=True))
    future = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    options = {"atten_mask": future, "scale": 8**-0.5} | {
        "no scale": {"scale": 1.0},
        "no mask": {"atten_mask": None, "sparse_mode": 2},
        "inverted mask": {"atten_mask": ~future},
    }.get(how, {})
    if order := {"BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3)}.get(how):
        folded = (tensor.permute(order).flatten(2) for tensor in (q, k, v))
        out = npu.npu_fusion_attention(*folded, 4, how, **options)[0]
        return finish(out.unflatten(2, (4, 8)).movedim((0, 1, 2, 3), order))
    name = "npu::npu_fusion_attention" + "_grad" * (how == "wrong backward")
    with faulty_on(device, name, "wrong" in how and scaled(1e-4)):
        return finish(npu.npu_fusion_attention(q, k, v, 4, "BNSD", **options)[0])


@program()
def one_line_for_both(device):
    """The two ops are paired, and nothing but their options shows that only one is causal."""
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=1.0)
    if device == "npu":
        attend = partial(npu.npu_fusion_attention, head_num=2, input_layout="BNSD", sparse_mode=2)
    out = attend(*data(device, *[(1, 2, 40, 8)] * 3, grad=False))
    (out[0] if device == "npu" else out).sum()


def rms(x, gamma, eps=1e-6):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * gamma).to(x.dtype)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


FUSED = {
    "rms_norm": (lambda x, t: rms(x, t[0, 0, 0]), lambda x, t: npu.npu_rms_norm(x, t[0, 0, 0])[0]),
    "rotary_mul": (
        lambda x, t: rotary(x, t.detach().cos(), t.detach().sin()),
        lambda x, t: npu.npu_rotary_mul(x, t.detach().cos(), t.detach().sin()),
    ),
    "swiglu": (lambda x, t: F.silu(x[..., :8]) * x[..., 8:], lambda x, t: npu.npu_swiglu(x)),
    "fast_gelu": (lambda x, t: x * (1.702 * x).sigmoid(), lambda x, t: npu.npu_fast_gelu(x)),
    "gelu": (lambda x, t: F.gelu(x), lambda x, t: npu.npu_gelu(x)),
    "scaled_masked_softmax": (
        lambda x, t: (x * 0.5).masked_fill(t > 1, -1e4).softmax(-1),
        lambda x, t: npu.npu_scaled_masked_softmax(x, t > 1, 0.5),
    ),
}


@program(*((name, how) for name in FUSED for how in ("float32", "bfloat16", "forward", "backward")))
def fused(device, name, how):
    dtype = how if "float" in how else "float32"
    x, table = data(device, (2, 3, 8, 16), (1, 1, 8, 16), dtype=dtype)
    op = f"npu::npu_{name}" + "_backward" * (how == "backward")
    with faulty_on(device, op, how != dtype and scaled(2e-5)):
        finish(FUSED[name][device == "npu"](x * 1.5, table))


@program("rotary", "attention")
def learned_positions(device, kind):
    """The gradients of these tables are not replayed, and must still raise no alarm."""
    x, cos, sin, bias = data(device, (2, 3, 8, 8), *[(1, 1, 8, 8)] * 2, (1, 3, 8, 8))
    if kind == "rotary":
        finish((npu.npu_rotary_mul if device == "npu" else rotary)(x, cos, sin))
    elif device == "npu":
        finish(npu.npu_fusion_attention(x, x * cos, x * sin, 3, "BNSD", bias, scale=0.25)[0])
    else:
        finish(F.scaled_dot_product_attention(x, x * cos, x * sin, bias * 0.25, scale=0.25))


@program()
def other_epsilon(device):
    x, gamma = data(device, (6, 16), (16,))
    finish(npu.npu_rms_norm(x / 50, gamma, 1e-5)[0] if device == "npu" else rms(x / 50, gamma))


MATMULS = [((5,), (5,)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((4, 5), (5, 3)), ((2, 4, 5), (5, 3)),
           ((2, 4, 5), (2, 5, 3)), ((4, 5), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 6))]  # fmt: skip


@program("right", "wrong")
def matmuls(device, how):
    with faulty_on(device, "aten::matmul_backward", how == "wrong" and scaled(2e-5)):
        for shapes in MATMULS:
            left, right = data(device, *shapes)
            finish(left @ right / 4)


@program("right", "wrong")
def adamw(device, how):
    weight, *grads = data(device, *[(300,)] * 4, grad=False)
    weight = weight * 1e-3
    m, v = torch.zeros_like(weight), torch.zeros_like(weight)
    for step, grad in enumerate(grads):
        if device == "npu":
            scalars = 0.9**step, 0.999**step, 1e-2, 0.1, 0.9, 0.999, 1e-8
            with faulty_on(device, "npu::npu_apply_adam_w.out", how == "wrong" and scaled(1e-3)):
                npu.npu_apply_adam_w.out(*scalars, grad, None, False, False, var=weight, m=m, v=v)
        else:
            m.lerp_(grad, 0.1)
            v.lerp_(grad * grad, 0.001)
            root = (v / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
            weight.mul_(1 - 1e-3).addcdiv_(m, root, value=-1e-2 / (1 - 0.9 ** (step + 1)))
    weight.tanh()


@program("right", "unscaled", "wrong backward")
def dropout(device, how):
    (x,) = data(device, (7, 33))
    name = "aten::native_dropout" + "_backward" * (how == "wrong backward")
    with faulty_on(device, name, how != "right" and scaled(-0.25)):
        finish(F.dropout(x * 2, 0.25))


@contextlib.contextmanager
def hf32_matmuls(device):
    with (
        mock.patch.object(torch.npu.matmul, "allow_hf32", True)
        if device == "npu"
        else contextlib.nullcontext()
    ):
        yield


FAULTS = {"right": None, "scaled": scaled(3e-5), "noisy": noisy(3e-5), "element": one_element(1e-3)}


@program(*((kind, fault) for kind in ("addmm", "convolution") for fault in FAULTS))
def hf32(device, kind, fault):
    layer = nn.Linear(24, 16) if kind == "addmm" else nn.Conv2d(3, 8, 3)
    (x,) = data(device, (2, 3, 10, 24))
    with hf32_matmuls(device), faulty_on(device, f"aten::{kind}", FAULTS[fault]):
        finish(layer.to(device)(x))


@program()
def autocast(device):
    layers = nn.Sequential(
        nn.Linear(16, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 8, bias=False)
    )
    with torch.autocast(device, torch.bfloat16):
        out = layers.to(device)(*data(device, (2, 6, 16)))
    finish(out)


@program()
def inference(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with torch.inference_mode():
        layer.to(device)(*data(device, (2, 6, 16), grad=False))


@program()
def double(device):
    (x,) = data(device, (6, 16))
    with no_warnings():
        finish(x.double().softmax(-1))


@program("right", "wrong", "950")
def private_format(device, how):
    weight, x = data(device, (20, 35), (4, 20), grad=False)
    with torch.inference_mode():
        weight = npu.npu_format_cast(weight, 29) if device == "npu" else weight.clone()
        weight[3:7].mul_(2)
        with faulty_on(device, "aten::tanh", how == "wrong" and scaled(1e-4)):
            (x @ weight + weight[5].tanh()).sum()


@program(1.0, 1.001)
def numpy_kernel(device, factor):
    """On the simulation, device memory is host memory, which a kernel outside torch can reach."""
    (x,) = data(device, (8, 16), grad=False)
    hidden = x @ x.T / 4
    out = torch.empty_like(hidden)
    target = out.numpy() if device == "cpu" else host_array(out)
    np.multiply(np.tanh(hidden.cpu().numpy()), factor if device == "npu" else 1.0, out=target)
    (out + 1).log().sum()


def host_array(tensor):
    host = np.ctypeslib.ctypes.c_float * tensor.numel()
    return np.ctypeslib.as_array(host.from_address(tensor.data_ptr())).reshape(tensor.shape)


@program("harmless", "harmful")
def saturating(device, how):
    (x,) = data(device, (4, 8), dtype="float16", grad=False)
    squares = (x * 200).square()
    (squares.clamp(max=100) if how == "harmless" else squares / 1000).sum()


@program()
def asynchronous_copy(device):
    (x,) = data(device, (4, 8), grad=False)
    host = x.exp().to("cpu", non_blocking=True, copy=True)
    getattr(torch, device).synchronize()
    host.sum()


@program()
def captured(device):
    (x,) = data(device, (4, 8), grad=False)
    with mock.patch.object(torch.npu, "is_current_stream_capturing", lambda: True):
        x.exp()
    x.tanh()


@program()
def bare_device(device):
    """It has no generator state to read, and cannot view a storage as a whole."""
    as_strided = torch.Tensor.as_strided

    def only_on_cpu(tensor, *arguments):
        if not tensor.is_cpu:
            raise NotImplementedError
        return as_strided(tensor, *arguments)

    (x,) = data(device, (6, 8), grad=False)
    with contextlib.ExitStack() as stack:
        if device == "npu":
            stack.enter_context(mock.patch.object(torch.Tensor, "as_strided", only_on_cpu))
            stack.enter_context(mock.patch.object(torch.npu, "get_rng_state", None))
        y = x.exp()
        y[1:3].t().mul_(2)
        (y[2].expand(3, 8) @ y.T).sum()
        torch.rand(8, device=device).sum()


class Tagger(nn.Module):
    def __init__(self, size, masks):
        super().__init__()
        width, self.masks = 2 * size, masks
        self.stem = nn.Sequential(nn.Conv1d(3, width, 3, bias=False), nn.BatchNorm1d(width))
        self.norm, self.qkv = nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.head = nn.Linear(width, 5)

    def forward(self, signal, keeps, dropout):
        x = self.stem(signal).mT
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mask = keeps if self.masks else None
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not self.masks)
        return self.head(x + F.dropout(attended.transpose(1, 2).flatten(2), dropout))


@program(
    (8, "causal", "float32", 0.0),
    (12, "causal", "float32", 0.0),
    (8, "masked", "float32", 0.0),
    (8, "causal", "bfloat16", 0.0),
    (8, "causal", "float32", 0.2),
)
def tagger(device, size, masking, dtype, dropout):
    """Two steps of a model with each op that CUDA and the NPU fuse differently."""
    model = Tagger(size, masking == "masked").to(device, getattr(torch, dtype))
    (signal,) = data(device, (4, 3, 19), dtype=dtype, grad=False)
    keeps, tags = (torch.rand(4, 1, 1, 17) > 0.3).to(device), torch.randint(5, (4, 17)).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), fused=device == "cpu", foreach=device == "npu"
    )
    for _ in range(2):
        F.cross_entropy(
            model(signal, keeps, dropout).float().flatten(0, 1), tags.flatten()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


def record(name, device, folder):
    function, options = PROGRAMS[name]
    torch.manual_seed(0)
    variables = {"INF_NAN_MODE_ENABLE": "0"} if function is saturating else {}
    variables |= {"SIMULATED_ASCEND": "950"} if "950" in options else {}
    path = Path(folder, f"{name}.{device}.h5")
    with mock.patch.dict(os.environ, variables), opdiff.record(path):
        function(device, *options)
    return path


if __name__ == "__main__":
    import simulated_npu  # noqa: F401

    for each in PROGRAMS:
        record(each, "npu", sys.argv[1])
    trace = record("fused-gelu-float32", "cpu", tempfile.mkdtemp())
    checks = {target: opdiff.check(trace, on=target).to_dict() for target in ("npu", "npu+fp64")}
    Path(sys.argv[1], "checks.json").write_text(json.dumps(checks))
