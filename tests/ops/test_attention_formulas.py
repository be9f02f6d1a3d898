"""Each attention formula against torch's math decomposition and autograd, in float64."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from opdiff._ops import attention
from opdiff._ops.references import FORMULAS

NPU_DEFAULTS = {
    "pse": None, "atten_mask": None, "pre_tockens": 2**31 - 1, "next_tockens": 2**31 - 1,
    "prefix": None, "sparse_mode": 0, "sink": None,
}  # fmt: skip
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
LAID_OUT = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True, params=[1 << 23, 100], ids=["whole", "in blocks"])
def _block(request, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", request.param)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def operands(queries=5, keys=7, batch=2):
    return leaf(batch, 4, queries, 8), leaf(batch, 2, keys, 8), leaf(batch, 2, keys, 6)


def plain(q, k, v, seen=None, bias=None):
    """`seen(i, j)` says whether query `i` may look at key `j`."""
    mask = torch.zeros(q.shape[2], k.shape[2], dtype=torch.float64)
    for i, j in itertools.product(*map(range, mask.shape)):
        mask[i, j] = 0 if seen is None or seen(i, j) else -math.inf
    mask = mask if bias is None else mask + bias
    return torch._scaled_dot_product_attention_math(q, k, v, mask, scale=0.3, enable_gqa=True)[0]


def with_gradients(out, *inputs):
    grad = torch.randn_like(out)
    return grad, torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn", "overrideable"])
def test_cuda_attention(kind, is_causal):
    q, k, v = operands()
    bias = None if kind == "flash" else leaf(2, 4, 5, 7)
    lead = 2 if kind == "flash" else 0
    out = plain(q, k, v, (lambda i, j: j <= i + lead) if is_causal else None, bias)
    name = f"aten._scaled_dot_product_{kind}_attention"
    name = (
        "aten._scaled_dot_product_fused_attention_overrideable" if kind == "overrideable" else name
    )
    given = {"query": q, "key": k, "value": v, "attn_bias": bias, "is_causal": is_causal}
    given |= {"scale": 0.3, "out": out, "grad_input_mask": [True] * 4}
    grad, expected = with_gradients(out, q, k, v, *[bias] * (bias is not None))
    given |= {"grad_out": grad, "grad_out_": grad}

    def call(op):
        schema = getattr(torch.ops.aten, op.removeprefix("aten.")).default._schema
        arguments = {a.name: given.get(a.name) for a in schema.arguments}
        return FORMULAS[op](**arguments), len(schema.returns)

    assert_close(call(name)[0], out)
    found, count = call(f"{name}_backward")
    assert_close(found[:count], expected[:count])


def assert_npu_formulas(out, inputs, laid_out, **options):
    grad, expected = with_gradients(out, *inputs)
    q, k, v = map(laid_out, inputs[:3])
    given = NPU_DEFAULTS | {"query": q, "key": k, "value": v, "head_num": 4} | options
    for version, saved in (("", laid_out(out)), ("_v3", None)):
        found = FORMULAS[f"npu.npu_fusion_attention{version}"](**given, scale=0.3)
        assert_close(found, laid_out(out))
        found = FORMULAS[f"npu.npu_fusion_attention_grad{version}"](
            **given, scale_value=0.3, dy=laid_out(grad), attention_in=saved
        )
        assert_close(found[:3], [laid_out(gradient) for gradient in expected[:3]])
        assert_close(found[4], expected[3] if len(inputs) > 3 else None)


WINDOW = {"pre_tockens": 2, "next_tockens": 1}
SPARSE = {
    "mode without a mask": ({"sparse_mode": 2}, None),
    "default": ({"atten_mask": TRIANGLE[:5, :7].byte()}, lambda i, j: j <= i),
    "full": ({"atten_mask": ~TRIANGLE[:5, :7], "sparse_mode": 1} | WINDOW, lambda i, j: j > i),
    "top left": ({"atten_mask": TRIANGLE, "sparse_mode": 2} | WINDOW, lambda i, j: j <= i),
    "bottom right": ({"atten_mask": TRIANGLE, "sparse_mode": 3}, lambda i, j: j <= i + 2),
    "band": ({"atten_mask": TRIANGLE, "sparse_mode": 4} | WINDOW, lambda i, j: i <= j <= i + 3),
    "prefix": (
        {"atten_mask": TRIANGLE, "sparse_mode": 6, "prefix": [5, 5]},
        lambda i, j: j <= i + 2 or j < 5,
    ),
}


@pytest.mark.parametrize("masking", SPARSE)
@pytest.mark.parametrize("layout", LAID_OUT)
def test_npu_layouts_and_sparse_modes(layout, masking):
    inputs, (options, seen) = operands(), SPARSE[masking]
    assert_npu_formulas(
        plain(*inputs, seen), inputs, LAID_OUT[layout], input_layout=layout, **options
    )


def test_npu_row_with_no_key_is_zero():
    inputs = operands(queries=7, keys=5)
    out = plain(*inputs, lambda i, j: j <= i - 2)
    assert not out[:, :, :2].any()
    options = {"input_layout": "BNSD", "atten_mask": TRIANGLE, "sparse_mode": 3}
    assert_npu_formulas(out, inputs, LAID_OUT["BNSD"], **options)


def test_npu_position_bias_is_scaled_and_a_sink_takes_weight():
    (q, k, v), pse, sink = operands(), leaf(2, 4, 1, 7), leaf(4)
    # A sink is a key of zeros, whose value is zero and whose bias is the sink.
    longer = (torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for tensor in (k, v))
    bias = torch.cat([pse * 0.3, sink.view(1, 4, 1, 1).expand(2, 4, 1, 1)], -1)
    out = plain(q, *longer, bias=bias)
    assert_npu_formulas(
        out, (q, k, v, sink), LAID_OUT["BSH"], input_layout="BSH", pse=pse, sink=sink
    )


@pytest.mark.parametrize(
    ("options", "first", "last"),
    [
        ({"sparse_mode": 3}, lambda i, j: j <= i, lambda i, j: j <= i + 4),
        (
            {"sparse_mode": 7, "pre_tockens": 6, "next_tockens": -2},
            lambda i, j: j <= i,
            lambda i, j: j <= i + 2,
        ),
        (
            {"sparse_mode": 8, "pre_tockens": 3, "next_tockens": 1},
            lambda i, j: j <= i + 1,
            lambda i, j: j <= i,
        ),
        ({"sparse_mode": 6, "prefix": [2, 6]}, lambda i, j: j <= max(i, 1), None),
    ],
)
def test_npu_sequences_of_several_lengths(options, first, last):
    q, k, v = inputs = operands(queries=5, keys=9, batch=1)
    pieces = zip(
        q.split([3, 2], 2), k.split([3, 6], 2), v.split([3, 6], 2), (first, last), strict=True
    )
    out = torch.cat([plain(*piece) for piece in pieces], 2)
    lengths = {"actual_seq_qlen": [3, 5, 0], "actual_seq_kvlen": torch.tensor([3, 9, 0])}
    options = options | lengths | {"input_layout": "TND", "atten_mask": TRIANGLE}
    assert_npu_formulas(out, inputs, lambda t: t[0].transpose(0, 1), **options)


def test_npu_compressed_mode_refuses_another_mask():
    q, k, v = operands()
    options = NPU_DEFAULTS | {"atten_mask": ~TRIANGLE, "sparse_mode": 2, "input_layout": "BNSD"}
    with pytest.raises(ValueError, match="True above its diagonal"):
        FORMULAS["npu.npu_fusion_attention"](q, k, v, 1.0, head_num=4, **options)
