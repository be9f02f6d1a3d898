import pytest
import torch
from support import assert_match, blamed, compare_runs, trace_of

import opdiff
from opdiff._ops import registry, replayable, tables
from opdiff._ops.references import FORMULAS

X = torch.linspace(-3, 3, 64)
ERROR = {"swish": 0.0}


@torch.library.custom_op("opdiff_tests::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
    return x * (beta * x).sigmoid() * (1 + ERROR["swish"])


@torch.library.custom_op("opdiff_tests::fast_tanh", mutates_args=())
def fast_tanh(self: torch.Tensor) -> torch.Tensor:
    return 2 * (2 * self).sigmoid() - 1


@pytest.fixture(autouse=True)
def _unregistered():
    yield
    registry.REGISTERED.clear()
    ERROR["swish"] = 0.0


def with_errors(reference, candidate):
    def program(side):
        dtype, ERROR["swish"] = side
        return swish(X.to(dtype) * 2, 1.5).exp()

    return compare_runs(program, (torch.float64, reference), (torch.float32, candidate))


def test_unknown_op_is_judged_against_the_other_side_and_coverage_says_so():
    report = with_errors(0, 0)
    assert_match(report)
    assert report.coverage.not_replayed == {"opdiff_tests.swish": 1}
    assert "no float64 reference: 1 (opdiff_tests.swish)" in " ".join(str(report).split())
    assert blamed(with_errors(0, 1e-4)) == ("opdiff_tests.swish", "tolerance")


@pytest.mark.parametrize("op", ["opdiff_tests::swish", swish, torch.ops.opdiff_tests.swish.default])
def test_reference_tells_which_side_is_wrong(op):
    opdiff.register_op(op, reference=lambda t, b: t * (b * t).sigmoid())
    assert not with_errors(0, 0).coverage.not_replayed
    for errors, side in (((1e-4, 0), "reference"), ((0, 1e-4), "candidate")):
        culprit = with_errors(*errors).culprit
        assert (culprit.cause, culprit.side) == ("kernel", side)


@pytest.mark.parametrize("reference", [None, lambda x, beta: x * (beta * x).sigmoid()])
def test_registered_tolerance_replaces_the_budget(reference):
    opdiff.register_op(swish, reference=reference, rtol=1e-2, atol=0)
    assert_match(with_errors(0, 5e-3))
    assert with_errors(0, 2e-2).culprit.op == "opdiff_tests.swish"


def test_equivalent_op_is_paired():
    def program(tanh):
        return tanh(X).exp()

    opdiff.register_op(fast_tanh, equivalent_to="aten::tanh")
    report = compare_runs(program, torch.tanh, fast_tanh, rtol=0, atol=1e-9)
    assert report.culprit.op == "opdiff_tests.fast_tanh"
    assert report.coverage.compared == report.coverage.ops == 2


def test_reference_that_raises_is_reported_as_not_replayed():
    opdiff.register_op(swish, reference=lambda x: 1 / 0)
    assert with_errors(0, 0).coverage.not_replayed == {"opdiff_tests.swish": 1}


def test_name_without_a_namespace_is_refused():
    with pytest.raises(opdiff.OpdiffError, match="namespace::name"):
        opdiff.register_op("swish", rtol=1e-3)


def test_replay_never_runs_an_op_that_touches_a_file(tmp_path):
    data = tmp_path / "data.bin"
    data.write_bytes(bytes(16))
    trace = trace_of(lambda: torch.from_file(str(data), shared=True, size=4) + 1)
    data.unlink()
    assert opdiff.check(trace).coverage.skipped == {"no float64 reference": 1}
    assert not data.exists()


def test_every_listed_op_exists_in_torch():
    listed = {*replayable.EXACT, *replayable.ARITHMETIC, *FORMULAS, *tables.SCRATCH, *tables.UNREAD}
    listed |= {*tables.EQUIVALENTS, *tables.SCATTERS, *tables.KINKS, *tables.ALLOCATIONS}
    missing = []
    listed |= {*tables.EQUIVALENTS.values(), *replayable.ELEMENTWISE}
    foreign = ("npu.", "atb.", "opdiff.")
    for namespace, name in (full.split(".") for full in listed if not full.startswith(foreign)):
        ops = getattr(torch.ops, namespace)
        if not (hasattr(ops, name) or hasattr(ops, f"{name}_")):
            missing.append(name)
    assert missing == []
