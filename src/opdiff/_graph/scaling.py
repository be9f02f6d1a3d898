"""What `GradScaler` did in each step."""

from opdiff._ops import traits
from opdiff._ops.numbers import as_float64
from opdiff._trace import Op, Trace
from opdiff._trace.arguments import positions


def loss_scales(trace: Trace) -> dict[int, float]:
    """`GradScaler`'s factor in each step."""
    is_scaling = trace.columns.by_form(lambda form: traits.is_loss_scaling(trace[form]), bool)
    scaling = (trace[index] for index in is_scaling.nonzero()[0].tolist())
    return {
        op.step: float(as_float64(op.input_values[1].peek()).real)
        for op in scaling
        if op.phase == "forward"
        and len(op.input_values) == 2
        and op.input_values[1].numel == 1
        and not op.input_values[1].skipped
    }


def skipped_steps(trace: Trace) -> dict[int, Op]:
    """For each step in which `GradScaler` found an overflow, the op that found it."""
    checks = (op for op in trace.named(traits.UNSCALING) if not op.raised)
    flags = (
        (op, op.output_values[op.written[position]])
        for op in checks
        for position in positions(op.arguments.get("found_inf"))
        if position in op.written
    )
    return {op.step: op for op, flag in flags if not flag.skipped and as_float64(flag.peek()).any()}
