"""Turns outcomes into a table, a list of failures, and a pass or a fail."""

import statistics
from collections import Counter

# An inconclusive verdict is honest, but a judge that gives it often is of no use.
INCONCLUSIVE_UNDER = 0.01
COLUMNS = [
    "Setting",
    "Mutants",
    "Diverged",
    "False matches",
    "Bit-identical matches",
    "Inconclusive",
    "Crashes",
    "Alarms on unchanged pairs",
    "Line named",
    "Equivalent: match / diverged / inconclusive",
]


def passes(outcomes):
    failures = Counter(outcome.failure for outcome in outcomes if outcome.failure)
    inconclusive = failures.pop("inconclusive", 0)
    allowed = INCONCLUSIVE_UNDER * len(_of(outcomes, "differs"))
    return not failures and (not inconclusive or inconclusive < allowed)


def table(outcomes):
    settings = dict.fromkeys(outcome.setting for outcome in outcomes)
    rows = [[name, *_row([o for o in outcomes if o.setting == name])] for name in settings]
    rows = [COLUMNS, ["---"] * len(COLUMNS), *rows, ["all", *_row(outcomes)]]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _of(outcomes, truth):
    return [outcome for outcome in outcomes if outcome.case.truth == truth]


def _row(outcomes):
    differing = _of(outcomes, "differs")
    verdicts = Counter(outcome.verdict for outcome in differing)
    equivalent = Counter(outcome.verdict for outcome in _of(outcomes, "equivalent"))
    failures = Counter(outcome.failure for outcome in outcomes)
    return [
        len(differing),
        verdicts["diverged"],
        failures["false match"],
        verdicts["match"] - failures["false match"],
        verdicts["inconclusive"],
        failures["crash"],
        f"{failures['alarm']} of {len(_of(outcomes, 'unchanged'))}",
        f"{sum(outcome.line_named for outcome in differing)} of {verdicts['diverged']}",
        " / ".join(str(equivalent[verdict]) for verdict in ("match", "diverged", "inconclusive")),
    ]


def failure_lines(outcomes):
    """Each is the options that rerun it, then a shell comment."""
    return [
        f"--only {o.case.id} --setting {o.setting} --show  # {o.failure}: {_detail(o)}"
        for o in outcomes
        if o.failure
    ]


def _detail(outcome):
    if outcome.verdict == "crash":
        return outcome.text.splitlines()[-1]
    mutant = outcome.case.mutant
    return f"{mutant.change}, gap {outcome.case.gap:.1e}" if mutant else outcome.verdict


def census(cases):
    truths = Counter(case.truth for case in cases)
    return (
        f"{truths['differs']} mutants differ and {truths['equivalent']} are equivalent. "
        f"Left out: {truths['between']} in between, {truths['raises']} that raise."
    )


def timing(outcomes):
    seconds = [outcome.seconds for outcome in outcomes if outcome.verdict != "crash"] or [0.0]
    return (
        f"A comparison takes {statistics.mean(seconds):.2f} s on average "
        f"(median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s)."
    )
