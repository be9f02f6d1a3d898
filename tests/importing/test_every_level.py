"""One model and one list of faults, held to every kind of evidence that opdiff compares."""

import itertools
from unittest import mock

import pytest
import torch.distributed as dist
from distributed_support import torchrun
from importing.dumped_model import train
from support import ROOT, assert_match

import opdiff

HARMLESS = ["noise", "bf16"]
# Each with a piece of the line that has the fault.
FAULTS = {
    "noise-tanh": "self.act(",
    "noise-gelu_backward": "F.gelu(",
    "noise-swap": "F.gelu(",
    "eps": "self.norm(",
    "weight": "self.up(",
    "softsign": "self.act(",
    "sum": "F.cross_entropy(",
    "rate": "optimizer.step(",
    "noise-rate": "optimizer.step(",
}
DUMPS = ["tensor", "statistics"]
LEVELS = ["full", "sketch", "shards", *DUMPS]
# A dump lacks the optimizer's ops, and no statistic moves when rows change places.
SHOWN_LATER = {*itertools.product(DUMPS, ["rate", "noise-rate"]), ("statistics", "noise-swap")}


def record(path, changes, level="full", rank=None):
    recording = opdiff.record(path, level, overwrite=True)
    train(mock.Mock(), changes.split("-"), rank=rank, recording=recording)
    return path


@pytest.fixture(scope="module")
def compare(imported, tmp_path_factory):
    jobs = tmp_path_factory.mktemp("jobs")
    with mock.patch.dict("os.environ", PYTHONPATH=f"{ROOT / 'tests'}:{ROOT / 'tools'}"):
        done = torchrun(2, __file__, cwd=jobs)
    assert not done.returncode, done.stderr

    def against_reference(level, changes):
        if level in DUMPS:
            return opdiff.compare(imported(f"{level}-mix"), imported(f"{level}-mix-{changes}"))
        if level == "shards":
            return opdiff.compare(record("reference.h5", ""), jobs / changes)
        return opdiff.compare(record("reference.h5", "", level), record("other.h5", changes, level))

    return against_reference


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("changes", HARMLESS)
def test_rounding_is_a_match(compare, level, changes):
    assert_match(compare(level, changes))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_at_its_line(compare, level, fault):
    report = compare(level, fault)
    assert report.verdict == "diverged", report
    assert FAULTS[fault] in report.culprit.source.code or (level, fault) in SHOWN_LATER, report


@pytest.mark.parametrize("level", LEVELS)
def test_a_step_fewer_is_no_match(compare, level):
    is_dump = level in DUMPS  # which may hold any of a run's steps
    assert compare(level, "short").verdict == ("inconclusive" if is_dump else "diverged")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in (*HARMLESS, *FAULTS, "short"):
        record(name, name, rank=dist.get_rank())
    dist.destroy_process_group()
