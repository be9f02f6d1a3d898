"""Records mutants, asks opdiff for its verdicts, and holds them against float64's."""

import contextlib
import functools
import math
import random
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

import opdiff
from mutation import running
from mutation.mutating import Mutant, mutants_of, source_of


@dataclass(frozen=True)
class Setting:
    """The reference's side, and both dtypes. The candidate is always the hand-written side."""

    side: str
    reference: torch.dtype
    candidate: torch.dtype


SETTINGS = {
    "same-fp32": Setting("by_hand", torch.float32, torch.float32),
    "same-bf16": Setting("by_hand", torch.bfloat16, torch.bfloat16),
    "same-mixed": Setting("by_hand", torch.float32, torch.bfloat16),
    "other-fp32": Setting("library", torch.float32, torch.float32),
    "other-bf16": Setting("library", torch.bfloat16, torch.bfloat16),
    "other-mixed": Setting("library", torch.float32, torch.bfloat16),
}


@dataclass(frozen=True)
class Case:
    """A candidate and what float64 says of it. With no mutant, its truth is `unchanged`."""

    computation: str
    mutant: Mutant | None = None
    truth: str = "unchanged"
    gap: float = 0.0

    @property
    def id(self):
        return self.mutant.id if self.mutant else self.computation

    @property
    def source(self):
        return self.mutant.source if self.mutant else source_of(self.computation)

    @property
    def is_compared(self):
        return self.truth not in ("raises", "between")


@dataclass(frozen=True)
class Outcome:
    """`verdict` is opdiff's, or `crash`, and then `text` is the traceback."""

    case: Case
    setting: str
    verdict: str
    identical: bool = False
    line_named: bool = False
    seconds: float = math.nan
    text: str = ""

    @property
    def failure(self):
        match self.case.truth, self.verdict:
            case _, "crash":
                return "crash"
            case "unchanged", "diverged" | "inconclusive":
                return "alarm"
            case "differs", "match" if not self.identical:
                return "false match"
            case "differs", "inconclusive":
                return "inconclusive"
        return None


@dataclass(frozen=True)
class Recorded:
    path: Path
    results: list[torch.Tensor]


def classify(computation, mutants):
    """Lazily, so that a sample runs only the mutants that it looks at."""
    with running.loaded(computation, source_of(computation)) as module:
        expected = running.run(module, "by_hand", torch.float64)
    for mutant in mutants:
        with running.loaded(computation, mutant.source) as module:
            truth, gap = running.truth(module, expected)
        yield Case(computation, mutant, truth, gap)


def shares(computations, count, seed):
    """How many differing mutants each computation gives. A count of None takes them all."""
    if count is None:
        return dict.fromkeys(computations)
    each, spare = divmod(count, len(computations))
    lucky = random.Random(seed).sample(computations, spare)
    return {name: each + (name in lucky) for name in computations}


def sample(computation, count, seed):
    """The unchanged code, then mutants in a seeded order until `count` of them differ."""
    mutants = list(mutants_of(computation))
    random.Random(f"{computation} {seed}").shuffle(mutants)
    cases, drawn, differing = [Case(computation)], classify(computation, mutants), 0
    while differing != count and (case := next(drawn, None)):
        cases.append(case)
        differing += case.truth == "differs"
    return cases


def score(computation, cases, settings, *, named=True, show=False):
    """An outcome for each compared case in each setting. `show` keeps the reports' text."""
    outcomes = []
    with _recorder(computation, source_of(computation), named) as reference:
        for case in cases:
            if case.is_compared:
                with _recorder(computation, case.source, named) as candidate:
                    outcomes += [_compare(case, s, reference, candidate, show) for s in settings]
    return outcomes


@contextlib.contextmanager
def _recorder(computation, source, named):
    """A function that records a side in a dtype once. The traces are deleted on leaving."""
    with tempfile.TemporaryDirectory() as folder, running.loaded(computation, source) as module:

        @functools.cache
        def record(side, dtype):
            path = Path(folder) / f"{side}-{dtype}.h5"
            recording = functools.partial(opdiff.record, path, overwrite=True)
            return Recorded(path, running.run(module, side, dtype, recording, named=named))

        yield record


def _compare(case, name, record_reference, record_candidate, show):
    setting = SETTINGS[name]
    try:
        reference = record_reference(setting.side, setting.reference)
        candidate = record_candidate("by_hand", setting.candidate)
        start = time.perf_counter()
        report = opdiff.compare(reference.path, candidate.path)
        seconds = time.perf_counter() - start
        text = str(report) if show else ""
    except Exception:
        return Outcome(case, name, "crash", text=traceback.format_exc())
    identical = running.identical(reference.results, candidate.results)
    named = _names_line(report, case.mutant)
    return Outcome(case, name, report.verdict, identical, named, seconds, text)


def _names_line(report, mutant):
    """As the culprit's, or as its origin's."""
    if not (report.culprit and mutant):
        return False
    places = filter(None, [report.culprit, report.culprit.origin])
    lines = {(Path(p.source.file).stem, p.source.line) for p in places if p.source}
    return (mutant.computation, mutant.line) in lines
