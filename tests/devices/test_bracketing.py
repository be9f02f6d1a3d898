import numpy as np
import pytest
import torch
from recording_support import recorded
from support import assert_match, blamed, compare_runs, line_of

import opdiff
from opdiff._ops import registry


def softplus(x, error):
    with opdiff.opaque("mylib::softplus", x, 2.0):
        out = torch.empty_like(x)
        np.copyto(out.numpy(), np.logaddexp(0, 2 * x.numpy()) * (1 + error))
    return out


def program(error):
    softplus(torch.randn(64).sin(), error).sum()


def test_bracketed_code_is_one_op_with_its_inputs_and_line():
    x = torch.randn(8)
    with recorded() as run:
        out = softplus(x, 0)
        out.neg()
    op = run.only("mylib.softplus")
    assert (op.kind, op.source.line) == ("opaque", line_of(softplus, "opdiff.opaque"))
    assert op.arguments["arg1"] == 2.0
    assert [op.inputs[0].tolist(), op.outputs[0].tolist()] == [x.tolist(), out.tolist()]
    assert run.only("aten.neg").input_values[0].writer == op.index
    assert "opdiff.opaque_write" not in run.names
    assert softplus(x, 0).equal(out)  # and without a recording


def test_it_matches_when_right_and_is_named_when_wrong():
    assert_match(compare_runs(program, 0, 1e-7))
    assert blamed(compare_runs(program, 0, 1e-2)) == ("mylib.softplus", "tolerance")


def test_a_reference_says_which_side_is_wrong():
    opdiff.register_op("mylib::softplus", reference=lambda x, k: (k * x).exp().log1p())
    try:
        report = compare_runs(program, 1e-4, 0)
    finally:
        registry.REGISTERED.clear()
    assert (*blamed(report), report.culprit.side) == ("mylib.softplus", "kernel", "reference")


def test_written_inputs_and_tensors_from_numpy_are_outputs():
    state = torch.ones(3)
    with recorded() as run, opdiff.opaque("step", state):
        state.numpy()[:] = 5
        fresh = torch.from_numpy(np.arange(2.0))
    assert [tensor.tolist() for tensor in run.only("step").outputs] == [[5, 5, 5], fresh.tolist()]


def test_torchs_own_names_are_refused():
    with pytest.raises(opdiff.OpdiffError, match="a name of your own"), opdiff.opaque("aten::add"):
        pass
