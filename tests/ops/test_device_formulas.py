"""Each formula for an accelerator's op against plain torch ops and autograd, in float64."""

import copy
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, needs_torch, trace_of
from torch.nn import functional as F
from torch.testing import assert_close

import opdiff
from opdiff._check.rating import judge_op
from opdiff._check.replay import obstacle
from opdiff._ops.references import FORMULAS
from opdiff._trace.arguments import Slot


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_gradients(out, *inputs):
    grad = torch.randn_like(out)
    return grad, torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("training", [True, False])
def test_cudnn_batch_norm(training):
    x, weight, bias = leaf(4, 3, 5, 2), leaf(3), leaf(3)
    ours = [torch.rand(3, dtype=torch.float64) + 0.5 for _ in range(2)]
    theirs = copy.deepcopy(ours)
    out = F.batch_norm(x, *theirs, weight, bias, training, 0.3, 1e-3)
    with torch.no_grad():
        found, mean, rstd = FORMULAS["aten.cudnn_batch_norm"](
            x, weight, bias, *ours, training, 0.3, 1e-3
        )
    assert_close([found, *ours], [out, *theirs])
    if training:
        grad, expected = with_gradients(out, x, weight, bias)
        assert_close(
            FORMULAS["aten.cudnn_batch_norm_backward"](x, grad, weight, mean, rstd), expected
        )


@pytest.mark.parametrize("shape", [(6,), (3, 6)])
def test_rms_norms(shape):
    x, residual, weight = leaf(2, 3, 6), leaf(2, 3, 6), leaf(*shape)
    out = F.rms_norm(x, shape, weight, 0.1)
    grad, expected = with_gradients(out, x, weight)
    found, rstd = FORMULAS["aten._fused_rms_norm"](x, shape, weight, 0.1, recorded=None)
    assert_close(found, out)
    assert_close(FORMULAS["npu.npu_rms_norm"](x, weight, 0.1), (out, rstd))
    assert_close(
        FORMULAS["npu.npu_add_rms_norm"](x - residual, residual, weight, 0.1), (out, rstd, x)
    )
    assert_close(FORMULAS["aten._fused_rms_norm_backward"](grad, x, shape, rstd, weight), expected)
    assert_close(FORMULAS["npu.npu_rms_norm_backward"](grad, x, weight, rstd), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rms_norms_default_epsilon_is_that_of_the_recorded_dtype(dtype):
    def program():
        with torch.inference_mode():
            F.rms_norm(torch.randn(4, 32).to(dtype) * 1e-4, [32])

    trace = trace_of(program)
    with opdiff.open(trace) as opened:
        assert opened[-1].name == "aten.rms_norm"
    report = opdiff.check(trace)
    assert_match(report)
    assert report.coverage.skipped.keys() == {"random"}


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_is_a_complex_product(mode):
    x, angles = leaf(2, 3, 5, 8), torch.randn(1, 1, 5, 4, dtype=torch.float64)
    axis = -2 if mode == "half" else -1
    parts = x.unflatten(-1, (2, 4) if mode == "half" else (4, 2)).unbind(axis)
    turned = torch.complex(*parts) * torch.polar(torch.ones_like(angles), angles)
    out = torch.stack([turned.real, turned.imag], axis).flatten(-2)
    doubled = torch.stack([angles, angles], axis).flatten(-2)
    tables = {"r1": doubled.cos(), "r2": doubled.sin(), "rotary_mode": mode}
    assert_close(FORMULAS["npu.npu_rotary_mul"](x, **tables), out)
    grad, (expected,) = with_gradients(out, x)
    assert_close(FORMULAS["npu.npu_rotary_mul_backward"](grad, **tables), expected)
    identity = torch.eye(8, dtype=torch.float64)
    found = FORMULAS["npu.npu_rotary_mul"](x, **tables, rotate=identity)
    assert_close(found, x * (doubled.cos() + doubled.sin()))


MASK = torch.arange(24).view(4, 6) % 5 > 2
MASK[1] = True
ACTIVATIONS = [
    ("swiglu", {"dim": -1}, lambda x: F.glu(x.roll(3, -1), -1) * x[..., :3]),
    ("swiglu", {"dim": 0}, lambda x: F.silu(x[:1]) * x[1:]),
    ("fast_gelu", {}, lambda x: F.silu(1.702 * x) / 1.702),
    ("gelu", {"approximate": "none"}, lambda x: x * torch.special.ndtr(x)),
    (
        "scaled_masked_softmax",
        {"mask": MASK, "scale": 0.4, "fixed_triu_mask": False},
        lambda x: torch.where(MASK, -1e4, 0.4 * x).log_softmax(-1).exp(),
    ),
]


@pytest.mark.parametrize(("name", "options", "plain"), ACTIVATIONS)
def test_npu_activation(name, options, plain):
    out = plain(x := leaf(2, 4, 6))
    grad, (expected,) = with_gradients(out, x)
    assert_close(FORMULAS[f"npu.npu_{name}"](x, **options), out)
    saved = out if "softmax" in name else x
    assert_close(FORMULAS[f"npu.npu_{name}_backward"](grad, saved, **options), expected)


@pytest.mark.parametrize(
    "shapes",
    [((5,), (5,)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5, 3)), ((1, 4, 5), (2, 5, 3)),
     ((2, 1, 4, 5), (3, 5, 6))],
)  # fmt: skip
def test_matmul_backward(shapes):
    left, right = (leaf(*shape) for shape in shapes)
    grad, expected = with_gradients(left @ right, left, right)
    recorded = SimpleNamespace(returned=[Slot(0), Slot(1)], output_values=expected)
    assert_close(FORMULAS["aten.matmul_backward"](grad, left, right, recorded), expected)


def test_packed_dropout_mask():
    x, keeps = leaf(7, 33), torch.rand(7, 33) > 0.25
    padded = np.concatenate([keeps.flatten().numpy(), np.ones(25, bool)])
    packed = torch.from_numpy(np.packbits(padded, bitorder="little"))
    expected = torch.where(keeps, x / 0.75, 0)
    for mask in (packed, keeps):
        assert_close(FORMULAS["aten.native_dropout_backward"](x, mask, 1 / 0.75), expected)
    assert_close(FORMULAS["npu.npu_dropout_backward"](x, packed, 0.25), expected)


def test_dropout_that_keeps_the_wrong_share_is_a_fault():
    def program(p):
        torch.native_dropout(torch.ones(64, 64), p, True)

    trace = trace_of(program, 0.2)
    assert_match(opdiff.check(trace))
    with opdiff.open(trace) as opened:
        op = opened[-1]
        ones = dataclasses.replace(op.input_values[0], read_memory=lambda: torch.full([4096], 0.25))
        swapped = dataclasses.replace(
            op, arguments={**op.arguments, "p": 0.8}, input_values=(ones,)
        )
        assert "keep about 20%" in judge_op(swapped).broken_identity


@pytest.mark.parametrize(
    ("name", "dtype"), [("_npu_dtype_cast", torch.int32), ("npu_format_cast", torch.float16)]
)
def test_npu_casts(name, dtype):
    x = leaf(5) * 4
    recorded = SimpleNamespace(output_values=[SimpleNamespace(dtype=dtype)])
    found = FORMULAS[f"npu.{name}"](self=x, recorded=recorded)
    assert_close(found, x if dtype.is_floating_point else x.trunc().int())


OPTIMIZERS = [
    ("Adam", {"weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    ("AdamW", {"lr": torch.tensor(0.01)}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def train(kind, options, fused, dtype=torch.float32, scaled=False):
    weights = [torch.nn.Parameter((torch.randn(40, 5) * size).to(dtype)) for size in (1, 0)]
    optimizer = getattr(torch.optim, kind)(weights, **{"lr": 0.01} | options, fused=fused)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for step in range(3):
        overflow = float("inf") if scaled and step == 1 else 1.0
        loss = sum((weight * torch.randn(40, 5).to(dtype)).sum() for weight in weights)
        scaler.scale(loss * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    (weights[0] + weights[1]).tanh()


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_fused_optimizer_agrees_with_the_loop(kind, options):
    traces = (trace_of(train, kind, options, fused, torch.float64) for fused in (False, True))
    report = opdiff.compare(*traces)
    assert_match(report)
    assert not report.coverage.not_replayed
    assert any(group["op"].startswith("aten._fused_") for group in report.to_dict()["unpaired"])


@pytest.mark.parametrize("variant", [{}, {"dtype": torch.bfloat16}, {"scaled": True}], ids=str)
@pytest.mark.parametrize(("kind", "options"), [OPTIMIZERS[at] for at in (0, 1, 2, 6)])
def test_fused_optimizer_rounds_within_its_budget(kind, options, variant):
    report = opdiff.check(trace_of(train, kind, options, True, **variant))
    assert_match(report)
    assert not any("raised" in reason for reason in report.coverage.skipped)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_sgd_is_blamed_exactly_where_it_parts_from_the_loop(dtype):
    """On an x86 CPU, torch 2.13.0's does part from it in 16 bits."""
    found = []

    def program(fused):
        found.append(weight := torch.nn.Parameter(torch.randn(200).to(dtype)))
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, fused=fused)
        for _ in range(3):
            weight.grad = torch.randn(200).to(dtype)
            optimizer.step()

    verdicts = [opdiff.check(trace_of(program, fused)).verdict for fused in (False, True)]
    assert verdicts == ["match", "match" if torch.allclose(*found, 0, 0.1) else "diverged"]


def test_fused_optimizer_that_is_wrong_in_every_dtype_is_found():
    def spoil(parameters, *_, **__):
        scaled(1e-4)(parameters[0])
        return False

    with planted("_fused_adamw_", None, when=spoil):
        assert blamed(opdiff.check(trace_of(train, "AdamW", {}, True)))[0] == "aten._fused_adamw_"


@pytest.mark.parametrize("amsgrad", [False, True])
def test_npu_adamw(amsgrad):
    weight = leaf(20)
    optimizer = torch.optim.AdamW([weight], 0.1, (0.8, 0.6), 1e-3, 0.2, amsgrad, maximize=amsgrad)
    var, (m, v, largest) = weight.detach().clone(), torch.zeros(3, 20, dtype=torch.float64)
    for step in range(3):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        FORMULAS["npu.npu_apply_adam_w"](
            var, m, v, weight.grad, 0.1, beta1=0.8, beta2=0.6, beta1_power=0.8**step,
            beta2_power=0.6**step, epsilon=1e-3, weight_decay=0.2, max_grad_norm=largest,
            amsgrad=amsgrad, maximize=amsgrad,
        )  # fmt: skip
        largest = largest.maximum(v)
        assert_close(var, weight)


def heads_by_hand(qkv, bias, heads):
    batch, length, _ = qkv.shape
    query, key, value = (
        (part + own).view(batch, length, heads, -1).transpose(1, 2)
        for part, own in zip(qkv.chunk(3, -1), bias.chunk(3), strict=True)
    )
    return query / query.shape[-1] ** 0.5, key, value


def packed_qkv(dtype):
    torch.manual_seed(0)
    return torch.randn(2, 5, 120).to(dtype), torch.randn(120).to(dtype), 2


def test_qkv_split():
    arguments = packed_qkv(torch.float64)
    found = FORMULAS["aten._transform_bias_rescale_qkv"](*arguments)
    assert_close(found, heads_by_hand(*arguments))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_qkv_split_is_checked_and_matches_plain_ops(dtype):
    fused, arguments = torch._transform_bias_rescale_qkv, packed_qkv(dtype)
    assert_match(opdiff.check(trace_of(fused, *arguments)))
    assert_match(opdiff.diff(fused, heads_by_hand, *arguments))


@pytest.mark.parametrize(("dtype", "by"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_fault_in_qkv_split_is_a_kernel(dtype, by):
    fault = planted("_transform_bias_rescale_qkv", scaled(by))
    trace = trace_of(torch._transform_bias_rescale_qkv, *packed_qkv(dtype), fault=fault)
    assert blamed(opdiff.check(trace)) == ("aten._transform_bias_rescale_qkv", "kernel")


def test_qkv_split_differs_from_plain_ops_with_another_bias():
    def wrong(qkv, bias, heads):
        return heads_by_hand(qkv, bias.flip(0), heads)

    report = opdiff.diff(torch._transform_bias_rescale_qkv, wrong, *packed_qkv(torch.float32))
    assert blamed(report)[1] == "structure"


def test_small_trace_cannot_ask_for_a_huge_replay():
    def program():
        x = torch.ones(1, 1, 4, 2)
        F.scaled_dot_product_attention(x, x, x)

    def reshaped(value, *shape):
        layout = dataclasses.replace(value.layout, shape=shape, strides=(0,) * len(shape))
        return dataclasses.replace(value, layout=layout)

    with opdiff.open(trace_of(program)) as trace:
        op, x = trace[-1], trace[-1].input_values[0]
        assert obstacle(op) is None
        long = dataclasses.replace(op, input_values=(reshaped(x, 1, 1, 1 << 20, 2),) * 3)
        tables = reshaped(x, 1 << 20, 1), reshaped(x, 1, 1 << 20), reshaped(x, 1, 1 << 20)
        crossed = dataclasses.replace(op, name="npu.npu_rotary_mul", input_values=tables)
        assert obstacle(long) == obstacle(crossed) == "too large"


@needs_torch("2.10", "a grouped matmul on the CPU")
@pytest.mark.parametrize("shapes", [((16, 8), (3, 8, 8)), ((3, 8, 8), (8, 16))])
def test_grouped_mm_and_its_backward(shapes):
    def program():
        left, right = (torch.randn(shape, requires_grad=True) for shape in shapes)
        out = torch._grouped_mm(left, right, torch.tensor([4, 4, 16], dtype=torch.int32))
        out.square().sum().backward()

    assert_match(opdiff.check(trace_of(program)))
    wrong = trace_of(program, fault=planted("_grouped_mm", scaled(1e-3)))
    assert opdiff.check(wrong).culprit.op == "aten._grouped_mm"


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: torch.linalg.pinv(a) @ b,
        lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd")[0],
    ],
)
def test_singular_values_that_are_noise_in_the_recorded_dtype_are_dropped(solve):
    def by_hand(a, b):
        u, s, v = torch.linalg.svd(a)
        return v[:2].T / s[:2] @ u[:, :2].T @ b

    low_rank = torch.randn(6, 2) @ torch.randn(2, 5)
    assert_match(opdiff.diff(solve, by_hand, low_rank, torch.randn(6, 3)))


def test_check_vouches_for_windows_packing_and_unpooling():
    def program():
        x = torch.randn(2, 1, 4, 4) * torch.hann_window(4) + torch.fft.fftfreq(4)
        x = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        packed = torch.nn.utils.rnn.pack_padded_sequence(x[:, 0], [4, 2], batch_first=True)
        torch.distributions.Normal(packed.data, 1)

    assert_match(opdiff.check(trace_of(program)))
