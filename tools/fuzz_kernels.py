"""Replays each op of torch's OpInfo samples with forged indices, shapes, strides and sizes.

    python tools/fuzz_kernels.py [NAME ...]

Prints each call that kills the process, which `_ops/contracts.py` should refuse.
"""

import argparse
import contextlib
import dataclasses
import mmap
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from fuzzing.capped import run_capped
from opinfo import exercise, op_db

import opdiff
from opdiff._check.elsewhere import check_on
from opdiff._check.replay import CannotReplay, is_formula, obstacle, plain_torch, replay
from opdiff._devices.targets import parse_target
from opdiff._graph.parts import parts_of
from opdiff._ops import traits
from opdiff._ops.growth import MISFIT
from opdiff._trace.held import held_in

LONG = 1 << 19  # elements. A short overrun seldom leaves mapped memory.
CALLS_OF_EACH = 4


def recorded_ops(names, path):
    """A few calls of each op that replay would run, with the most tensors and dimensions."""
    torch.manual_seed(0)
    with opdiff.record(path):
        for info in op_db:
            if (not names or info.name in names) and info.supports_dtype(torch.float32, "cpu"):
                grad = info.supports_autograd
                samples = info.sample_inputs("cpu", torch.float32, requires_grad=grad)
                for _, sample in zip(range(12), samples, strict=False):
                    exercise(info, sample)
        for kind in () if names else ("SGD", "Adam", "AdamW", "Adagrad"):
            weight = torch.ones(3, 4, requires_grad=True)
            weight.grad = torch.ones(3, 4)
            getattr(torch.optim, kind)([weight], 0.1, fused=True).step()
    calls = {}
    for op in opdiff.open(path):
        sizes = [value.numel for value in op.input_values]
        if obstacle(op) == MISFIT:
            print(f"refused, although it is sound: {op}")
        if traits.role(op) == "compute" and not traits.is_pointwise(op):
            form = len(sizes), sum(len(value.shape) for value in op.input_values)
            calls.setdefault((op.name, op.overload), {}).setdefault(form, op)
    chosen = (found[form] for found in calls.values() for form in sorted(found)[-CALLS_OF_EACH:])
    return [op for op in chosen if not obstacle(op)]


def forged_tensors(tensor):
    if tensor.dtype in (torch.int32, torch.int64):
        for number in (1 << 30, -(1 << 30), -1, 0):
            yield torch.full_like(tensor, number)
    elif tensor.is_floating_point():
        yield from (torch.full_like(tensor, number) for number in (1e30, torch.nan))
    yield from (tensor[None], tensor.flatten(), tensor.flatten()[0])
    for dim in range(tensor.dim()):
        shape = list(tensor.shape)
        shape[dim] *= max(LONG // tensor.numel(), 2)
        one = tensor.narrow(dim, 0, 1)
        yield from (one, one.squeeze(dim), tensor.narrow(dim, 0, 0), one.expand(shape))


def forged_numbers(item):
    if type(item) is bool:
        yield not item
    elif type(item) is int:
        yield from (0, -3, 5000, 1 << 31)
    elif isinstance(item, list) and item and all(type(member) is int for member in item):
        yield from ([], item[1:], item * 2)
        yield from ([number] * len(item) for number in (0, -3, 300, 1 << 31))


def forgeries(op):
    for at, value in enumerate(op.input_values):
        for tensor in () if value.skipped or not value.numel else forged_tensors(value.tensor()):
            memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            shape, strides = tuple(tensor.shape), tensor.stride()
            layout = dataclasses.replace(value.layout, shape=shape, strides=strides)
            inputs = list(op.input_values)
            inputs[at] = held_in(memory, value, layout, tensor.storage_offset())
            yield dataclasses.replace(op, input_values=tuple(inputs))
    for name, argument in op.arguments.items():
        for item in forged_numbers(argument):
            yield dataclasses.replace(op, arguments={**op.arguments, name: item})


def replay_from(calls, position):
    while position[0] < len(calls):
        op = calls[position[0]]
        for part in () if obstacle(op) else parts_of(op):
            for wide in (True, False):
                with (
                    contextlib.suppress(CannotReplay),
                    contextlib.redirect_stdout(None),
                    plain_torch(),
                ):
                    replay(part, wide=wide)
        if is_formula(op):  # its own kernel runs only for `check --on`
            with contextlib.redirect_stdout(None), plain_torch():
                check_on(parse_target("cpu"), torch.device("cpu"), op)
        position[0] += 1


def described(op):
    firsts = [value.peek().flatten()[:1].tolist() for value in op.input_values if not value.skipped]
    return f"{op.name}{op.inputs}, starting {firsts}, {traits.scalar_arguments(op)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="OpInfo entries; all by default")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts, position = Counter(), np.frombuffer(mmap.mmap(-1, 8), "i8")  # shared with the child
    with tempfile.TemporaryDirectory() as folder:
        for op in recorded_ops(parser.parse_args().names, Path(folder, "ops.h5")):
            calls, position[0] = list(forgeries(op)), 0
            counts.update(ops=1, forgeries=len(calls))
            while position[0] < len(calls):
                try:
                    run_capped(lambda: replay_from(calls, position))  # noqa: B023
                except ChildProcessError as death:
                    call = calls[min(position[0], len(calls) - 1)]
                    print(f"{described(call)}: {death}", flush=True)
                    counts.update(deaths=1)
                    position[0] += 1
    print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
    return int("deaths" in counts)


if __name__ == "__main__":
    sys.exit(main())
