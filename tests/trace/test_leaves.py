"""A gradient of a tensor without a label says which tensor that is."""

import shutil
from pathlib import Path

import pytest
import torch
from recording_support import REPOSITORY, recorded
from torch import nn

import opdiff
from opdiff._golden.contents import write_golden
from opdiff._trace.rewriting import notes_of, rewrite


def train():
    layer = nn.Linear(3, 3)
    first, second = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([first, second], lr=0.1)
    with recorded() as run:
        torch.zeros(4).exp()
        for _ in range(3):
            optimizer.zero_grad()
            (first.sin().sum() + layer(second.cos()).sum()).backward()
            optimizer.step()
    return run.trace


def leaves(trace):
    """For each unnamed gradient: its shape, and the op that took its leaf."""
    readers = {
        op.input_values[0].storage: op.name
        for op in trace.named("aten.sin", "aten.cos")
        if op.phase == "forward"
    }
    unnamed = [result for result in trace.results if result.parameter == "a leaf tensor"]
    return sorted((result.value.shape, readers.get(result.leaf_storage)) for result in unnamed)


EXPECTED = [((2,), "aten.sin")] * 3 + [((3,), "aten.cos")] * 3


def test_one_note_for_each_leaf_serves_every_step():
    trace = train()
    assert leaves(trace) == EXPECTED
    assert len(trace.notes("leaf")) == 2
    assert {r.leaf_storage for r in trace.results if r.parameter != "a leaf tensor"} == {None}


@pytest.mark.parametrize("level", ["full", "sketch"])
def test_a_copy_renumbers_the_leaves_with_its_storages(level):
    trace = train()
    rewrite(trace, Path("copy.h5"), level, list(trace)[2:], notes_of(trace))
    with opdiff.open("copy.h5") as copy:
        assert leaves(copy) == EXPECTED
        assert len(copy.notes("leaf")) == 2
        assert {r.leaf_storage for r in copy.results} != {r.leaf_storage for r in trace.results}


def test_a_golden_keeps_the_leaves_and_has_the_same_bytes_each_time():
    for name in ("a.h5", "b.h5"):
        torch.manual_seed(0)
        write_golden(train(), Path(name), "sketch", [], Path.cwd(), Path.cwd())
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()
    with opdiff.open("a.h5") as golden:
        assert leaves(golden) == EXPECTED


def test_a_leaf_that_no_recorded_op_read_has_no_storage():
    loss = torch.ones(2, requires_grad=True).sum()
    with recorded() as run:
        loss.backward()
    assert {result.leaf_storage for result in run.trace.results} == {None}


def test_a_trace_without_the_note_has_no_leaves():
    with opdiff.open(shutil.copy(REPOSITORY / "golden/format-1.h5", "old.h5")) as trace:
        assert {result.leaf_storage for result in trace.results} == {None}
