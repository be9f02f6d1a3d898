"""After a warm-up, `empty` may return the very bytes that outside code is about to write."""

import numpy as np
import pytest
import torch
from faults import planted
from support import assert_match, line_of

import opdiff

X = torch.linspace(-2, 2, 4096).view(64, 64).sin()

levels = pytest.mark.parametrize("level", ["full", "sketch"])
tolerances = pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-4, "atol": 1e-5}], ids=len)


def program(x, factor):
    hidden = x.cos()
    out = torch.empty(64, 64, dtype=x.dtype)
    if factor:
        np.multiply(hidden.numpy(), factor, out=out.numpy())
    return (out.t() @ x).tanh().sum(0)


def trace(path, level, factor, *, is_warm, dtype=torch.float32):
    x = X.to(dtype)
    left_over = x.cos() * factor if is_warm else torch.full_like(x, 7.0)
    reuse = planted(
        "empty.memory_format",
        lambda out: np.copyto(out.numpy(), left_over.numpy()),
        when=lambda size, **_: size == [64, 64],
        call=0,
    )
    with reuse, opdiff.record(path, level):
        program(x, factor)
    with opdiff.open(path) as recorded:
        assert any(op.kind == "opaque" for op in recorded) == bool(factor and not is_warm)
    return path


@levels
@tolerances
@pytest.mark.parametrize("warm", ["reference", "candidate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_right_write_that_one_side_cannot_see_matches(level, tolerance, warm, dtype):
    reference = trace("a.h5", level, 0.5, is_warm=warm == "reference", dtype=dtype)
    candidate = trace("b.h5", level, 0.5, is_warm=warm == "candidate")
    assert_match(opdiff.compare(reference, candidate, **tolerance))


@levels
@tolerances
@pytest.mark.parametrize("warm", ["reference", "candidate"])
def test_a_wrong_write_that_one_side_cannot_see_is_named(level, tolerance, warm):
    reference = trace("a.h5", level, 0.5, is_warm=warm == "reference")
    candidate = trace("b.h5", level, 0.51, is_warm=warm == "candidate")
    (finding,) = opdiff.compare(reference, candidate, **tolerance).findings
    assert (finding.op, finding.cause) == ("opdiff.opaque_write", "tolerance")
    assert finding.source.line == line_of(program, "torch.empty")


@levels
def test_outside_code_that_never_ran_is_named(level):
    reference = trace("a.h5", level, 0.5, is_warm=False)
    candidate = trace("b.h5", level, None, is_warm=False)
    (finding,) = opdiff.compare(reference, candidate).findings
    assert (finding.op, finding.side) == ("opdiff.opaque_write", "reference")
