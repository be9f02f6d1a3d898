"""A trace as text for `git diff`: a line changes only when its op or its numbers do.

So it has no op numbers, line numbers, hashes or last digits.
"""

import math
from collections.abc import Iterator

from opdiff._evidence.distances import is_measurable
from opdiff._findings.wording import number
from opdiff._ops import traits
from opdiff._printable import printable
from opdiff._trace import Op, Trace, Value, Version
from opdiff._trace.projection import GAIN, WEIGHTINGS

_PROBES = 3


def _numbers(value: Value) -> str:
    sketch = value.sketch() if value.state == "initialised" else None
    if sketch is None:
        return str(value)
    if value.numel == 1 and not value.skipped and value.dtype.itemsize > 1:
        item = value.peek().item()
        return f"{value} = {number(item, 4) if isinstance(item, float) else item}"
    facts = [f"{value} rms~{number(sketch.norm / math.sqrt(value.numel), 4)}"]
    if sketch.norm:  # these move when elements change places, which leaves the size as it was
        probes = sketch.projection[:: WEIGHTINGS + 1][:_PROBES] * WEIGHTINGS / (sketch.norm * GAIN)
        facts.append(f"({' '.join(f'{round(probe, 2) + 0:+.2f}' for probe in probes.tolist())})")
    counts = zip(sketch.specials, ("NaN", "inf", "masked"), strict=False)
    return " ".join(facts + [f"{count} {kind}" for count, kind in counts if count])


def _call(op: Op) -> str:
    arguments = traits.scalar_arguments(op) if op.kind == "op" else {}
    listed = ", ".join(f"{name}={item!r}" for name, item in arguments.items() if item is not None)
    outputs = ", ".join(_numbers(op.output_values[at]) for at in traits.result_outputs(op))
    return f"{op.name}({listed})" + f" -> {outputs}" * bool(outputs)


def _lines(trace: Trace) -> Iterator[str]:
    environment = trace.environment
    yield f"opdiff trace, level {trace.level}, torch {environment.get('torch', 'unknown')}"
    if modules := (trace.golden or {}).get("modules"):
        yield f"modules {modules}"
    seen: set[Version] = set()
    heading = None
    for op in trace:
        outside = [v for v in op.input_values if v.writer is None and is_measurable(v)]
        lines = []
        for value in outside:
            if value.version not in seen:
                seen.add(value.version)
                lines.append(f"given {value.label or 'data'}: {_numbers(value)}")
        if traits.role(op) in ("compute", "move"):
            lines.append(_call(op))
        source = f"{op.source.file}: {op.source.code}" if op.source else ""
        place = " ".join(filter(None, (f"step {op.step}", op.phase, op.module, source)))
        if lines and place != heading:
            yield (heading := place)
        yield from (f"    {line}" for line in lines)
    if trace.ended_early:
        yield f"ended early: {trace.ended_early}"


def stable_text(trace: Trace) -> list[str]:
    return [printable(line) for line in _lines(trace)]
