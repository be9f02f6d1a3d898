import shutil
import warnings

import pytest
import torch
from faults import planted, scaled
from scale_support import trace, trained
from support import assert_match, blamed

import opdiff
from opdiff._capture.recording import recorder_of

WIDE = {"width": 128, "count": 3}


def limited(*args, **options):
    with pytest.warns(RuntimeWarning, match="size limit of 5 MB at op .* only sketches"):
        return trace(*args, max_size="5 mb", **WIDE, **options)


def test_near_the_limit_a_trace_goes_on_as_sketches():
    whole, path = trace(**WIDE), limited()
    assert path.stat().st_size < 5e6 < whole.stat().st_size
    with opdiff.open(path) as mixed, opdiff.open(whole) as full:
        assert (len(mixed), mixed.level, mixed.ended_early) == (len(full), "sketch", None)
        assert torch.equal(mixed[0].outputs[0], full[0].outputs[0])
        assert all(op.outputs[0] is None for op in mixed if op.step == 2 and "gelu" in op.name)
    report = opdiff.compare(whole, path)
    assert_match(report)
    assert report.coverage.identical == report.coverage.compared
    assert "holds only sketches from there on" in " ".join(str(report).split())


def test_check_does_not_vouch_for_ops_after_the_fall_back():
    report = opdiff.check(limited(fault=planted("gelu", scaled(1e-2), call=5)))
    assert report.verdict == "inconclusive"
    assert "Not checked (sketched)" in report.to_dict()["doubts"][0]


@pytest.mark.parametrize(("call", "step"), [(0, 0), (5, 2)])
def test_a_fault_is_found_before_and_after_the_fall_back(call, step):
    candidate = limited(fault=planted("gelu", scaled(1e-2), call=call))
    report = opdiff.compare(limited(torch.float64), candidate)
    assert (report.culprit.op, report.culprit.step) == ("aten.gelu", step)
    assert blamed(report)[1] == ("tolerance" if step else "kernel")


def test_at_the_limit_recording_ends_and_the_program_does_not():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        path, loss = trained(count=12, max_size=10**6)
    assert "stopped recording at its size limit of 1 MB" in str(caught[-1].message)
    assert loss == trained(count=12)[1]
    assert path.stat().st_size <= 10**6
    report = opdiff.compare(path, path)
    assert report.verdict == "inconclusive"
    assert "reached its size limit" in report.to_dict()["doubts"][0]


def test_the_default_limit_follows_the_free_space_as_it_shrinks(monkeypatch):
    usage = shutil.disk_usage(".")
    free = [40 * 10**6]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free[0]))
    with pytest.warns(RuntimeWarning, match="size limit of 20 MB"), opdiff.record("alone.h5"):
        for _ in range(60):
            torch.randn(100_000)
    with pytest.warns(RuntimeWarning, match="size limit"), opdiff.record("shared.h5"):
        free[0] = 10**6  # as if a checkpoint had been written
        for _ in range(20):
            torch.randn(100_000)
    with opdiff.open("shared.h5") as shared:
        assert shared.path.stat().st_size < 3e6


def test_a_killed_trace_reads_across_its_fall_back():
    with pytest.warns(RuntimeWarning), opdiff.record("run.h5", max_size="1MB") as recording:
        for _ in range(4):
            torch.randn(80_000)
            recording.step()
        assert recorder_of(recording).level == "sketch"
        shutil.copy("run.h5", "killed.h5")
    with opdiff.open("killed.h5") as killed:
        assert [op.output_values[0].is_sketched for op in killed] == [False, False, True, True]
        assert killed[3].output_values[0].sketch().norm == pytest.approx(283, rel=0.4)
