"""Buffers that are stored as the way to make them."""

import contextlib

import h5py
import numpy as np
import pytest
import torch
from faults import one_element, planted
from fuzzing.editing import Editable
from recording_support import bits
from support import blamed, trace_of

import opdiff
from opdiff._trace import recipes

SHAPE = 256, 512
SIZE = 4 * SHAPE[0] * SHAPE[1]


def made(path):
    with h5py.File(path) as file:
        return int((file["buffers"]["base"] == -2).sum())


def assert_read_back(path, results):
    with opdiff.open(path) as trace:
        written = [op for op in trace if op.output_values[0].writer == op.index]
        for op, result in zip(written[::-1], results[::-1], strict=True):  # against the cache
            assert bits(op.outputs[0]) == bits(result)
        trace.verify()
        assert trace.level == "full"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_single_operations_take_no_room(dtype):
    x, y = torch.randn(2, *SHAPE, dtype=dtype).unbind()
    x, y, bias, results = x.clone(), y.clone(), torch.randn(SHAPE[1], dtype=dtype), []
    path = trace_of(lambda: results.extend([x + y, x - y, bias * x, x / y, x * 0.1, x.t() + y.t()]))
    assert_read_back(path, results)
    assert made(path) == 5  # the last has the bytes of the first
    assert path.stat().st_size < 2.2 * x.nbytes


def test_a_long_chain_is_stored_whole_now_and_then():
    results = [torch.randn(SHAPE)]
    path = trace_of(lambda: [results.append(results[-1] * 1.01) for _ in range(10)])
    assert_read_back(path, results[1:])
    assert made(path) == 8


def test_a_gradient_that_is_mostly_zeros_takes_little_room():
    gradient, rows, results = torch.randn(3, 101), torch.tensor([5, 999, 2000]), []
    backward = torch.ops.aten.embedding_dense_backward
    path = trace_of(lambda: results.append(backward(gradient, rows, 2001, -1, False)))
    assert_read_back(path, results)
    assert path.stat().st_size < results[0].nbytes / 10


def test_what_a_wrong_kernel_gave_is_stored_and_blamed():
    x, y = torch.randn(SHAPE), torch.randn(SHAPE)
    wrong = trace_of(torch.add, x, y, fault=planted("add.Tensor", one_element(1e-3)))
    assert made(wrong) == 0
    assert blamed(opdiff.compare(trace_of(torch.add, x, y), wrong)) == ("aten.add", "kernel")


@contextlib.contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU always keeps subnormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def test_nothing_depends_on_the_machine():
    x, results = torch.rand(SHAPE) * 1e-30, []
    assert made(trace_of(lambda: x / 0 * 0)) == 1  # the infinities, but not the NaNs
    flushed = trace_of(lambda: results.append(x * 1e-8), fault=flushing())
    assert_read_back(flushed, results)
    kept = trace_of(lambda: results.append(x * 1e-8))
    assert made(kept) == 1
    with flushing():
        assert_read_back(kept, results[1:])


def test_an_unfinished_log_has_them_too():
    x = torch.randn(SHAPE)
    with opdiff.record("log.h5") as recording:
        result = x * 3
        recording.step()
        with torch._C._DisableTorchDispatch():
            assert_read_back("log.h5", [result])


@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        (recipes.Recipe(9, 4, 0, 0), SIZE),
        (recipes.Recipe(1, 3, 0, 0), SIZE),
        (recipes.Recipe(1, 4, 2, 0), SIZE),
        (recipes.Recipe(1, 4, 1, 0), SIZE),
        (recipes.Recipe(1, 4, 0, 0), SIZE),
        (recipes.Recipe(recipes.MOSTLY_ZEROS), SIZE),
        (recipes.Recipe(recipes.MOSTLY_ZEROS), 1 << 40),
    ],
)
def test_a_forged_recipe_is_refused(recipe, size, tmp_path):
    x = torch.randn(SHAPE)
    forged = Editable(trace_of(lambda: x * 3))
    row, data = forged["buffers"][2:], recipe.packed()
    row["start"], row["stored"], row["size"] = len(forged.heap), len(data), size
    forged.heap = forged.heap + data
    forged.write(tmp_path / "forged.h5")
    with pytest.raises(opdiff.TraceError), opdiff.open("forged.h5") as trace:
        np.asarray(trace[0].outputs[0])
