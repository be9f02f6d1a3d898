import contextlib
from types import SimpleNamespace

import mode_effects
import pytest
import torch
from recording_support import REPOSITORY, bits, recorded


@torch.library.custom_op("capture_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x.mH.mul(2) @ x


@torch.library.custom_op("capture_tests::wide_gram", mutates_args=())
def wide_gram(x: torch.Tensor) -> torch.Tensor:
    return x.mH @ x


wide_gram.register_autocast("cpu", torch.float32)


def effects(function, setting, mode):
    dtype = mode_effects.SETTINGS[setting][0]
    x = torch.randn(12, 12, dtype=dtype, requires_grad=True)
    sample = SimpleNamespace(input=x, args=(), kwargs={}, output_process_fn_grad=lambda y: y)

    def op(x):
        return function(x)

    op.supports_autograd = True
    op.supports_dtype = lambda *_: True
    op.supported_backward_dtypes = lambda _: {dtype}
    op.sample_inputs = lambda *_: [sample]
    return mode_effects.sweep(op, setting, 1, mode)


@pytest.mark.parametrize(
    ("name", "function", "phase"),
    [
        ("prod", lambda x: x.prod(0), "backward"),
        ("linalg.svdvals", torch.linalg.svdvals, "forward"),
        ("linalg.eigvalsh", torch.linalg.eigvalsh, "forward"),
    ],
)
def test_an_op_that_any_dispatch_mode_changes_is_in_the_manual(name, function, phase):
    assert phase in effects(function, "float32", mode_effects.PassThrough)
    assert phase in effects(function, "float32", mode_effects.recording)
    assert f"`{name}`" in (REPOSITORY / "docs/limits.md").read_text(encoding="utf-8")


def test_a_complex_pinv_is_wrong_under_a_bare_mode_and_unchanged_by_a_recording():
    assert "forward" in effects(torch.linalg.pinv, "complex64", mode_effects.PassThrough)
    assert effects(torch.linalg.pinv, "complex64", mode_effects.recording) == set()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(
    "function",
    [gram, wide_gram, lambda x: torch.linalg.vecdot(x, x), lambda x: torch.einsum("ij,jk", x, x)],
    ids=["custom", "custom with a rule", "vecdot", "einsum"],
)
def test_conjugation_and_autocast_still_work_inside_a_kernel(function, dtype, autocast, mode):
    x = torch.randn(4, 4, dtype=dtype)
    with mode(), torch.autocast("cpu", enabled=autocast):
        with recorded():
            result = function(x)
        assert bits(result) == bits(function(x))


def test_autocast_still_reaches_inside_a_fused_encoder_layer():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    with torch.no_grad(), torch.autocast("cpu"):
        with recorded() as run:
            result = layer(x)
        assert bits(result) == bits(layer(x))
    assert run.names == ["aten._transformer_encoder_layer_fwd"]
