"""Helpers for the tests of recording and of the trace file."""

import contextlib
import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import opdiff

REPOSITORY = Path(__file__).resolve().parent.parent
_numbers = itertools.count()


class Recorded:
    """Inside its block, this records. After it, this is the sequence of recorded ops."""

    def __init__(self, path):
        self.path = Path(path).absolute()
        self.trace = None

    def __iter__(self):
        return iter(self.trace)

    def __getitem__(self, index):
        return self.trace[index]

    def named(self, name, phase=None):
        return [op for op in self if op.name == name and phase in (None, op.phase)]

    def only(self, name, phase=None):
        (op,) = self.named(name, phase)
        return op

    @property
    def names(self):
        return [op.name for op in self]


@contextlib.contextmanager
def recorded(path=None):
    run = Recorded(path or f"run{next(_numbers)}.h5")
    try:
        with opdiff.record(run.path) as recording:
            run.step = recording.step
            yield run
    finally:
        run.trace = opdiff.open(run.path)


def bits(tensor):
    """The dtype, shape and bytes, so that equality means bit for bit, NaN included."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def all_bits(tensors):
    return [bits(tensor) for tensor in tensors]


def read_whole(trace):
    """Reads everything that a trace can give."""
    trace.verify()
    described = [trace.environment, trace.ended_early, trace.steps, trace.unrecorded_threads]
    described += [(result.name, str(result.value)) for result in trace.results]
    for op in trace:
        tensors = [None if t is None else bits(t) for t in (*op.inputs, *op.outputs)]
        described.append((repr(op), op.module, op.step, op.phase, op.stack, op.arguments, tensors))
    return described


def run_script(source, *arguments, name="script.py"):
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")
    command = [sys.executable, name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
