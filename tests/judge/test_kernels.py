import pytest
import torch
from faults import noisy, one_element, place_for, planted, scaled, swapped_rows
from support import assert_match, blamed, line_of, trace_of, trace_on
from torch import nn
from torch.nn import functional as F

import opdiff


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        normed = self.norm(x)
        hidden = self.up(normed)
        active = F.gelu(hidden)
        return x + self.down(active)


def build():
    return nn.Sequential(Block(), Block(), Block()), (torch.randn(12, 32),)


def against_float64(fault, target="cpu"):
    reference = trace_on(build, "cpu+fp64", backward=True)
    return opdiff.compare(reference, trace_on(build, target, backward=True, fault=fault))


@pytest.mark.parametrize("target", ["cpu", "cpu+bf16", "cpu+fp16", "cpu+autocast-bf16"])
def test_rounding_alone_is_a_match(target):
    report = against_float64(None, target)
    assert_match(report)
    assert report.coverage.compared == report.coverage.ops > 40


@pytest.mark.parametrize(
    ("name", "call", "spoil", "target", "module", "line", "phase"),
    [
        ("gelu", 1, scaled(1e-5), "cpu", "1", "F.gelu", "forward"),
        ("gelu", 1, noisy(2e-5), "cpu", "1", "F.gelu", "forward"),
        ("gelu", 2, scaled(2e-2), "cpu+bf16", "2", "F.gelu", "forward"),
        ("addmm", 2, one_element(), "cpu", "1.up", "self.up(", "forward"),
        ("addmm", 2, one_element(), "cpu+bf16", "1.up", "self.up(", "forward"),
        ("addmm", 1, swapped_rows(), "cpu+fp16", "0.down", "self.down(", "forward"),
        ("native_layer_norm_backward", 0, scaled(1e-3), "cpu", "2.norm", "self.norm(", "backward"),
        ("gelu_backward", 2, scaled(1e-4), "cpu", "0", "F.gelu", "backward"),
    ],
)
def test_planted_fault_is_named(name, call, spoil, target, module, line, phase):
    report = against_float64(planted(name, spoil, call=call), target)

    (finding,) = report.findings
    assert (finding.op, finding.cause, finding.side) == (f"aten.{name}", "kernel", "candidate")
    assert (finding.module, finding.phase) == (module, phase)
    assert finding.source.line == line_of(Block.forward, line)


def test_fault_on_the_reference_is_blamed_on_the_reference():
    wrong = trace_on(build, "cpu", fault=planted("gelu", scaled(1e-4), call=0))
    report = opdiff.compare(wrong, trace_on(build, "cpu"))
    assert report.culprit.side == "reference"
    assert "The candidate is right" in report.culprit.message


def test_wrong_element_is_located():
    report = against_float64(planted("addmm", one_element(at=0.5), call=0))
    assert report.culprit.error.worst_index == (6, 0)
    assert report.culprit.error.share_off == 1 / (12 * 64)
    assert "element [6, 0]" in report.culprit.message


def test_the_figures_are_of_the_element_that_the_message_names():
    culprit = against_float64(planted("gelu", scaled(1e-3), call=0)).culprit
    error = culprit.error
    assert f"element {list(error.worst_index)}" in culprit.message
    assert error.worst_candidate == pytest.approx(error.worst_reference * 1.001, rel=1e-5)


def test_repeats_are_one_finding_and_the_earliest_fault_comes_first():
    with planted("gelu", scaled(1e-4)), planted("native_layer_norm_backward", scaled(0.5), call=1):
        wrong = trace_on(build, "cpu", backward=True)
    report = opdiff.compare(trace_on(build, "cpu+fp64", backward=True), wrong)

    assert [(f.op, f.count, f.modules) for f in report.findings] == [
        ("aten.gelu", 3, ("0", "1", "2")),
        ("aten.native_layer_norm_backward", 1, ("1.norm",)),
    ]


def test_the_same_fault_on_both_sides_is_no_divergence():
    traces = [trace_on(build, "cpu", fault=planted("gelu", scaled(1e-2))) for _ in range(2)]
    assert_match(opdiff.compare(*traces))


def test_nan_from_a_kernel_is_blamed_on_it_alone():
    report = against_float64(planted("gelu", lambda out: out[3].fill_(torch.nan), call=1))
    assert [(f.op, f.module) for f in report.findings] == [("aten.gelu", "1")]


def test_wrong_index_is_a_fault_and_a_tie_is_not():
    x = torch.tensor([[1.0, 5.0, 5.0, 2.0]])
    clean = trace_of(torch.argmax, x, 1)
    tie = trace_of(torch.argmax, x, 1, fault=planted("argmax", lambda out: out.fill_(2)))
    wrong = trace_of(torch.argmax, x, 1, fault=planted("argmax", lambda out: out.fill_(3)))

    assert opdiff.check(tie).verdict == "match"
    assert blamed(opdiff.compare(clean, wrong)) == ("aten.argmax", "kernel")


def test_cast_that_truncates_is_wrong():
    x = torch.randn(1000)

    def truncate(out):
        out.copy_((x.view(torch.int32) >> 16).short().view(torch.bfloat16))

    def program():
        return x.bfloat16() * 2

    key, real = place_for("copy_")
    with torch.library._scoped_library("aten", "IMPL") as library:

        def copy(keys, target, source, *rest):
            if target.dtype == torch.bfloat16 and source is x:
                truncate(target)
                return target
            return real(keys, target, source, *rest)

        library.impl("copy_", copy, key, with_keyset=True)
        wrong = trace_of(program)
    assert blamed(opdiff.compare(trace_of(program), wrong)) == ("aten._to_copy", "kernel")


def test_fused_lstm_is_judged_against_its_unfused_form():
    def lstm():
        return nn.LSTM(8, 16, num_layers=2, bidirectional=True), (torch.randn(5, 3, 8),)

    reference = trace_on(lstm, "cpu+fp64", backward=True)
    report = opdiff.compare(reference, trace_on(lstm, "cpu", backward=True))
    assert_match(report)
    assert not report.coverage.not_replayed


def test_comparing_leaves_the_random_state_alone():
    traces = trace_on(build, "cpu+fp64"), trace_on(build, "cpu+bf16")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        report = opdiff.compare(*traces)
    assert_match(report)
    assert report.to_dict()["contributions"]
    assert torch.equal(state, torch.get_rng_state())


def test_check_judges_one_trace():
    assert_match(opdiff.check(trace_on(build, "cpu+bf16", backward=True)))
    wrong = trace_on(build, "cpu", fault=planted("gelu", scaled(1e-4), call=1))
    assert (opdiff.check(wrong).culprit.op, opdiff.check(wrong).culprit.module) == (
        "aten.gelu",
        "1",
    )


def test_check_on_a_target_tests_that_target_with_the_recorded_strides():
    def program():
        x = torch.randn(6, 8)
        return x.tanh() + x.t().tanh().t()

    def is_transposed_float32(x):
        return x.dtype == torch.float32 and not x.is_contiguous()

    clean = trace_of(program)
    for target in ("cpu", "cpu+bf16", "cpu+fp64"):
        assert_match(opdiff.check(clean, on=target))
    with planted("tanh", scaled(1e-3), when=is_transposed_float32):
        report = opdiff.check(clean, on="cpu")
    assert blamed(report) == ("aten.tanh", "kernel")
    assert report.culprit.count == 1


@pytest.mark.parametrize(
    ("name", "factorise"), [("_linalg_svd", torch.linalg.svd), ("linalg_qr", torch.linalg.qr)]
)
def test_factors_are_judged_by_their_identities(name, factorise):
    x = torch.randn(9, 6)
    assert_match(opdiff.compare(trace_of(factorise, x.double()), trace_of(factorise, x)))
    wrong = trace_of(factorise, x, fault=planted(name, scaled(1e-4)))
    assert blamed(opdiff.compare(trace_of(factorise, x), wrong)) == (f"aten.{name}", "kernel")


def test_large_16_bit_error_is_not_excused_because_the_cpu_kernel_shares_it():
    with planted("gelu", scaled(5e-2), when=lambda x, **_: x.dtype == torch.bfloat16):
        report = opdiff.check(trace_on(build, "cpu+bf16"))
    assert blamed(report) == ("aten.gelu", "kernel")


def test_fused_attention_backward_with_large_scores_is_only_rounding():
    def program():
        q, k, v = (
            torch.randn(3, 1, 4, 19, 64) + torch.tensor([12, 12, 0]).view(3, 1, 1, 1, 1)
        ).requires_grad_()
        F.scaled_dot_product_attention(q, k, v).backward(torch.randn(1, 4, 19, 64))

    assert_match(opdiff.check(trace_of(program)))


def test_a_difference_tells_its_own_error_from_what_it_inherits():
    report = against_float64(planted("gelu", scaled(1e-3), call=1))
    rows = {row["candidate_index"]: row for row in report.to_dict()["differences"]}
    culprit = rows.pop(report.culprit.index)
    assert culprit["own_error"] == pytest.approx(1e-3, rel=0.01)
    assert culprit["inherited_error"] < 1e-6 < culprit["budget"] < 1e-5
    assert all(row["own_error"] <= row["budget"] < 1e-3 for row in rows.values())
    heir = next(row for index, row in rows.items() if index > report.culprit.index)
    assert heir["inherited_error"] == pytest.approx(1e-3, rel=0.01)


def test_subnormals_that_all_round_one_way_are_no_bias():
    moments = (torch.randn(128, 32).square() * 3 * 2**-24).half()
    assert_match(opdiff.check(trace_of(lambda: moments * 0.95)))
    flushed = trace_of(lambda: moments * 0.95, fault=planted("mul.Tensor", scaled(-1)))
    assert opdiff.check(flushed).culprit.cause == "kernel"


def test_the_distance_of_a_point_from_itself_may_be_the_root_of_a_rounding():
    x = torch.randn(40, 8) + 1
    assert torch.cdist(x, x).diagonal().max() > 1e-4
    assert_match(opdiff.check(trace_of(torch.cdist, x, x)))
    wrong = trace_of(torch.cdist, x, x, fault=planted("_euclidean_dist", scaled(1e-4)))
    assert opdiff.check(wrong).culprit.cause == "kernel"
