"""`rtol` and `atol`, and the per-op metrics."""

import json
import math

import pytest
import torch
from faults import planted, scaled
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_match, blamed, compare_runs, trace_of

import opdiff
from opdiff._evidence.metrics import Tolerance, measure

QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
NAN, INF = math.nan, math.inf
CHAIN = [torch.sin, torch.exp, torch.square, torch.cos, torch.reciprocal, torch.tanh, torch.sum]


def chain(x):
    outputs = []
    for op in CHAIN:
        outputs.append(x := op(x))
    return outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_culprit_is_exactly_the_first_op_outside_isclose(dtype):
    x = torch.linspace(-1, 1.2, 200).to(dtype)
    traces = trace_of(chain, x.double()), trace_of(chain, x)
    seen = set()
    for rtol in torch.finfo(dtype).eps * 2.0 ** torch.arange(-2, 16):
        pairs = zip(CHAIN, chain(x.double()), chain(x), strict=True)
        off = [op for op, a, b in pairs if not b.double().isclose(a, float(rtol), 0).all()]
        culprit = opdiff.compare(*traces, rtol=float(rtol), atol=0).culprit
        assert (culprit and culprit.op) == (
            f"aten.{off[0].__name__.replace('square', 'pow')}" if off else None
        )
        seen.add(culprit and culprit.op)
    assert len(seen) >= 3


def test_tolerance_is_relative_to_the_reference():
    one, two = torch.tensor([1.0]), torch.tensor([2.0])
    assert_match(compare_runs(torch.abs, two, one, rtol=0.6, atol=0))
    assert blamed(compare_runs(torch.abs, one, two, rtol=0.6, atol=0)) == ("aten.abs", "tolerance")


def test_omitted_part_takes_the_default_of_assert_close():
    zero = torch.zeros(1)
    assert_match(compare_runs(torch.abs, zero, zero + 9e-6, rtol=0))
    report = compare_runs(torch.abs, zero, zero + 2e-5, rtol=0)
    assert report.culprit.details == {"rtol": 0, "atol": 1e-5}


@pytest.mark.parametrize(
    ("reference", "candidate", "verdict"),
    [
        ([NAN, INF, -INF], [NAN, INF, -INF], "match"),
        ([NAN, 1.0], [1.0, NAN], "diverged"),
        ([INF], [-INF], "diverged"),
        ([INF], [NAN], "diverged"),
        ([INF], [3e38], "diverged"),
        ([0.0], [-0.0], "match"),
    ],
)
def test_non_finite_values_match_only_by_position_and_sign(reference, candidate, verdict):
    tensors = torch.tensor(reference, dtype=torch.float64), torch.tensor(candidate)
    report = compare_runs(torch.neg, *tensors, rtol=1e3, atol=1e30)
    assert report.verdict == verdict
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.complex32, torch.complex128],
)
@pytest.mark.parametrize("tolerance", [{}, {"atol": 0.0}])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_is_compared(dtype, tolerance):
    a, b = torch.tensor([0, 1, 1]).to(dtype), torch.tensor([0, 1, 0]).to(dtype)

    def program(x):
        return torch.cat([x, x])

    assert_match(compare_runs(program, a, a.clone(), **tolerance))
    report = compare_runs(program, a, b, **tolerance)
    assert blamed(report) == ("aten.cat", "tolerance" if tolerance else "input")
    assert report.culprit.metrics.share_off == pytest.approx(1 / 3)
    assert "DIVERGED" in str(report) and json.dumps(report.to_dict(), allow_nan=False)


def test_independent_branches_give_independent_findings():
    def program():
        x = torch.linspace(0, 1, 9)
        return x.sin().exp(), x.tanh().exp()

    with planted("sin", scaled(1e-2)), planted("tanh", scaled(1e-1)):
        wrong = trace_of(program)
    report = opdiff.compare(trace_of(program), wrong, rtol=1e-3)
    assert [finding.op for finding in report.findings] == ["aten.sin", "aten.tanh"]


@pytest.mark.parametrize("bad", [-1.0, NAN, INF, "1e-3"])
def test_senseless_tolerance_is_refused(bad):
    with pytest.raises(opdiff.OpdiffError, match="rtol must be"):
        opdiff.compare("a.h5", "b.h5", rtol=bad)


def test_metrics_of_a_known_pair():
    reference = torch.tensor([[1.0, 2.0], [4.0, NAN]])
    candidate = torch.tensor([[1.0 + 2**-23, 2.0], [3.0, NAN]])
    metrics = measure(reference, candidate, Tolerance())
    assert (metrics.max_abs_error, metrics.max_rel_error, metrics.max_ulps) == (1, 0.25, 2**21)
    assert (metrics.worst_index, metrics.worst_reference, metrics.worst_candidate) == ((1, 0), 4, 3)
    assert metrics.share_off == 0.25
    assert metrics.cosine == pytest.approx(17 / math.sqrt(21 * 14))
    assert (metrics.reference_nans, metrics.candidate_nans, metrics.candidate_infinities) == (
        1,
        1,
        0,
    )


@settings(QUICK, max_examples=25)
@given(st.integers(0, 2**31), st.sampled_from([1, 7, 300_000]), st.floats(1e-7, 1))
def test_metrics_agree_with_plain_torch_across_chunks(seed, size, noise):
    generator = torch.Generator().manual_seed(seed)
    reference = torch.randn(size, generator=generator, dtype=torch.float64)
    candidate = (reference + noise * torch.randn(size, generator=generator)).float()
    error = (candidate - reference).abs()

    metrics = measure(reference, candidate, Tolerance(0.0, noise))

    assert metrics.max_abs_error == error.max() == error[metrics.worst_index]
    assert metrics.max_rel_error == (error / reference.abs()).max()
    assert metrics.share_off == (error > noise).sum().item() / size
    cosine = torch.cosine_similarity(reference, candidate.double(), 0, eps=0)
    assert metrics.cosine == pytest.approx(cosine.item(), abs=1e-9)


@settings(QUICK, max_examples=40)
@given(
    st.integers(0, 2**31),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 3, 64, 700]),
    st.sampled_from([1e-3, 1.0, 8.0]),
    st.sampled_from([0.0, 2.0]),
)
def test_torchs_own_kernels_stay_within_the_budget(seed, dtype, width, scale, mean):
    def program():
        x = ((torch.randn(5, width) + mean) * scale).to(dtype).requires_grad_()
        functional = torch.nn.functional
        results = x @ x.t() / width, x.softmax(-1), functional.gelu(x), x.cumsum(1), x.logsumexp(1)
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])

    assert_match(opdiff.check(trace_of(program, seed=seed)))


def test_cast_is_not_blamed_for_what_it_was_given():
    x = torch.linspace(0, 1, 9)
    report = compare_runs(lambda x: x.double() * 2, x, x + 1, rtol=1e-3)
    assert blamed(report) == ("aten.mul", "tolerance")
    report = compare_runs(lambda op: op(x).double() * 2, torch.sin, torch.tanh, rtol=1e-3)
    assert blamed(report) == ("aten.tanh", "tolerance")
    report = compare_runs(lambda t: (x / 3).to(t) * 2, torch.float16, torch.bfloat16, rtol=1e-3)
    assert blamed(report) == ("aten._to_copy", "tolerance")
