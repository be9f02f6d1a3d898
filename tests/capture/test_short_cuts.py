"""The short way for ordinary ops must write what the general way writes."""

import pytest
import torch
from scale_support import trace

import opdiff
from opdiff._capture.recorder import Recorder
from opdiff._capture.values import Values


def described(value):
    sketch = value.is_sketched and getattr(value.sketch(), "digest", None)
    data = None if value.skipped else value.peek().flatten().tolist()
    return value.layout, value.storage, value.writer, value.label, value.skipped, sketch, data


def contents(path):
    with opdiff.open(path) as recorded:
        return [
            (
                (op.name, op.step, op.phase, op.module, op.source, op.forward, repr(op.arguments)),
                [described(value) for value in (*op.input_values, *op.output_values)],
            )
            for op in recorded
        ]


@pytest.mark.parametrize("level", ["full", "sketch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_ways_write_the_same_ops(monkeypatch, level, dtype):
    taken, written, read = [], [], Values.read_familiar
    monkeypatch.setattr(Values, "read_familiar", lambda *args: taken.append(1) or read(*args))
    for is_on in (True, False):
        switch = property(lambda _, is_on=is_on: is_on, lambda *_: None)
        monkeypatch.setattr(Recorder, "takes_short_cuts", switch, raising=False)
        taken.clear()
        written.append(contents(trace(dtype, level=level, fused=True)))
        assert bool(taken) == is_on
    assert written[0] == written[1]
