"""Real models, forward and backward. Whole ones are slow; `layers=2` keeps the first two."""

import contextlib
import functools

import pretrained
import pytest
from faults import one_element, planted, scaled, swapped_rows
from support import assert_match

import opdiff

SIZES = [pytest.param(2, id="cut"), pytest.param(None, id="whole", marks=pytest.mark.slow)]
KEYS = ["distilgpt2", "distilbert", "resnet-50"]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")

    @functools.lru_cache(1)
    def reference(key, layers, target):
        return pretrained.record(pretrained.builder(key, "eager", layers), target, folder / "a.h5")

    def compare(key, layers, targets, attention="eager", fault=None):
        left = reference(key, layers, targets[0])
        built = pretrained.builder(key, attention, layers)()
        with fault or contextlib.nullcontext():
            right = pretrained.record(lambda: built, targets[1], folder / "b.h5")
        return opdiff.compare(left, right)

    yield compare
    for trace in folder.iterdir():
        trace.unlink()


@pytest.mark.parametrize("layers", SIZES)
@pytest.mark.parametrize("key", KEYS)
def test_float32_matches_float64(compare, key, layers):
    report = compare(key, layers, ("cpu+fp64", "cpu"))
    assert_match(report)
    assert not report.coverage.skipped and not report.coverage.not_replayed


FAULTS = [
    ("distilgpt2", "tanh", 1, scaled(1e-4), "h.1.mlp.act", "torch.tanh("),
    ("distilgpt2", "addmm", 2, one_element(), "h.0.mlp.c_fc", "torch.addmm("),
    ("distilgpt2", "bmm", 1, swapped_rows(), "h.0.attn", "torch.matmul(attn_weights"),
    ("distilgpt2", "native_layer_norm_backward", 0, scaled(1e-3), "ln_f", "self.ln_f("),
    ("distilbert", "gelu", 1, scaled(1e-4), "transformer.layer.1.ffn.activation", "self.act("),
    ("distilbert", "addmm", 4, one_element(), "transformer.layer.0.ffn.lin1", "self.lin1("),
    ("distilbert", "addmm", 6, swapped_rows(), "transformer.layer.1.attention.q_lin", "q_lin("),
    ("distilbert", "native_layer_norm_backward", -1, scaled(1e-3), "embeddings.LayerNorm", "Norm("),
    ("resnet-50", "relu", 0, scaled(1e-4), "embedder.embedder.activation", "self.activation("),
    ("resnet-50", "native_batch_norm", 0, scaled(1e-3), "embedder.embedder.normalization", "tion("),
]


@pytest.mark.parametrize("layers", SIZES)
@pytest.mark.parametrize(
    ("key", "name", "call", "spoil", "module", "code"),
    FAULTS,
    ids=[f"{key}-{name}-{call}" for key, name, call, *_ in FAULTS],
)
def test_planted_fault_is_named(compare, layers, key, name, call, spoil, module, code):
    last = 2 * (layers or 6)
    fault = planted(name, spoil, call=last if call == -1 else call)
    (finding,) = compare(key, layers, ("cpu+fp64", "cpu"), fault=fault).findings

    assert (finding.op, finding.cause, finding.side) == (f"aten.{name}", "kernel", "candidate")
    assert finding.phase == ("backward" if name.endswith("backward") else "forward")
    assert finding.module == module
    assert finding.source.file.startswith("transformers/") and code in finding.source.code


@pytest.mark.parametrize("layers", SIZES)
@pytest.mark.parametrize(("key", "activation"), [("distilgpt2", "tanh"), ("distilbert", "gelu")])
@pytest.mark.parametrize(
    ("target", "attention", "size"), [("cpu", "sdpa", 1e-3), ("cpu+bf16", "eager", 3e-2)]
)
def test_fault_stands_out_from_fused_attention_and_bfloat16(
    compare, target, attention, size, key, activation, layers
):
    assert_match(compare(key, layers, ("cpu", target), attention))
    fault = planted(activation, scaled(size), call=1)
    (finding,) = compare(key, layers, ("cpu", target), attention, fault).findings
    assert (finding.op, finding.cause) == (f"aten.{activation}", "kernel")
