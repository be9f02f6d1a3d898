"""Measures sketches and goldens.

    python tools/sketches.py estimates  how far an estimated distance is from the true one
    python tools/sketches.py clean      false alarms on pretrained models, forward and backward
    python tools/sketches.py smallest   the smallest fault that is named, by dtype

"Golden" compares a sketch with a full candidate, as a golden test does. "Sketches" compares two.
"""

import argparse
import math
import random
import statistics
import sys
import tempfile
from pathlib import Path

import accuracy
import faults
import pretrained
import torch

import opdiff
from opdiff._devices.targets import parse_target
from opdiff._evidence.distances import SPREAD
from opdiff._run.job import Job
from opdiff._trace.rewriting import rewrite
from opdiff._trace.sketches import estimated_length, sketch_of

SIZES = [1e-14, 1e-13, 1e-12, 1e-11, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6]
SIZES += [3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0]
TARGETS = {"float64": "cpu+fp64", "float32": "cpu", "float16": "cpu+fp16", "bfloat16": "cpu+bf16"}


def sketched(path):
    """The same as recording at the sketch level, without running the model again."""
    target = path.with_suffix(".sketch.h5")
    target.unlink(missing_ok=True)
    with opdiff.open(path) as trace:
        rewrite(trace, target, "sketch", list(trace), [])
    return target


def estimates(options, folder):
    def one_row(out):
        out[choose.randrange(len(out))] += torch.randn(out.shape[1:])

    choose = random.Random(0)
    kinds = {
        "noise": lambda: faults.noisy(0.01, choose.randrange(1 << 30)),
        "scale": lambda: faults.scaled(0.01),
        "shift": lambda: faults.shifted(0.01),
        "one element": lambda: faults.one_element(at=choose.random()),
        "one row": lambda: one_row,
        "swapped rows": lambda: faults.swapped_rows(*choose.sample(range(16), 2)),
    }
    print(
        f"| Error | Lowest | 1% | 99% | Highest | Within {SPREAD:g}x |\n|---|---|---|---|---|---|"
    )
    for kind, make in kinds.items():
        ratios = []
        for _ in range(2000):
            before = torch.randn(choose.randint(16, 300), choose.choice([64, 96, 100, 768, 1024]))
            make()(after := before.clone())
            apart = sketch_of(after).projection - sketch_of(before).projection
            ratios.append(estimated_length(apart) / float((after - before).norm()))
        ratios.sort()
        inside = statistics.mean(1 / SPREAD <= ratio <= SPREAD for ratio in ratios)
        cells = " | ".join(f"{ratios[at]:.2f}" for at in (0, 20, -20, -1))
        print(f"| {kind} | {cells} | {inside:.1%} |")


def clean(options, folder):
    alarms = 0
    for key in options.models:
        for reference, candidate, attention in accuracy.CLEAN_PAIRS:
            build = pretrained.builder(key, "eager", options.layers)
            left = sketched(pretrained.record(build, reference, folder / "a.h5"))
            build = pretrained.builder(key, attention, options.layers)
            right = pretrained.record(build, candidate, folder / "b.h5")
            for kind, path in (("sketches", sketched(right)), ("golden", right))[: options.kinds]:
                report = opdiff.compare(left, path)
                skipped = dict(report.coverage.skipped)
                print(
                    key, reference, candidate, attention, kind, report.verdict, skipped, flush=True
                )
                if report.verdict != "match":
                    alarms += 1
                    print(report)
    print(f"{alarms} false alarms")
    return alarms


def smallest(options, folder):
    """The fault is in the last tanh, of 24 x 3072 elements, in two layers of distilgpt2."""
    build = pretrained.builder("distilgpt2", "eager", 2)

    def forward(built, target, path):
        Job(lambda: built, parse_target(target), path, True).record()
        return path

    def is_named(reference, target, spoil, drifts, kind):
        built = build()
        noise = faults.planted("addmm", _last_bits, when=lambda *_, **__: drifts)
        with noise, faults.planted("tanh", spoil, call=1):
            path = forward(built, target, folder / "b.h5")
        culprit = opdiff.compare(reference, path if kind == "golden" else sketched(path)).culprit
        return bool(culprit) and (culprit.op, culprit.module) == ("aten.tanh", "h.1.mlp.act")

    print(
        "| dtype | Fault | Golden | Golden, drift | Sketches | Sketches, drift |\n"
        + "|---" * 6
        + "|"
    )
    for dtype, target in TARGETS.items():
        reference = sketched(forward(build(), target, folder / "a.h5"))
        sizes = [size for size in SIZES if size >= torch.finfo(getattr(torch, dtype)).eps]
        for fault, make in (("dense", faults.scaled), ("one element", faults.one_element)):
            cells = []
            for kind in ("golden", "sketches"):
                for drifts in (False, True):
                    low, high = -1, len(sizes)
                    while high - low > 1:
                        middle = (low + high) // 2
                        found = is_named(reference, target, make(sizes[middle]), drifts, kind)
                        low, high = (low, middle) if found else (middle, high)
                    cells.append(f"{sizes[high]:g}" if high < len(sizes) else "none")
            print(f"| {dtype} | {fault} | {' | '.join(cells)} |", flush=True)


def _last_bits(out):
    """Moves half of the elements to the next float, as another machine's matmul might."""
    moves = torch.rand(out.shape, generator=torch.Generator().manual_seed(0))
    toward = torch.where(moves < 0.25, -math.inf, math.inf).to(out.dtype)
    out.copy_(torch.where(moves < 0.5, out.nextafter(toward), out))


def main():
    commands = {each.__name__: each for each in (estimates, clean, smallest)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("--models", nargs="+", choices=pretrained.MODELS, default=pretrained.MODELS)
    parser.add_argument("--layers", type=int, help="keep only a transformer's first few")
    parser.add_argument("--kinds", type=int, default=2, help="1 leaves out the slower, goldens")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return int(bool(commands[options.command](options, Path(folder))))


if __name__ == "__main__":
    sys.exit(main())
