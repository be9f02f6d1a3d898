"""What a comparison must refuse, doubt or mention, before it looks at any op."""

from opdiff._blame.ledger import Ledger
from opdiff._errors import OpdiffError
from opdiff._findings import SIDES
from opdiff._trace import Trace
from opdiff._trace.filters import as_typed
from opdiff._trace.schema import COTANGENT, FIRST_STEP

FILTERED_OUT = "filtered out"


def admit(trace: Trace, name: str, ledger: Ledger) -> None:
    trace.require_ops()
    if trace.ended_early:
        ledger.doubts.append(
            f"The {name} ended early, in step {trace.steps - 1}: {trace.ended_early}"
        )
    ledger.notes += trace.remarks
    ledger.doubts += (f"In the {name}: {doubt}" for doubt in trace.doubts)
    if threads := trace.unrecorded_threads:
        names = ", ".join(threads)
        ledger.notes.append(f"The {name} omits threads that were already running: {names}")


def admit_pair(reference: Trace, candidate: Trace, ledger: Ledger) -> None:
    if reference.is_imported != candidate.is_imported:
        recorded = candidate if reference.is_imported else reference
        raise OpdiffError(
            f"{recorded.path} was recorded and the other side imported. Such traces are compared "
            "one rank at a time: name a file on each side."
        )
    a, b = (trace.environment.get(COTANGENT) for trace in (reference, candidate))
    if a and b and a != b:
        raise OpdiffError(
            f"The reference's outputs were weighted by {a!s:.20} for the backward pass, and the "
            f"candidate's by {b!s:.20}. Record both with the same --cotangent."
        )
    for side, trace in zip(SIDES, (reference, candidate), strict=True):
        admit(trace, side, ledger)
    admit_filters(ledger, reference, candidate)


def unlike_dumps(reference: Trace, candidate: Trace, pairs: int) -> list[str]:
    doubts = []
    a, b = ((t.steps, t.environment.get(FIRST_STEP)) for t in (reference, candidate))
    if a != b:
        doubts.append(
            f"The dumps hold different steps: {a[0]} from step {a[1]} in the reference, and "
            f"{b[0]} from step {b[1]} in the candidate."
        )
    elif 2 * pairs < max(len(reference), len(candidate)):
        doubts.append("Most ops have no partner. Dump both sides at the same level and scope.")
    elif len({any(op.phase == "backward" for op in t) for t in (reference, candidate)}) > 1:
        doubts.append("Only one of the dumps holds a backward pass.")
    return doubts


def _options(trace: Trace) -> str:
    chosen = trace.environment.get("filter")
    items = chosen.items() if isinstance(chosen, dict) else ()
    return as_typed({name: item for name, item in items if name != "ranks"})[:300]


def admit_filters(ledger: Ledger, *traces: Trace) -> None:
    options = [_options(trace) for trace in traces]
    if len(set(options)) > 1:
        found = (
            f"{t.path} with {text or 'no filter'}" for t, text in zip(traces, options, strict=True)
        )
        raise OpdiffError(
            f"The traces hold different parts of the program: {', and '.join(found)}. "
            "Record both with the same filter."
        )
    if options[0]:
        counts = [note.get("ops") for note in traces[-1].notes("filtered")]
        if counts and type(counts[0]) is int and counts[0] > 0:
            ledger.skipped[FILTERED_OUT] += counts[0]
        ledger.notes.append(
            f"Recorded with {options[0]}. An error that other ops made is inherited here, and is "
            "no finding unless it leaves the values unrelated"
        )
