"""The script for a `precision` finding: the op in its own dtype against float64."""

import dataclasses

from opdiff._check.replay import CannotReplay, obstacle, replay
from opdiff._graph.parts import Part, parts_of
from opdiff._ops.numbers import as_float64, dtype_name, is_inexact, unit
from opdiff._report.reproducer import criteria
from opdiff._report.reproducer.axes import separable_axes
from opdiff._report.reproducer.criteria import Criterion, common_dtype
from opdiff._report.reproducer.culprit import Culprit
from opdiff._report.reproducer.script import Script, callable_kernel
from opdiff._report.reproducer.shrinking import Shrinker, reduction
from opdiff._report.reproducer.values import device_of, only_member, with_packed_inputs
from opdiff._trace import Op
from opdiff._trace.arguments import Slot

_COLLAPSE = "collapsed values"
# These show in the op's own output. The others do their harm later, through elements unknown here.
_LOCAL_SYMPTOMS = ("overflow", "underflow", _COLLAPSE, "stalled sum")
_DISTINCT = 'print(f"  {len(expected.unique())} different values become {len(actual.unique())}")'


def rounding_script(culprit: Culprit, shrinker: Shrinker) -> Script | None:
    """None where the op's result shows no rounding."""
    how = culprit.finding.details["how"]
    whole = culprit.op
    if "tensor" in culprit.finding.details:
        whole = _cast_before_recording(culprit, how) or whole
    found = _harmed_output(whole, how) if callable_kernel(whole) and not obstacle(whole) else None
    if found is None:
        return None
    op, (part, position, criterion) = whole, found
    if part.member is not None:
        op, moved = only_member(part)
        position = moved[position]
    if how in _LOCAL_SYMPTOMS:
        op = shrinker.shrink(
            with_packed_inputs(op),
            separable_axes,
            lambda smaller: smaller if _shows(smaller, position, how, criterion) else None,
        )
    recorded, shrunk = op.output_values[position].peek(), reduction(whole, op)
    script = Script(device_of(op))
    script.summary += [
        f"torch.ops.{callable_kernel(op)} in {dtype_name(recorded.dtype)}: {how}.",
        "The op rounds correctly, so this is no fault of torch's. `expected` is the same op in "
        "float64. The script exits with 1 while the rounding shows; try a wider --dtype.",
        f"The inputs were cut {shrunk}." if shrunk else "The inputs are whole.",
    ]
    script.offer_dtype(recorded.dtype)
    script.define_call("run", op, position)
    counts = how == _COLLAPSE and not recorded.is_complex()
    script.define_test(criterion, common_dtype(recorded.dtype), _DISTINCT if counts else "")
    script.show_recorded(recorded, replay(parts_of(op)[0])[position])
    script.steps.append('sys.exit(1 if differs(f"now, in {dtype}", run(), expected) else 0)')
    return script


def _shows(op: Op, position: int, how: str, criterion: Criterion) -> bool:
    try:
        exact = replay(parts_of(op)[0])[position]
    except CannotReplay:
        return False
    recorded = as_float64(op.output_values[position].peek())
    if not criterion.is_failed_by(recorded, exact):
        return False
    if how == _COLLAPSE and not exact.is_complex():
        return 2 * len(recorded.unique()) <= len(exact.unique())
    return True


def _harmed_output(op: Op, how: str) -> tuple[Part, int, Criterion] | None:
    for part in parts_of(op):
        try:
            outputs = replay(part)
        except CannotReplay:
            continue
        for position, exact in outputs.items():
            value = op.output_values[position]
            if is_inexact(value.dtype) and value.shape == exact.shape:
                criterion = criteria.for_symptom(how, value.dtype, exact)
                if criterion.is_failed_by(value.peek(), exact):
                    return part, position, criterion
    return None


def _cast_before_recording(culprit: Culprit, how: str) -> Op | None:
    """The cast that no trace holds, made up from the other side's wider tensor."""
    for values in culprit.outside_data(culprit.pair):
        wide, narrow = sorted(values, key=lambda value: unit(value.dtype))
        layout = dataclasses.replace(wide.layout, device=narrow.device)
        cast = dataclasses.replace(
            culprit.op,
            name="aten._to_copy",
            overload="default",
            arguments={"self": Slot(0), "dtype": narrow.dtype},
            returned=Slot(0),
            written={},
            input_values=(dataclasses.replace(wide, layout=layout),),
            output_values=(dataclasses.replace(narrow, writer=culprit.op.index),),
        )
        if _harmed_output(cast, how):
            return cast
    return None
