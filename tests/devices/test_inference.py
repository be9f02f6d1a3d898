"""Ascend's inference ops on the simulation, against the same computations by hand."""

import pytest
from devices import inference_programs as programs
from support import assert_match, blamed

import opdiff


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run_python):
    recorded = tmp_path_factory.mktemp("inference")
    done = run_python(programs.__file__, folder=recorded)
    assert done.returncode == 0, done.stderr
    return recorded


@pytest.mark.parametrize("name", ["attention", "latent_cache", "experts", "quantised"])
def test_fused_ops_match_the_same_by_hand(folder, name):
    by_hand = programs.record(getattr(programs, name), "cpu", "cpu.h5")
    report = opdiff.compare(by_hand, folder / f"{name}.h5")
    assert_match(report)
    assert not report.coverage.not_replayed
    assert_match(opdiff.check(folder / f"{name}.h5"))


@pytest.mark.parametrize("name", programs.FAULTS)
def test_a_wrong_kernel_is_named(folder, name):
    by_hand = programs.record(programs.FAULTS[name][0], "cpu", "cpu.h5")
    report = opdiff.compare(by_hand, folder / f"{name.partition('::')[2]}.h5")
    assert blamed(report) == (name.replace("::", "."), "kernel")


@pytest.mark.parametrize(("name", "op"), [("attention", "rotary"), ("latent_cache", "rope_cache")])
def test_writes_that_the_schema_leaves_out_are_the_ops_own(folder, name, op):
    with opdiff.open(folder / f"{name}.h5") as trace:
        assert [len(each.written) for each in trace if op in each.name] == [2]
        assert not any(each.kind == "opaque" for each in trace)


def test_fused_quantising_counts_as_rounding(folder):
    in_floats = programs.record(lambda d: programs.quantised(d, rounds=False), "cpu", "cpu.h5")
    report = opdiff.compare(in_floats, folder / "quantised.h5")
    assert_match(report)
    assert "The candidate quantises tensors" in str(report)
