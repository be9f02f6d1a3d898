"""Spoils traces and msProbe dumps, and runs the commands on them under caps on memory and time.

    python tools/fuzz.py --cases 1000            # the cases 0 to 999
    python tools/fuzz.py --only 17 --keep DIR    # one case again, leaving its files in DIR

A case is decided by its number. Any outcome but a result or an `OpdiffError` is a bug, and makes
the exit status 1.
"""

import argparse
import contextlib
import functools
import gc
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import typer
from fuzzing import corpus, mutations
from fuzzing.capped import REFUSED, run_each_capped, status_of
from fuzzing.cutting import cut_after
from fuzzing.editing import FORMS, Editable

import opdiff
from opdiff._cli import app, crashes
from opdiff._trace.schema import VERSION_WITH_RECIPES

PROGRAM = typer.main.get_command(app)
BATCH = 100  # cases in one process


def command(*words):
    return status_of(lambda: PROGRAM.main(list(map(str, words)), standalone_mode=False))


def read_whole(path):
    with opdiff.open(path) as trace:
        for op in trace:
            repr([op, op.arguments, op.stack, *map(type, [*op.inputs, *op.outputs])])
        repr([trace.results, trace.environment, trace.remarks, trace.ended_early])


def exercise(choose, reference, candidate, spoiled):
    """The status of each command. Those that are much alike take turns."""
    tolerance = choose.choice([(), (), (), ("--rtol", 1e-4)])
    listing = choose.choice([(), ("--ops",), ("--text",), ("--op", choose.randrange(12))])
    outputs = choose.choice(
        [("--json", "-"), ("--ops",), ("--html", "report.html", "--csv", "ops.csv")]
    )
    shrinking = choose.choice([(), *[("--no-shrink",)] * 7])
    statuses = [
        status_of(lambda: read_whole(spoiled)),
        command("show", spoiled, *listing),
        command("check", spoiled, *choose.choice([(), (), ("--on", "cpu")])),
        command("compare", reference, candidate, *tolerance, *outputs),
    ]
    # It compares once more, and few mutations reach the culprit's op.
    if statuses[-1] == 1 and statuses[-2] != REFUSED and choose.random() < 0.4:
        command("repro", reference, candidate, "--overwrite", *tolerance, *shrinking)
    return statuses


def spoil_traces(choose, pair, say):
    """One side, or both in the same way, which keeps their ops paired."""
    paths, sides = list(pair), choose.choice([[0], [1], [1], [0, 1]])
    seed, form = choose.random(), choose.choice(FORMS)
    for side in sides:
        paths[side] = spoiled = Path(f"{side}.h5")
        if pair[side].is_dir():  # of ranks
            paths[side] = shutil.copytree(pair[side], Path(str(side)))
            spoiled = random.Random(seed).choice(sorted(paths[side].iterdir()))
        trace = Editable(spoiled if pair[side].is_dir() else pair[side])
        say(f"{pair[side].name}, {form}: {spoil(random.Random(seed), trace, spoiled, form)}")
    return exercise(choose, *paths, spoiled)


def spoil(choose, trace, path, form):
    if choose.random() < 0.06:
        path.write_bytes(mutations.bytes_of(choose, trace.write(path, form).read_bytes()))
        return "damaged bytes"
    spoils_a_recipe = trace.version == VERSION_WITH_RECIPES and choose.random() < 0.4
    mutation = mutations.recipe if spoils_a_recipe else choose.choice(mutations.OF_TRACES)
    done = [mutation(choose, trace) for _ in range(4 if mutation in mutations.MILD else 1)]
    trace.write(path, form)
    return done


def cut_while_read(choose, pair, say):
    """The commands must refuse, unless they had read all that they need."""
    side, is_mapped = choose.randrange(2), choose.random() < 0.7
    share, reads = choose.choice([0, *[choose.random()] * 3]), int(2 ** choose.uniform(0, 8))
    words = choose.choice([["compare"], ["compare", "--html", "a.html"], ["repro", "--no-shrink"]])
    say(f"{pair[side].name}, {words}: cut to {share:.2f} after {reads} reads, mapped: {is_mapped}")
    paths, wanted = list(pair), command("compare", *pair) if words[0] == "compare" else 0
    paths[side] = shutil.copy(pair[side], Path("cut.h5"))
    with cut_after(reads, paths[side], share, maps_all=is_mapped):
        status = command(*words, *paths)
    assert status in (wanted, REFUSED), f"status {status}, and {wanted} for the whole trace"
    return [status]


def spoil_dump(choose, pair, say):
    shutil.copytree(pair[1] / "step0", "dump/step0", copy_function=os.link)
    folder = choose.choice(sorted(Path("dump/step0").iterdir()))
    say(f"{pair[1].name}: {mutations.dump(choose, folder)}")
    if command("import", folder, "-o", "1.h5") == REFUSED:
        return [REFUSED]
    other = pair[0].with_name("recorded.h5") if choose.random() < 0.3 else imported(pair[0])
    return [0, *exercise(choose, other, "1.h5", "1.h5")]


def imported(dump):
    if not (path := dump.with_suffix(".h5")).exists():
        command("import", min((dump / "step0").iterdir()), "-o", path)
    return path


def run_case(number, pairs, dumps, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    choose = random.Random(number)

    def say(text):
        Path("case.txt").write_text(ascii(text))

    if choose.random() < 0.12 and dumps:
        statuses = spoil_dump(choose, choose.choice(dumps), say)
    elif (pair := choose.choice(pairs))[0].is_file() and choose.random() < 0.15:
        statuses = cut_while_read(choose, pair, say)
    else:
        statuses = spoil_traces(choose, pair, say)
    os.chdir(folder.parent)
    shutil.rmtree(folder)
    return "refused" if REFUSED in (statuses[0], statuses[-1]) else "compared"


def warm_up(pairs):
    """On sound traces, so that no case pays for imports."""
    for number, (reference, candidate) in enumerate(pairs):
        sample = min(candidate.iterdir()) if candidate.is_dir() else candidate
        for form in FORMS:
            read_whole(Editable(sample).write("copy.h5", form))
        assert exercise(random.Random(number), reference, candidate, sample)[-1] != REFUSED
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--only", type=int, nargs="+", help="run these cases")
    parser.add_argument("--keep", type=Path, help="a folder for the sound inputs and failed cases")
    parser.add_argument("--pairs", default="", help="spoil only the traces whose name holds this")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a fork would wait for threads it lacks
    crashes.reported = contextlib.nullcontext  # the last guard would hide what got past the others
    outcomes = Counter()
    with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch:
        home = (options.keep or Path(scratch)).absolute()
        home.mkdir(exist_ok=True)
        os.chdir(home)
        pairs, dumps = corpus.build(home)
        pairs += [tuple(map(imported, pair)) for pair in dumps[:3]]
        pairs = [pair for pair in pairs if options.pairs in pair[1].name]
        dumps = [pair for pair in dumps if options.pairs in pair[1].name]
        warm_up(pairs)
        numbers = options.only or range(options.first, options.first + options.cases)
        for start in range(0, len(numbers), BATCH):
            folders = {number: home / f"case{number}" for number in numbers[start:][:BATCH]}
            cases = [functools.partial(run_case, n, pairs, dumps, f) for n, f in folders.items()]
            for number, outcome in zip(folders, run_each_capped(cases), strict=True):
                if isinstance(outcome, ChildProcessError):
                    done = "".join(file.read_text() for file in folders[number].glob("case.txt"))
                    print(f"case {number}: {outcome}\n  {done}", flush=True)
                outcomes["bugs" if isinstance(outcome, ChildProcessError) else outcome] += 1
            print(f"{outcomes.total():,} of {len(numbers):,}", file=sys.stderr, flush=True)
    print(", ".join(f"{outcome}: {count:,}" for outcome, count in outcomes.most_common()))
    return int("bugs" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
