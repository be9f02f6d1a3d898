"""Parameters that both sides have, and that get a gradient on one side only."""

from collections import Counter

from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.wording import other
from opdiff._trace import Op, Result, Trace, Value

# Two layers that no module holds together both have a `weight`, so these are counted.
_Parameter = tuple[str, tuple[int, ...]]


def _is_filled_in(trace: Trace, gradient: Value) -> bool:
    """A compiled backward pass gives zeros where its eager twin gives no gradient."""
    op = trace[gradient.writer or 0]
    pairs = zip(op.input_values, op.output_values, strict=False) if op.kind == "compiled" else ()
    return any(twin.writer is None and got.storage == gradient.storage for twin, got in pairs)


def _is_updated(trace: Trace, gradient: Result) -> bool:
    """Whether the optimizer then changes the parameter, as weight decay does."""
    step = trace[gradient.after - 1].step
    for op in (trace[index] for index in range(gradient.after, len(trace))):
        if op.step > step:
            break
        for before, after in op.written.items():
            old, new = op.input_values[before], op.output_values[after]
            if old.label == gradient.parameter and old.content_hash != new.content_hash:
                return True
    return False


def _gradients(trace: Trace) -> dict[int, dict[_Parameter, dict[int, Value]]]:
    """By step, parameter and storage. Accumulating into a gradient does not make another."""
    found: dict[int, dict[_Parameter, dict[int, Value]]] = {}
    for result in trace.results:
        if result.parameter and (value := result.value).writer is not None:
            if _is_filled_in(trace, value) and not _is_updated(trace, result):
                continue
            parameter = result.parameter, value.shape
            in_step = found.setdefault(trace[value.writer].step, {})
            in_step.setdefault(parameter, {}).setdefault(value.storage, value)
    return found


def _parameters_used(trace: Trace, step: int) -> Counter[_Parameter]:
    ops = (op for op in trace.select("step", step) if op.phase == "forward")
    used = {(v.label, v.shape, v.storage) for op in ops for v in op.input_values if v.label}
    return Counter((label, shape) for label, shape, _ in used)


def lone_gradient(reference: Trace, candidate: Trace) -> Finding | None:
    """For the first step that has any, at the op that computes the first of them."""
    if reference.ended_early or candidate.ended_early or reference.steps != candidate.steps:
        return None
    traces: dict[Side, Trace] = dict(zip(SIDES, (reference, candidate), strict=True))
    gradients = {side: _gradients(trace) for side, trace in traces.items()}
    for step in sorted(gradients["reference"].keys() & gradients["candidate"].keys()):
        for side in SIDES:
            own, theirs = gradients[side][step], gradients[other(side)][step]
            surplus = [key for key in own if len(own[key]) > len(theirs.get(key, ()))]
            used = _parameters_used(traces[other(side)], step) if surplus else Counter()
            if lone := [key for key in surplus if used[key] > len(theirs.get(key, ()))]:
                *_, gradient = own[lone[0]].values()
                return _finding(side, traces[side][gradient.writer or 0], [key[0] for key in lone])
    return None


def _finding(side: Side, op: Op, names: list[str]) -> Finding:
    more = f" and {len(names) - 1} more" * (len(names) > 1)
    message = (
        f"`{names[0]}`{more}: a gradient on the {side}, but none on the {other(side)}. "
        "Look there for detach(), no_grad() or requires_grad=False."
    )
    return Finding.at(op, side, "structure", message, details={"parameters": names})
