"""Jobs of two real processes. They are in one file so that one test process records them."""

import json
import shutil
from pathlib import Path

import distributed_programs as programs
import pytest
import torch
from distributed_support import only_finding, single_process, torchrun
from support import assert_match, call_cli, line_of

import opdiff

STYLES = pytest.mark.parametrize("style", ["ddp", "fsdp", "tp"])


@STYLES
def test_two_clean_runs_match(runs, style):
    report = opdiff.compare(runs / style, runs / f"{style}-again")
    assert_match(report)
    assert report.coverage.identical == report.coverage.compared > 200
    assert [each["rank"] for each in report.to_dict()["ranks"]] == [0, 1]


@STYLES
def test_a_fault_is_blamed_on_its_rank_step_and_op(runs, style):
    report = opdiff.compare(runs / style, runs / f"{style}-fault")
    assert only_finding(report) == (1, 1, "aten.gelu", "kernel")
    assert report.culprit.module == "block"
    assert report.culprit.source.line == line_of(programs.Block, "F.gelu")
    assert "on rank 1" in str(report).splitlines()[0]


@STYLES
def test_a_job_matches_a_single_process(runs, style):
    report = opdiff.compare(runs / "single.h5", runs / style)
    assert_match(report)
    held, every = (word for word in report.to_dict()["notes"][0].split() if word.isdigit())
    assert held == every


def test_a_fault_is_found_against_a_single_process(runs):
    report = opdiff.compare(runs / "single.h5", runs / "tp-fault")
    assert only_finding(report) == (1, 1, "aten.gelu", "kernel")


def test_the_job_may_be_the_reference(runs):
    report = opdiff.compare(runs / "tp-fault", runs / "single.h5")
    assert only_finding(report) == (1, 1, "aten.gelu", "kernel")
    assert report.culprit.side == "reference"
    assert "of the reference on rank 1" in str(report).splitlines()[0]


def test_right_kernels_that_compute_something_else_are_found_against_a_single_process(runs):
    single = single_process("other.h5", variant="other_eps", rank=0)
    report = opdiff.compare(single, runs / "tp")
    assert only_finding(report) == (0, 0, "aten.native_layer_norm", "argument")


def test_adam_may_magnify_a_gradient_that_is_only_noise_but_not_use_another_rate(runs):
    """The softmax cancels the key's bias, whose gradient is 1e9 times smaller in float64."""
    single = single_process("wide.h5", variant="adam", dtype="float64")
    assert_match(opdiff.compare(single, runs / "ddp-adam"))
    single = single_process("faster.h5", variant="adam other_rate", dtype="float64")
    report = opdiff.compare(single, runs / "ddp-adam")
    assert only_finding(report) == (0, 0, "aten.addcdiv_", "argument")


def test_the_noise_that_adam_magnifies_hides_no_other_data(runs):
    report = opdiff.compare(single_process("adam.h5", variant="adam"), runs / "tp-data")
    assert only_finding(report) == (1, 1, "aten.native_layer_norm", "input")


def test_reduced_gradients_are_results_although_no_optimizer_reads_them(runs):
    single = single_process("gradients.h5", variant="no_step")
    report = opdiff.compare(single, runs / "ddp-gradients")
    assert_match(report)
    assert "gradient of head.weight" in [each["name"] for each in report.to_dict()["results"]]
    report = opdiff.compare(single, runs / "ddp-summed")
    assert report.verdict == "diverged" and "2 times the reference's" in report.culprit.message


def test_a_job_that_takes_more_steps_than_the_single_process_is_no_match(runs):
    report = opdiff.compare(single_process("short.h5", steps=1), runs / "ddp")
    assert (report.verdict, report.culprit.cause) == ("diverged", "structure")


def test_other_buckets_and_a_comm_hook_are_no_divergence(runs):
    assert_match(opdiff.compare(runs / "ddp", runs / "ddp-hook"))
    assert_match(opdiff.compare(runs / "single.h5", runs / "ddp-hook"))


@pytest.mark.parametrize(("left", "right"), [("", "-float64"), ("-sketch", "-sketch64")])
def test_rounding_across_ranks_is_a_match(runs, left, right):
    report = opdiff.compare(runs / f"collectives{left}", runs / f"collectives{right}")
    assert_match(report)
    assert report.coverage.identical < report.coverage.compared


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("", "-max", (0, 0, "c10d.allreduce_", "argument")),
        ("", "-odd", (1, 0, "c10d.allreduce_", "argument")),
        ("", "-wrong", (1, 0, "c10d.allreduce_", "kernel")),
        ("-wrong", "", (1, 0, "c10d.allreduce_", "kernel")),
        ("", "-early", (1, 0, "aten.tanh", "kernel")),
        ("-sketch", "-sketchwrong", (1, 0, "c10d.allreduce_", "tolerance")),
        ("-sketch", "-sketchearly", (1, 0, "aten.tanh", "tolerance")),
    ],
)
def test_blame_follows_the_data_through_every_collective(runs, left, right, expected):
    report = opdiff.compare(runs / f"collectives{left}", runs / f"collectives{right}")
    assert only_finding(report) == expected


def test_a_tolerance_names_the_rank_that_left_it_first(runs):
    report = opdiff.compare(runs / "collectives", runs / "collectives-early", rtol=1e-4)
    assert only_finding(report) == (1, 0, "aten.tanh", "tolerance")


def test_findings_are_in_dataflow_order_not_in_that_of_ranks_or_indices(runs):
    first, second = opdiff.compare(runs / "pipeline", runs / "pipeline-both").findings
    assert (first.rank, first.cause, second.rank, second.cause) == (1, "kernel", 0, "argument")
    assert first.index > second.index


def test_check_replays_every_collective(runs):
    report = opdiff.check(runs / "collectives")
    assert_match(report)
    assert "collective" not in report.coverage.skipped
    wrong = opdiff.check(runs / "collectives-wrong")
    assert only_finding(wrong) == (1, 0, "c10d.allreduce_", "kernel")


def test_a_collective_is_read_once_it_has_finished_and_is_never_waited_for(runs):
    with opdiff.open(runs / "late_rank/rank0.h5") as trace:
        assert [op.name for op in trace] == ["aten.mul", "aten.sin", "c10d.allreduce_", "aten.add"]
        assert torch.equal(trace[2].inputs[0], torch.full((4,), 2.0))
        assert torch.equal(trace[2].outputs[0], torch.full((4,), 6.0))
        assert trace[2].source.line == line_of(programs.late_rank, "dist.all_reduce")
        assert not trace.doubts
    with opdiff.open(runs / "late_rank-impatient/rank0.h5") as trace:
        assert "used the result of c10d.allreduce_ before" in trace.doubts[0]


def test_a_killed_rank_is_reported(runs):
    report = opdiff.compare(runs / "ddp", runs / "ddp-killed")
    assert report.verdict == "inconclusive"
    assert any("rank 1" in d and "killed" in d for d in report.to_dict()["doubts"]), report


@pytest.mark.parametrize("side", [0, 1])
def test_a_missing_rank_is_reported(runs, side):
    shutil.copytree(runs / "collectives", "part", ignore=shutil.ignore_patterns("rank1.h5"))
    report = opdiff.compare(*[runs / "collectives-float64", "part"][:: 1 - 2 * side])
    assert report.verdict == "inconclusive"
    assert "is missing rank 1, of 2 ranks" in str(report)
    Path("part/rank1.h5").touch()
    assert "rank 1 cannot be compared" in str(opdiff.compare("part", "part"))


def test_a_rank_that_a_filter_left_out_is_a_stated_skip(runs):
    report = opdiff.compare(runs / "collectives-filtered", runs / "collectives-float64")
    assert_match(report)
    assert "left out rank 1" in str(report)


def test_what_an_unseen_rank_brings_is_no_match(runs):
    pairs = [("collectives-filtered", "collectives-early")]
    pairs.append(("collectives/rank0.h5", "collectives-early/rank0.h5"))
    for left, right in pairs:
        culprit = opdiff.compare(runs / left, runs / right).culprit
        assert (culprit.op, culprit.details["absent_ranks"]) == ("c10d.recv_", [1])


def test_folders_that_cannot_be_compared_are_refused(runs):
    Path("empty").mkdir()
    shutil.copytree(runs / "pipeline", "swapped")
    shutil.copy("swapped/rank0.h5", "swapped/rank1.h5")
    assert "was recorded by rank 0" in str(opdiff.compare("swapped", "swapped"))
    for left, right, cause in [
        ("empty", runs / "ddp", "holds no rank's trace"),
        (runs / "ddp", "nowhere", "does not exist"),
        (runs / "ddp/rank0.h5", runs / "ddp", "is one rank of a job"),
        (runs / "single.h5", runs / "collectives-sketch", "holds sketches"),
    ]:
        with pytest.raises(opdiff.OpdiffError, match=cause):
            opdiff.compare(left, right)
    with pytest.raises(opdiff.OpdiffError, match="Give the single process first"):
        opdiff.compare(runs / "ddp", runs / "single.h5", rtol=1e-3)


def test_show_and_repro_take_folders(runs, capfd, monkeypatch):
    def cli(*args):
        return call_cli(capfd, monkeypatch, *args)

    shown = cli("show", runs / "ddp-killed")
    assert "a job of 2 ranks" in shown.stdout and "ended early" in shown.stdout
    refused = cli("show", runs / "ddp", "--ops")
    assert refused.returncode == 2 and "rank0.h5" in refused.stderr
    refused = cli("repro", runs / "collectives", runs / "collectives-wrong")
    assert refused.returncode == 2 and "rank1.h5 --op" in refused.stderr
    assert cli("repro", runs / "pipeline", runs / "pipeline-both", "--no-shrink").returncode == 0
    assert "softplus" in Path("repro.py").read_text()


def test_compare_under_torchrun_gives_one_report(runs):
    folders = runs / "collectives", runs / "collectives-early"
    outputs = "--json", "report.json", "--html", "report.html"
    done = torchrun(2, "-m", "opdiff", "compare", *folders, *outputs)
    assert done.returncode == 1 and "bug in opdiff" not in done.stderr
    alone = opdiff.compare(*folders)
    assert done.stdout.split() == str(alone).split()
    assert json.loads(Path("report.json").read_text()) == alone.to_dict()
    assert "aten.tanh" in Path("report.html").read_text()
