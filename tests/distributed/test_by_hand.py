"""Parallelism that is written with plain collectives, against a single process."""

import csv
import shutil
from pathlib import Path

import parallel_programs as programs
import pytest
from distributed_support import only_finding, recorded, single_process
from support import assert_match, line_of

import opdiff

CLEAN = [
    "tensor",
    "tensor backward named bfloat16",
    "tensor inside backward",
    "tensor inside backward named bfloat16",
    "tensor backward module train",
    "sequence backward module train",
    "sequence backward named bfloat16",
    "expert backward",
    "expert backward named bfloat16",
    "stages",
    "data backward divided",
    "columns",
    "energy unreduced named",
]
# The rank, the op and a part of its line, and a part of the origin's line.
BUGS = {
    "tensor bias backward named bfloat16": (0, "aten.addmm", "F.linear(hidden, down, bias)", None),
    "tensor unreduced": (0, "aten.mm", "partial = ", None),
    "tensor averaged named": (0, "c10d.allreduce_", "all_reduce(x, op)", "partial = "),
    "tensor first_shard inside": (1, "aten.mm", "partial = ", "up[: len(up)"),
    "tensor short module": (1, "aten.add", "return total + bias", None),
    "tensor short named": (1, "aten.add", "return total + bias", None),
    "sequence restart named bfloat16": (1, "aten.add", "x + (positions", "torch.arange(start"),
    "sequence local_norm backward module": (0, "aten.mean", "local_norm", None),
    "expert misplaced named": (0, "aten.mul", "restored * gate", "misplaced"),
    "data backward": (0, "c10d.allreduce_", "all_reduce(weight.grad)", None),
    "energy averaged": (0, "c10d.allreduce_", "all_reduce(total", "total = "),
}
OTHERS = ["sequence unsynced backward", "tensor short", "stages anyone"]


def setting_of(case):
    return {"variant": case, "dtype": "bfloat16" if "bfloat16" in case else "float32"}


def record_jobs(folder, ranks, cases, **more):
    scenarios = {case: setting_of(case) for case in cases} | more
    return recorded(folder, ranks, {n: {"program": "by_hand", **s} for n, s in scenarios.items()})


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    faults = {name: {"variant": "tensor", "fault": name} for name in ("gelu", "allreduce_")}
    return record_jobs(tmp_path_factory.mktemp("hand"), 2, [*CLEAN, *BUGS, *OTHERS], **faults)


def single(case):
    return single_process(f"{case}.h5", program="by_hand", **setting_of(case))


def assert_blamed(report, rank, op, code, origin):
    assert report.verdict == "diverged", report
    culprit = report.culprit
    assert (culprit.rank, culprit.op, culprit.cause) == (rank, op, "structure"), report
    assert code in culprit.source.code, report
    assert origin is None or origin in culprit.origin.source.code, report
    with opdiff.open(report.traces[culprit.side] / f"rank{rank}.h5") as trace:
        assert (trace[culprit.index].name, trace[culprit.index].source) == (op, culprit.source)


@pytest.mark.parametrize("case", CLEAN)
def test_a_right_job_matches(jobs, case):
    assert_match(opdiff.compare(single(case), jobs / case))


@pytest.mark.parametrize("case", BUGS)
def test_a_bug_is_blamed_on_its_rank_and_line(jobs, case):
    assert_blamed(opdiff.compare(single(case), jobs / case), *BUGS[case])


def test_a_gradient_that_is_never_reduced(jobs):
    case = "sequence unsynced backward"
    culprit = opdiff.compare(single(case), jobs / case).culprit
    assert (culprit.phase, culprit.op) == ("backward", "aten.mm")
    assert "An all-reduce may be missing" in culprit.message


@pytest.mark.parametrize(
    ("fault", "op"), [("gelu", "aten.gelu"), ("allreduce_", "c10d.allreduce_")]
)
def test_kernels_and_collectives_are_still_checked(jobs, fault, op):
    assert only_finding(opdiff.compare(single("tensor"), jobs / fault)) == (1, 0, op, "kernel")


def test_the_job_may_be_the_reference(jobs):
    assert_match(opdiff.compare(jobs / "expert backward", single("expert backward")))
    case = "sequence restart named bfloat16"
    report = opdiff.compare(jobs / case, single(case))
    assert_blamed(report, *BUGS[case])
    culprit = report.culprit
    assert (culprit.side, culprit.counterpart.side) == ("reference", "candidate")
    assert culprit.counterpart.source.line == line_of(programs.attention, "torch.arange")
    assert "reference's first op to make numbers that the candidate never has" in culprit.message
    assert f"rank1.h5' --op {culprit.index}" in str(report)
    report.write_html("page.html")
    report.write_csv("ops.csv")
    rows = csv.DictReader(Path("ops.csv").read_text("utf-8-sig").splitlines())
    found = [(row["rank"], row["reference_op"]) for row in rows if row["status"] == "finding"]
    assert found == [("1", "aten.add")]


@pytest.mark.parametrize(
    ("case", "doubt"),
    [("tensor short", "Rank 1 ends with"), ("stages anyone", "do not show what c10d.recv_any")],
)
def test_what_cannot_be_shown_is_inconclusive(jobs, case, doubt):
    report = opdiff.compare(single(case), jobs / case)
    assert report.verdict == "inconclusive" and doubt in report.to_dict()["doubts"][0], report


def test_a_missing_rank_is_neither_a_match_nor_a_bug(jobs):
    shutil.copytree(jobs / "tensor", "part", ignore=shutil.ignore_patterns("rank1.h5"))
    report = opdiff.compare(single("tensor"), "part")
    assert report.verdict == "inconclusive" and "is missing rank 1" in str(report)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    record_jobs(tmp_path, 4, [*CLEAN, *BUGS])
    for case in CLEAN:
        assert_match(opdiff.compare(single(case), tmp_path / case))
    for case, expected in BUGS.items():
        assert_blamed(opdiff.compare(single(case), tmp_path / case), *expected)
