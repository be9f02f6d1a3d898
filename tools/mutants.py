"""Measures false matches on hand-written code in which one expression has been changed.

    python tools/mutants.py --count 150 --seed 1     a sample, spread over the computations
    python tools/mutants.py --jobs 8                 every mutant
    python tools/mutants.py --list                   every mutant and its truth; compares nothing
    python tools/mutants.py --only gru:30:1 --setting other-bf16 --show

Whether a mutant differs is decided in float64, without opdiff. The reference is the `same` code
unchanged, or the `other` implementation, from a library. Both sides run in `fp32` or in `bf16`, or
`mixed`: a float32 reference and a bfloat16 candidate. What each side returns is named as its
results, as `opdiff diff` does. With `--traces`, opdiff has to work the results out.

Exits 1 on a false match, an alarm on an unchanged pair or a crash, or if 1% or more of the
verdicts on differing mutants are inconclusive.
"""

import argparse
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from mutation import scoring, summary
from mutation.mutating import COMPUTATIONS, mutants_of, source_of


def measure(computation, count, *, seed, settings, **options):
    torch.set_num_threads(1)
    cases = scoring.sample(computation, count, seed)
    outcomes = scoring.score(computation, cases, settings, **options) if settings else []
    print(f"{computation}: {summary.census(cases)}", file=sys.stderr, flush=True)
    return cases, outcomes


def measure_sample(options):
    shares = scoring.shares(options.computations, options.count, options.seed)
    settings = [] if options.list else options.setting
    how = {"named": not options.traces, "show": options.show}
    work = functools.partial(measure, seed=options.seed, settings=settings, **how)
    if options.jobs == 1:
        parts = list(map(work, shares, shares.values()))
    else:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            parts = list(pool.map(work, shares, shares.values()))
    return [c for cases, _ in parts for c in cases], [o for _, outcomes in parts for o in outcomes]


def measure_one(options):
    torch.set_num_threads(1)
    case = options.only
    settings = [] if options.list else options.setting
    how = {"named": not options.traces, "show": options.show}
    return [case], scoring.score(case.computation, [case], settings, **how)


def case_named(name):
    computation = name.partition(":")[0]
    if name in COMPUTATIONS:
        return scoring.Case(name)
    for mutant in mutants_of(computation) if computation in COMPUTATIONS else ():
        if mutant.id == name:
            return next(scoring.classify(computation, [mutant]))
    raise argparse.ArgumentTypeError(f"there is no mutant {name}; --list prints them all")


def show(outcome):
    case, mutant = outcome.case, outcome.case.mutant
    print(f"{case.id} in {outcome.setting}: {case.truth}, gap {case.gap:.1e} in float64")
    if mutant:
        print(f"- {source_of(case.computation).splitlines()[mutant.line - 1].strip()}")
        print(f"+ {mutant.text.strip()}")
    print(f"\n{outcome.text}\n")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, settings = parser.add_argument, list(scoring.SETTINGS)
    add("--seed", type=int, default=0, help="chooses the sample, never the weights or data")
    add("--count", type=positive, help="differing mutants to draw, at most (default: all)")
    add("--computations", nargs="+", choices=COMPUTATIONS, default=COMPUTATIONS, metavar="NAME")
    add("--jobs", type=positive, default=1, help="processes, each with one thread")
    add("--only", type=case_named, metavar="ID", help="a mutant, or a computation left unchanged")
    add("--setting", nargs="+", choices=settings, default=settings)
    add("--traces", action="store_true", help="do not name what each side returns")
    add("--show", action="store_true", help="print each changed line and opdiff's report")
    add("--list", action="store_true", help="print the mutants and their truth, and stop")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    cases, outcomes = measure_one(options) if options.only else measure_sample(options)
    if options.list:
        for case in cases:
            if mutant := case.mutant:
                print(case.id, case.truth, f"{case.gap:.1e}", mutant.rule, mutant.change)
    if options.show:
        for outcome in outcomes:
            show(outcome)
    for line in summary.failure_lines(outcomes):
        print(line)
    if outcomes:
        print(f"\n{summary.table(outcomes)}\n\n{summary.timing(outcomes)}")
    print(summary.census(cases))
    return summary.passes(outcomes)


if __name__ == "__main__":
    sys.exit(not main())
