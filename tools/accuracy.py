"""Measures false alarms and missed faults on pretrained models, forward and backward.

    python tools/accuracy.py clean     whole models, on pairs of targets that should match
    python tools/accuracy.py faults    seeded faults in CPU kernels, beneath the recorder
    python tools/accuracy.py smallest  how small a fault can be and still be named

A fault counts as named only if it is the culprit, as `kernel`, on the candidate, at the very op
that was spoilt. Exits 1 on a false alarm, or if under 99% of the faults are named.
"""

import argparse
import contextlib
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import faults
import pretrained
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opdiff
from opdiff._ops import traits

# Reference, candidate, and the candidate's attention.
CLEAN_PAIRS = [
    ("cpu+fp64", "cpu", "eager"),
    ("cpu", "cpu+channels_last", "sdpa"),
    ("cpu", "cpu+bf16", "eager"),
    ("cpu", "cpu+autocast-bf16", "sdpa"),
    ("cpu", "cpu+fp16", "sdpa"),
]
# The reference is wider, so that every op of a faulty pair differs by rounding too.
SIDES = {"float32": ("cpu+fp64", "cpu"), "bfloat16": ("cpu", "cpu+bf16")}
SIZES = {"float32": [1e-5, 1e-4, 1e-3, 1e-1], "bfloat16": [2e-2, 3e-2, 1e-1]}
WHOLE = {"scaled": faults.scaled, "shifted": faults.shifted, "noisy": faults.noisy}
KINDS = [*WHOLE, "one element", "swapped rows"]
LAYERS = 2


class Spoiler(TorchDispatchMode):
    """Lies beneath the recorder, and spoils the first output of one call of one op."""

    def __init__(self, op, earlier_calls, spoil):
        super().__init__()
        self.op, self.countdown, self.spoil, self.armed = op, earlier_calls, spoil, False
        self.change = self.peak = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if str(func) == f"{self.op.name}.{self.op.overload}":
            self.countdown -= 1
            if self.countdown == -1:
                outputs = [result] if isinstance(result, torch.Tensor) else result
                out = next(tensor for tensor in outputs if tensor is not None)
                before = out.to(torch.float64, copy=True)
                self.spoil(out)
                error = out.double() - before
                self.change = float(error.norm() / before.norm())
                self.peak = float(error.abs().max() / before.abs().max())
        return result


class Subject:
    """One cut-down model in one dtype, with a clean reference and the ops that can be spoilt."""

    def __init__(self, key, dtype, attention, folder):
        self.key, self.dtype, self.folder = key, dtype, folder
        reference, self.target = SIDES[dtype]
        self.build = pretrained.builder(key, attention, LAYERS)
        eager = pretrained.builder(key, "eager", LAYERS)
        self.reference = pretrained.record(eager, reference, folder / f"{dtype}-{attention}.h5")
        self.ops, calls = {}, Counter()
        with opdiff.open(pretrained.record(self.build, self.target, folder / "clean.h5")) as trace:
            for op in trace:
                if self._can_spoil(op):
                    self.ops.setdefault(op.name, []).append((op, calls[op.name, op.overload]))
                calls[op.name, op.overload] += 1

    def _can_spoil(self, op):
        """Not a mask or a constant, which has no size for a fault to be measured against."""
        if traits.role(op) != "compute" or op.source is None or 0 not in traits.result_outputs(op):
            return False
        out = op.outputs[0]
        if str(out.dtype) != f"torch.{self.dtype}" or out.numel() < 64:
            return False
        return 0 < out.abs().max() < 1e6 and out.min() < out.max()

    def plant(self, op, earlier_calls, spoil):
        spoiler = Spoiler(op, earlier_calls, spoil)
        with contextlib.ExitStack() as stack:

            def build():
                built = self.build()
                stack.enter_context(spoiler)
                return built

            candidate = pretrained.record(build, self.target, self.folder / "faulty.h5")
        return spoiler, candidate

    def names(self, op, candidate):
        """Whether the op is the culprit, and the report."""
        report = opdiff.compare(self.reference, candidate)
        found = report.culprit and (report.culprit.cause, report.culprit.side, report.culprit.index)
        return found == ("kernel", "candidate", op.index), report


def clean(keys, folder):
    alarms = 0
    for key in keys:
        for reference, candidate, attention in CLEAN_PAIRS:
            report = opdiff.compare(
                pretrained.record(pretrained.builder(key), reference, folder / "a.h5"),
                pretrained.record(pretrained.builder(key, attention), candidate, folder / "b.h5"),
            )
            drift = report.to_dict()["drift"][0]
            coverage = f"{report.coverage.compared} of {report.coverage.ops} ops"
            print(key, reference, candidate, attention, report.verdict, coverage, drift, flush=True)
            if report.verdict != "match":
                print(report, flush=True)
            # Rounding that leaves gradients this far apart is harmful, whoever is to blame.
            is_harmed = max(drift["output"], drift["gradients"]) > 0.25
            causes = {finding.cause for finding in report.findings}
            alarms += causes != {"precision"} if is_harmed else report.verdict != "match"
    print(f"{alarms} false alarms in {len(keys) * len(CLEAN_PAIRS)} clean pairs")
    return not alarms


def draw_fault(subject, chance):
    """Draws again until the fault is as large as the target asks for, once it has been rounded."""
    while True:
        op, earlier_calls = chance.choice(subject.ops[chance.choice(sorted(subject.ops))])
        kind, size = chance.choice(KINDS), chance.choice(SIZES[subject.dtype])
        if kind in WHOLE:
            spoil = WHOLE[kind](size * chance.choice([1, -1]))
        elif kind == "one element":
            spoil = faults.one_element(size := 0.25, chance.random())
        else:
            spoil = faults.swapped_rows()
        spoiler, candidate = subject.plant(op, earlier_calls, spoil)
        if spoiler.change >= 0.97 * SIZES[subject.dtype][0] or spoiler.peak >= 0.24:
            return op, kind, spoiler.change if kind == "swapped rows" else size, candidate


def planted_faults(keys, folder, each, seed):
    named, total, extra, ops = Counter(), Counter(), 0, set()
    for key in keys:
        chance = random.Random(f"{key} {seed}")
        for dtype in SIDES:
            for attention in ("eager", "sdpa"):
                subject = Subject(key, dtype, attention, folder)
                for _ in range(each):
                    op, kind, size, candidate = draw_fault(subject, chance)
                    is_named, report = subject.names(op, candidate)
                    total[dtype, kind] += 1
                    named[dtype, kind] += is_named
                    extra += len(report.findings) - is_named
                    ops.add(op.name)
                    answer = "named" if is_named else f"MISSED ({report.verdict})"
                    others = [(f.op, f.cause, f.index) for f in report.findings[is_named:]]
                    fault = f"{key} {dtype} op {op.index} {op.name} {kind} {size:.2g}"
                    print(fault, answer, *others, flush=True)
    for dtype, kind in sorted(total):
        print(f"{dtype:9} {kind:13} {named[dtype, kind]} of {total[dtype, kind]}")
    print(f"{named.total()} of {total.total()} named, in {len(ops)} ops; {extra} other findings")
    return named.total() >= 0.99 * total.total()


def smallest(folder):
    """The fault grows by steps of about 1.4, and each step is judged on its own."""
    for dtype in SIDES:
        subject = Subject("distilbert", dtype, "eager", folder)
        for name in ("aten.gelu", "aten.addmm", "aten.native_layer_norm", "aten._softmax"):
            op, earlier_calls = subject.ops[name][-1]
            for kind, fault in (("scaled", faults.scaled), ("one element", faults.one_element)):
                low, high = -48, 0
                while high - low > 1:
                    middle = (low + high) // 2
                    _, candidate = subject.plant(op, earlier_calls, fault(2 ** (middle / 2)))
                    low, high = (low, middle) if subject.names(op, candidate)[0] else (middle, high)
                print(f"{dtype} {name} {kind}: {2 ** (high / 2):.1e}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["clean", "faults", "smallest"])
    parser.add_argument("--models", nargs="+", default=list(pretrained.MODELS))
    parser.add_argument("--each", type=int, default=8, help="faults per model, dtype and attention")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.part == "faults":
            return planted_faults(options.models, folder, options.each, options.seed)
        return clean(options.models, folder) if options.part == "clean" else smallest(folder)


if __name__ == "__main__":
    sys.exit(not main())
