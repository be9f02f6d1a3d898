"""One trace as text: a summary, a list of ops, or one op in full."""

import fnmatch
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opdiff._evidence.distances import sketched_source
from opdiff._findings import Progress
from opdiff._findings.wording import number
from opdiff._ops import traits
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact
from opdiff._printable import printable
from opdiff._report.text import counted, paragraph, table
from opdiff._trace import Op, Trace, Value
from opdiff._trace.filters import in_module

_NON_FINITE = "NaN", "infinity"


class Filter(NamedTuple):
    module: str | None = None
    name: str | None = None
    step: int | None = None
    phase: str | None = None

    def admits(self, op: Op) -> bool:
        module, name = self.module, self.name
        full_name = f"{op.name}.{op.overload}"
        has_name = name is None or name in full_name or fnmatch.fnmatchcase(op.name, name)
        return (
            (module is None or in_module(op.module, module))
            and has_name
            and self.step in (None, op.step)
            and self.phase in (None, op.phase)
        )


class NonFinite(NamedTuple):
    """The first op whose output holds one, or that is given one from outside the recording."""

    op: Op
    elements: int
    from_outside: bool


def first_non_finite(trace: Trace, progress: Progress) -> dict[str, NonFinite]:
    """By kind: "NaN" and "infinity". They are kept apart, since masks are infinite on purpose."""
    found: dict[str, NonFinite] = {}
    for op in trace:
        progress("Looking for NaN", op.index, len(trace))
        if traits.role(op) in ("view", "allocation"):
            continue
        outside = [value for value in traits.read_inputs(op).values() if value.writer is None]
        for value in (*outside, *(op.output_values[at] for at in traits.result_outputs(op))):
            source = sketched_source(trace, value)
            for kind, count in zip(_NON_FINITE, _count_non_finite(source), strict=True):
                if count and kind not in found:
                    found[kind] = NonFinite(op, count, value.writer is None)
        if len(found) == len(_NON_FINITE):
            break
    return found


def _count_non_finite(value: Value) -> tuple[int, int]:
    if sketch := value.stored_sketch:
        return sketch.specials.nans, sketch.specials.infinities
    if value.skipped or value.state != "initialised" or not is_inexact(value.dtype):
        return 0, 0
    if (tensor := as_comparable(value.peek())).sum().isfinite():
        return 0, 0
    return int(tensor.isnan().sum()), int(tensor.isinf().sum())


def _where(op: Op) -> str:
    return (
        op.name
        + (f" in {op.module}" if op.module else "")
        + (f" at {op.source}" if op.source else "")
    )


def summary(trace: Trace, progress: Progress) -> Iterator[str]:
    names, phases, skipped = Counter[str](), Counter[str](), Counter[str]()
    threads = set()
    for op in trace:
        names[op.name] += 1
        phases[op.phase] += 1
        threads.add(op.thread)
        values = (*op.input_values, *op.output_values)
        skipped.update(v.skipped for v in values if v.skipped and not v.is_sketched)
    size = trace.path.stat().st_size / 1e6
    yield printable(
        f"{trace.path}: {counted(len(trace), 'op')}, {counted(trace.steps, 'step')}, "
        f"{counted(len(threads), 'thread')}, {size:,.1f} MB"
        + ", sketches"
        * (trace.level == "sketch")
    )
    yield ""
    if trace.ended_early:
        last = f" The last op is {_where(trace[-1])}." if len(trace) else ""
        yield from paragraph(f"The recording ended early: {trace.ended_early.rstrip('.')}.{last}")
    for label, counts in (("Phases", phases), ("Ops", names), ("Tensors not stored", skipped)):
        if counts:
            listed = ", ".join(f"{name} x{count:,}" for name, count in counts.most_common())
            yield from paragraph(f"{label}: {listed}", hanging="  ")
    if trace.unrecorded_threads:
        yield from paragraph(
            f"Threads already running, so not recorded: {', '.join(trace.unrecorded_threads)}"
        )
    found = first_non_finite(trace, progress)
    for kind, (op, count, from_outside) in sorted(found.items(), key=lambda item: item[1].op.index):
        tensor = "an input" if from_outside else "the output"
        yield from paragraph(
            f"First {kind}: op {op.index}, {_where(op)} ({count:,} in {tensor})", hanging="  "
        )
    if not found:
        yield "  No NaN or infinity."
    yield from ("", "Environment")
    yield from table([[name, str(setting)] for name, setting in trace.environment.items()])


def op_table(trace: Trace, wanted: Filter) -> list[str]:
    rows = [
        [
            str(op.index),
            str(op.step),
            op.phase,
            op.name,
            op.module,
            "raised"
            if op.raised
            else ", ".join(map(str, op.output_values[:2])) + ", ..." * (len(op.output_values) > 2),
            str(op.source or ""),
        ]
        for op in trace
        if wanted.admits(op)
    ]
    if not rows:
        return [f"None of the {counted(len(trace), 'op')} fits the filter."]
    return table([["op", "step", "phase", "name", "module", "outputs", "source"], *rows], "")


def _statistics(value: Value) -> str:
    if sketch := value.stored_sketch:
        rms = number(sketch.norm / math.sqrt(max(value.numel, 1)))
        counts = zip(sketch.specials, ("NaN", "inf", "masked"), strict=False)
        facts = [f"{count:,} {kind}" for count, kind in counts if count]
        return ", ".join([f"sketched: root mean square an estimated {rms}", *facts])
    if value.is_sketched and value.state == "initialised":
        return "a view of a sketched tensor"
    if value.skipped or not value.numel:
        return f"not stored: {value.skipped}" if value.skipped else "empty"
    numbers = as_float64(value.peek())
    numbers = numbers.abs() if numbers.is_complex() else numbers
    finite = numbers[numbers.isfinite()]
    facts = [
        f"{name} {number(float(getattr(finite, name)()), 4)}"
        for name in ("min", "max", "mean")
        if len(finite)
    ]
    facts += [
        f"{count:,} {kind}"
        for kind, test in (("NaN", torch.isnan), ("inf", torch.isinf))
        if (count := int(test(numbers).sum()))
    ]
    return ", ".join(facts + [value.state] * (value.state != "initialised"))


def _describe(position: int, value: Value, is_input: bool) -> list[str]:
    origin = "from outside" if value.writer is None else f"written by op {value.writer}"
    facts = [
        f"{value} on {value.device}",
        f"strides {list(value.strides)}",
        value.label,
        origin * is_input,
    ]
    return [
        "    " + printable(f"{position}: {', '.join(filter(None, facts))}"),
        f"       {printable(_statistics(value))}",
    ]


def op_in_full(op: Op) -> Iterator[str]:
    module = f"  in {op.module}" if op.module else ""
    yield printable(f"op {op.index}: {op.name}.{op.overload}{module}")
    facts = f"step {op.step}, {op.phase}, thread {op.thread}"
    facts += "" if op.forward is None else f", backward of op {op.forward}"
    yield (
        "  "
        + facts
        + ", raised an error" * op.raised
        + ", drew random numbers" * (op.rng is not None)
    )
    if op.source:
        yield "  " + printable(f"{op.source}   {op.source.code}")
    yield ""
    yield from paragraph(
        "Arguments: " + ", ".join(f"{k}={v!r}" for k, v in op.arguments.items()), hanging="  "
    )
    if not op.output_values and op.returned is not None:
        yield from paragraph(f"Returned: {op.returned!r}")
    for title, values in (("Inputs", op.input_values), ("Outputs", op.output_values)):
        if values:
            yield f"  {title}"
        for position, value in enumerate(values):
            yield from _describe(position, value, title == "Inputs")
    stacks = [("Stack", op.stack)] + [("Stack of the forward op", op.site)] * (op.site != op.stack)
    for title, stack in stacks:
        yield from ("", f"  {title}, innermost last")
        launcher = next((at for at, frame in enumerate(stack) if frame.role == "user"), 0)
        rows = [[str(frame), frame.function, frame.code] for frame in stack[launcher:]]
        yield from table(rows, "    ")
