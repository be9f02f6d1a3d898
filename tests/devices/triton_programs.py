"""Records real Triton kernels in its interpreter, which must be chosen before Triton is imported.

Usage: triton_programs.py own|liger|fla. A bug is planted in a kernel's source as it is parsed.
"""

import contextlib
import functools
import sys

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from triton.runtime import interpreter

import opdiff


def as_on_a_gpu(value, convert=interpreter._implicit_cvt):
    if type(value) is not float:  # the interpreter leaves floats as they are, without `.to`
        return convert(value)
    return tl.tensor(
        interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32
    )


@contextlib.contextmanager
def edited(kernel, old, new):
    prepare, found = interpreter.FunctionRewriter._prepare_source, []

    def spoil(rewriter, lines):
        text = "".join(lines)
        if rewriter.fn.__name__ == kernel:
            found.append(old in text)
            text = text.replace(old, new)
        return prepare(rewriter, text.splitlines(keepends=True))

    interpreter.FunctionRewriter._prepare_source = spoil
    interpreter.InterpretedFunction.rewritten_fn.clear()
    yield
    interpreter.FunctionRewriter._prepare_source = prepare
    assert any(found), (kernel, old)


def record_with_bugs(record, family, bugs):
    record(f"{family}.h5")
    for kernel, bug in bugs.items():
        with edited(kernel.partition(" ")[0], *bug):
            record(f"{family}-{kernel}.h5")


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (32, 64)],
    key=["n"],
    do_bench=lambda launch, quantiles: [launch(), 0.0][1:] * len(quantiles),
)
@triton.jit
def softmax_forward(x, out, spare, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    row = tl.load(x + at, mask=inside, other=float("-inf"))
    e = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, e / tl.sum(e, 0), mask=inside)


@triton.jit
def softmax_backward(grad, out, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    g, y = tl.load(grad + at, mask=inside, other=0.0), tl.load(out + at, mask=inside, other=0.0)
    tl.store(grad + at, y * (g - tl.sum(g * y, 0)), mask=inside)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        softmax_forward[(len(x),)](x, out, torch.empty(7), x.shape[1])
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context, grad):
        grad, (out,) = grad.clone(), context.saved_tensors
        softmax_backward[(len(out),)](grad, out, out.shape[1], BLOCK=32, num_warps=4)
        return grad


class Net(nn.Module):
    def __init__(self, softmax, after):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 8)
        self.softmax, self.after = softmax, after

    def forward(self, x):
        return self.after(self.down(self.softmax(self.up(x)) * 9))


OWN_BUGS = {
    "softmax_forward": ('float("-inf")', "0.0"),
    "softmax_backward": ("tl.sum(g * y, 0)", "tl.sum(g, 0)"),
}


def own():
    def record(path, softmax=Softmax.apply, after=torch.tanh, **options):
        torch.manual_seed(0)
        net, x = Net(softmax, after), torch.randn(4, 16)
        with opdiff.record(path, **options) if path else contextlib.nullcontext():
            net(x).square().sum().backward()
        return net.up.weight.grad

    record("plain-own.h5", lambda x: x.softmax(-1))
    assert torch.equal(record("own-first.h5"), record(None))
    record("own-sigmoid.h5", after=torch.sigmoid)
    record("own-sketch.h5", level="sketch")
    x = torch.randn(4, 24)
    with opdiff.record("own-stale.h5"):
        for _ in range(2):  # `empty` is apt to give out the block that already has the result
            Softmax.apply(x).sum()
    torch.use_deterministic_algorithms(True)  # `empty` then holds NaNs
    with opdiff.record("own-half.h5"):
        softmax_forward[(2,)](x, out := torch.empty(4, 24), torch.empty(7), 24)
        out[:2].sum()
    torch.use_deterministic_algorithms(False)
    record_with_bugs(record, "own", OWN_BUGS)


LIGER_BUGS = {
    "_rms_norm_forward_kernel": ("axis=0) / n_cols", "axis=0) / (n_cols - 1)"),
    "_rms_norm_backward_kernel": ("-(1 / n_cols)", "-(2 / n_cols)"),
    "_triton_rope": ("k_tile_2 * cos_row + k_tile_1", "k_tile_2 * cos_row - k_tile_1"),
    "_triton_rope backward": ("q_tile_1 * cos_row + q_tile_2 * sin_row", "q_tile_1 * cos_row"),
    "_swiglu_forward_kernel": ("silu(a_row)", "silu(a_row * 1.01)"),
    "_swiglu_backward_kernel": ("(1 - sig_a)", "(1 + sig_a)"),
    "liger_cross_entropy_kernel": ("target_nll(ori_X_y, m,", "target_nll(ori_X_y * 2, m,"),
    "liger_cross_entropy_kernel gradient": ("-d_others / d", "-d_others / (d + 1)"),
}


def liger():
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import LlamaConfig, LlamaForCausalLM

    def record(path):
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "vocab_size": 96,
            "num_hidden_layers": 2,
        }
        config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
        model, ids = LlamaForCausalLM(config).train(), torch.randint(96, (2, 6))
        with opdiff.record(path):
            model(input_ids=ids, labels=ids).loss.backward()

    rms_norm.rsqrt = lambda x: tl.rsqrt(x)  # the interpreter has no libdevice
    record("plain-liger.h5")
    apply_liger_kernel_to_llama()
    record_with_bugs(record, "liger", LIGER_BUGS)


FLA_BUGS = {
    "hgrn": {
        "fused_recurrent_hgrn_fwd_kernel": ("exp(b_g) * b_h + b_x", "exp(b_g) * (b_h + b_x)"),
        "fused_recurrent_hgrn_bwd_kernel": ("b_dg = b_dh * b_o", "b_dg = b_do * b_o"),
    },
    "gla": {
        "chunk_fwd_kernel_h": ("tl.dot(b_k, b_v, b_h)", "tl.dot(b_k, b_v * 1.1, b_h)"),
        "chunk_fwd_kernel_o": ("b_o = b_o * scale +", "b_o = b_o +"),
        "chunk_bwd_kernel_dh": ("b_do.to(b_q.dtype), b_dh", "b_do.to(b_q.dtype) * 1.1, b_dh"),
        "chunk_bwd_kernel_dv": ("b_do, b_dv)", "b_do, b_dv * 1.1)"),
    },
}


def fla():
    from fla.ops.hgrn import fused_recurrent_hgrn
    from fla.ops.hgrn.naive import naive_recurrent_hgrn
    from fla.ops.simple_gla import chunk_simple_gla
    from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    def record(path, mix):
        torch.manual_seed(0)
        up, down, x = nn.Linear(8, 4 * 32), nn.Linear(32, 8), torch.randn(1, 80, 8)
        with opdiff.record(path):
            q, k, v, gate = (each.contiguous() for each in up(x).view(1, 80, 4, 2, 16).unbind(2))
            output = down(mix(q, k, v, F.logsigmoid(gate + 2)).reshape(1, 80, 32))
            output.square().mean().backward()

    prepare = interpreter.FunctionRewriter._prepare_source

    def without_casts(rewriter, lines):  # the interpreter's loops count in Python's own integers
        return prepare(rewriter, [line.replace("i_t.to(tl.int64)", "i_t") for line in lines])

    interpreter.FunctionRewriter._prepare_source = without_casts
    # Timing needs a GPU.
    triton.runtime.Autotuner.do_bench = lambda tuner, launch, quantiles: [0.0] * len(quantiles)

    def hgrn(function):
        return lambda q, k, v, g: function((q * k + v).flatten(2), g.flatten(2))[0]

    def gla(function):
        return lambda q, k, v, g: function(q, k, v, g.mean(-1))[0]

    for family, plain, fused in (
        ("hgrn", hgrn(naive_recurrent_hgrn), hgrn(fused_recurrent_hgrn)),
        ("gla", gla(naive_recurrent_simple_gla), gla(chunk_simple_gla)),
    ):
        record(f"plain-{family}.h5", plain)
        record_with_bugs(functools.partial(record, mix=fused), family, FLA_BUGS[family])


if __name__ == "__main__":
    interpreter._implicit_cvt = as_on_a_gpu
    {"own": own, "liger": liger, "fla": fla}[sys.argv[1]]()
