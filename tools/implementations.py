"""Compares two implementations of pretrained models: clean, and with three planted bugs each.

    python tools/implementations.py                  every pair
    python tools/implementations.py cached:position  one comparison, with its report

Each comparison is timed in a fresh process, on one thread, against plain runs of the slower side.
Exits 1 unless every clean pair matches and every bug's line is the culprit's or its origin's.
"""

import functools
import importlib
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import opdiff

PAIRS = "cached", "padded", "vit"


@torch.no_grad()
def record(name, bug, folder):
    """Returns the seconds that a plain run of the slower side takes."""
    torch.manual_seed(0)
    pair = importlib.import_module(f"pairs.{name}")
    given = pair.prepare()
    sides = {"reference": pair.reference, "candidate": functools.partial(pair.candidate, bug=bug)}
    runs = {side: functools.partial(function, *given) for side, function in sides.items()}
    plain = max(statistics.median(timeit.repeat(run, number=1, repeat=5)) for run in runs.values())
    for side, run in runs.items():
        with opdiff.record(folder / f"{side}.h5"):
            opdiff.result("return", run())
    return plain


def compare(bug, folder):
    compare_files, start = opdiff.compare, time.perf_counter()
    report = compare_files(folder / "reference.h5", folder / "candidate.h5")
    seconds = time.perf_counter() - start
    places = filter(None, [report.culprit, report.culprit and report.culprit.origin])
    lines = [line.code for place in places for line in (place.source, place.user_source) if line]
    is_named = any(line.endswith(f"# bug: {bug}") for line in lines)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return is_named if bug else report.verdict == "match", seconds, gigabytes, str(report)


def in_a_process(function, *args):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *args).result()


def measure(case, *, show):
    name, _, bug = case.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        plain = in_a_process(record, name, bug, Path(folder))
        is_right, seconds, gigabytes, text = in_a_process(compare, bug, Path(folder))
    answer = ("named" if bug else "match") if is_right else "WRONG"
    print(f"| {case} | {answer} | {seconds:.1f} s | {seconds / plain:.0f} | {gigabytes:.1f} GB |")
    print(f"\n{text}\n" * (show or not is_right), end="", flush=True)
    return is_right


def main(cases):
    bugs = {name: importlib.import_module(f"pairs.{name}").BUGS for name in PAIRS}
    every = [f"{name}:{bug}".rstrip(":") for name in PAIRS for bug in ("", *bugs[name])]
    print("| Pair | Answer | Time | In plain runs | Peak memory |\n|---|---|---|---|---|")
    answers = [measure(case, show=bool(cases)) for case in cases or every]
    return all(answers)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
