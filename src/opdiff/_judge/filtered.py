"""What a comparison must allow for, and say, where a filter left ops out of the traces."""

from opdiff._capture.filters import as_typed
from opdiff._errors import OpdiffError
from opdiff._judge.ledger import Ledger
from opdiff._trace import Trace

FILTERED_OUT = "filtered out"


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
            ledger.skipped_elsewhere(FILTERED_OUT, counts[0])
        ledger.notes.append(
            f"Recorded with {options[0]}. An error that other ops made is inherited here, and is "
            "no finding unless it leaves the values unrelated"
        )
