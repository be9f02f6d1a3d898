"""Which parameter an optimizer's op works on. Its call site is the same for all of them."""

from opdiff._trace import Trace
from opdiff._trace.schema import PHASES


def subjects(trace: Trace) -> dict[int, str]:
    """By op index. Optimizer state takes its name from the parameter that it was made from."""
    named = {r.value.storage: r.parameter for r in trace.results if r.parameter}
    found = {}
    for op in trace.select("phase", PHASES.index("optimizer")):
        names = {value.label or named.get(value.storage, "") for value in op.input_values} - {""}
        if len(names) == 1:
            found[op.index] = name = names.pop()
            named |= {value.storage: name for value in op.output_values if value.shape}
    return found
