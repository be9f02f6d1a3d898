"""What tells apart the ops that carry gradients to other ranks and back, which share a line.

DDP fills its buckets in the order that the gradients came in, up to a size in bytes. So two right
runs may reduce buckets that hold other parameters, or the same ones in other places.
"""

from collections import defaultdict

from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.folders import collectives
from opdiff._trace.schema import PHASES


def _is_part_of_reducing(op: Op) -> bool:
    return op.name == "aten.copy_" or (op.name, op.overload) == ("aten.mul", "out")


def bucket_subjects(trace: Trace) -> dict[int, str]:
    """By op index: the parameter whose gradient it moves, or all those in the bucket it takes."""
    if not collectives(trace):
        return {}
    gradients = {r.value.storage: r.parameter for r in trace.results if r.parameter}
    buckets: defaultdict[int, dict[int, str]] = defaultdict(dict)
    found = {}
    for op in trace.select("phase", PHASES.index("backward")):
        if not op.output_values or traits.role(op) in ("view", "allocation"):
            continue
        output, source = op.output_values[0], next(iter(traits.read_inputs(op).values()), None)
        if source is None:
            continue
        if source.storage in buckets and source.fills_storage and output.numel == source.numel:
            buckets[output.storage] = held = buckets[source.storage]
            found[op.index] = " ".join(held[offset] for offset in sorted(held))
        elif _is_part_of_reducing(op) and (name := gradients.get(source.storage)):
            found[op.index] = buckets[output.storage][output.offset] = name
        elif _is_part_of_reducing(op) and (name := gradients.get(output.storage)):
            found[op.index] = name
        # FSDP averages in float32, and in other dtypes sums and divides.
        if op.kind == "collective" and op.arguments.get("reduce_op") == "avg":
            found[op.index] = f"{found.get(op.index, '')} averaged"
    return found
