"""TF32, in traces labelled as CUDA's, from CPU kernels that round as its matrix units may."""

import contextlib
from unittest import mock

import pytest
import torch
from devices.cuda_sequence import labelled_cuda
from faults import noisy, one_element, planted, scaled
from support import assert_match, blamed, trace_of
from torch.nn import functional as F

import opdiff
from opdiff._check import modes, rating
from opdiff._check.kernels import check_kernel
from opdiff._devices.environment import saturation_key
from opdiff._quiet import no_warnings

SWITCH = 'torch.backends.cuda.matmul.fp32_precision = "ieee"'


def short(tensor, rounding=torch.round):
    mantissa, exponent = tensor.double().frexp()
    return torch.ldexp(rounding(mantissa * 2048) / 2048, exponent)


def half_away(tensor):
    return (tensor + tensor.sign() / 2).trunc()


def rounded(rounding):
    return lambda a, b: (short(a, rounding) @ short(b, rounding)).float()


def truncating_sum(a, b):
    """Eight terms at a time, rounding each total towards zero."""
    total = torch.zeros(len(a), b.shape[1], dtype=torch.float64)
    for left, right in zip(short(a).split(8, 1), short(b).split(8), strict=True):
        mantissa, exponent = (total + left @ right).frexp()
        total = torch.ldexp((mantissa * 2**24).trunc() / 2**24, exponent)
    return total.float()


def by_fft(x, weight, *_):
    """Rounds the transformed operands, which no rounding of the operands themselves imitates."""
    size = x.shape[-1]
    a, b = (torch.view_as_real(torch.fft.rfft(t.double(), size)) for t in (x, weight))
    a, b = (torch.view_as_complex(short(t)) for t in (a, b))
    spectrum = (a[:, None] * b.conj_physical()).sum(2)
    return torch.fft.irfft(spectrum, size)[..., : size - weight.shape[-1] + 1].float().contiguous()


@contextlib.contextmanager
def cuda_kernel(name, compute, spoil=None, precision="tf32"):
    real = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *arguments):
        if arguments[0].dtype == torch.float64:
            return real.call_boxed(keys, *arguments)
        result = compute(*arguments)
        if spoil:
            spoil(result)
        return result

    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    with torch.library._scoped_library("aten", "IMPL") as library, labelled_cuda():
        with no_warnings():
            library.impl(name, kernel, "CPU", with_keyset=True)
        matmul.fp32_precision = precision
        try:
            yield
        finally:
            matmul.fp32_precision = before


def product(terms=64):
    return (torch.randn(24, terms) @ torch.randn(terms, 40) / terms).tanh()


def convolution():
    return (F.conv1d(torch.randn(4, 6, 64), torch.randn(8, 6, 5)) / 8).tanh()


def compared(program, kernel, *args):
    return opdiff.compare(trace_of(program, *args), trace_of(program, *args, fault=kernel))


@pytest.mark.parametrize("rounding", [torch.round, half_away, torch.trunc])
def test_tf32_is_a_match_that_names_its_switch(rounding):
    report = compared(product, cuda_kernel("mm", rounded(rounding)), 512)
    assert_match(report)
    assert "TF32" in str(report)
    assert SWITCH in " ".join(str(report).split())


def test_check_knows_tf32_too():
    report = opdiff.check(trace_of(product, fault=cuda_kernel("mm", rounded(torch.round))))
    assert_match(report)
    assert "TF32" in str(report)


def test_long_sum_may_truncate_as_it_accumulates():
    assert_match(compared(product, cuda_kernel("mm", truncating_sum), 4096))


@pytest.mark.parametrize(
    "compute", [rounded(torch.round), lambda a, b: (a.double() @ b.double()).float()]
)
@pytest.mark.parametrize(
    "spoil", [scaled(2e-5), scaled(-7e-4), noisy(2e-5), noisy(3e-4), one_element(1e-3)]
)
def test_tf32_hides_no_fault_whether_or_not_the_kernel_uses_it(compute, spoil):
    assert blamed(compared(product, cuda_kernel("mm", compute, spoil))) == ("aten.mm", "kernel")


def test_tf32_with_its_switch_off_is_a_fault():
    report = compared(product, cuda_kernel("mm", rounded(torch.round), precision="ieee"))
    assert blamed(report) == ("aten.mm", "kernel")
    assert "does not allow it" in " ".join(str(report).split())


@pytest.fixture
def replayed_sizes(monkeypatch):
    """Makes a small tensor count as large, and lists the sizes that the modes then replay."""
    for constant in ("_SCREENED", "_LARGEST_WHOLE", "_SLAB"):
        monkeypatch.setattr(rating, constant, 4096)
    sizes, replay = [], modes.replay

    def watched(part, **options):
        sizes.append(part.output_values[0].numel)
        return replay(part, **options)

    monkeypatch.setattr(modes, "replay", watched)
    return sizes


@pytest.mark.parametrize(
    ("spoil", "precision", "verdict", "note"),
    [
        (None, "tf32", "match", "run in TF32"),
        (one_element(1e-3, at=0.9), "tf32", "diverged", "more than TF32 explains"),
        (None, "ieee", "diverged", "does not allow it"),
    ],
)
def test_tf32_of_a_large_matmul_is_judged_in_slabs(spoil, precision, verdict, note, replayed_sizes):
    kernel = cuda_kernel("mm", rounded(torch.round), spoil, precision)
    report = compared(lambda: torch.randn(128, 64) @ torch.randn(64, 192), kernel)
    assert report.verdict == verdict
    assert note in " ".join(str(report).split())
    assert max(replayed_sizes) <= 4096


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_saturation_of_a_large_tensor_is_judged_in_slabs(is_spoiled, replayed_sizes):
    def saturate(result):
        result.nan_to_num_()
        result[100, 7] += 1000 * is_spoiled

    x = torch.ones(128, 128).index_fill(0, torch.tensor([3, 120]), 300).half()
    with opdiff.open(trace_of(lambda: x * x, fault=planted("mul.Tensor", saturate))) as trace:
        (op,) = trace
        assert check_kernel("candidate", op, {}).is_wrong
        check = check_kernel("candidate", op, {saturation_key("cpu"): True})
    assert check.is_wrong == is_spoiled
    assert max(replayed_sizes) <= 4096


def test_bfloat16_operands_are_not_tf32():
    def narrow(a, b):
        return (a.bfloat16().double() @ b.bfloat16().double()).float()

    assert blamed(compared(product, cuda_kernel("mm", narrow))) == ("aten.mm", "kernel")


def test_convolution_may_round_transformed_operands():
    report = compared(convolution, cuda_kernel("convolution", by_fft))
    assert_match(report)
    assert "torch.backends.cudnn.conv.fp32_precision" in str(report)
    for spoil in (scaled(3e-4), noisy(3e-3), one_element(5e-3)):
        report = compared(convolution, cuda_kernel("convolution", by_fft, spoil))
        assert blamed(report) == ("aten.convolution", "kernel")


def test_environment_names_torch_npu_only_where_it_is_loaded():
    with mock.patch.dict("sys.modules", torch_npu=mock.Mock(__version__="2.13.0.post1")):
        loaded = trace_of(product)
    with opdiff.open(loaded) as left, opdiff.open(trace_of(product)) as right:
        assert left.environment["torch_npu"] == "2.13.0.post1"
        assert "torch_npu" not in right.environment
