"""Two devices' ops for one job, such as their fused attention, whose options have other names."""

from opdiff._findings import Finding
from opdiff._judge import explanations
from opdiff._judge.constants import ArgumentDifference, argument_differences
from opdiff._judge.lineage import Taint
from opdiff._judge.metrics import Tolerance, value_gap
from opdiff._judge.pairs import Pair, coarsest_unit
from opdiff._judge.regions import Region
from opdiff._ops import traits


def differing_arguments(pair: Pair, drift: float) -> list[ArgumentDifference]:
    reference, candidate = pair.ops
    if reference.name != candidate.name:
        reference, candidate = map(traits.with_common_names, pair.ops)
    return argument_differences(reference, candidate, drift)


def has_other_options(pair: Pair) -> bool:
    """Whether the ops may say one thing in two ways, as `is_causal` and `sparse_mode` do."""
    if pair.reference.name == pair.candidate.name:
        return False
    left, right = (traits.scalar_arguments(traits.with_common_names(op)) for op in pair.ops)
    return left.keys() != right.keys()


def blame_twins(region: Region, drift: float, blamed: Taint) -> Finding | None:
    """Where such ops get the same tensors and part, name them, not the ops that built a mask."""
    references = {traits.canonical_name(op): op for op in region.ops("reference")}
    for op in region.ops("candidate"):
        if (twin := references.get(traits.canonical_name(op))) is None:
            continue
        if blamed.reaches(("candidate", value) for value in op.output_values):
            continue
        pair = Pair(twin, op, False, Tolerance())
        if not has_other_options(pair) or pair.skipped or pair.other_shape:
            continue
        noise = 16 * (coarsest_unit(twin, op) + drift)
        given = [values for values in pair.inputs if not any(value.skipped for value in values)]
        if given and all(value_gap(*values) <= noise for values in given) and pair.gap > noise:
            return _finding(pair)
    return None


def _finding(pair: Pair) -> Finding:
    if arguments := differing_arguments(pair, 0.0):
        return explanations.argument(pair.candidate, arguments[0], pair.metrics)
    message = (
        f"It stands for the reference's {pair.reference.name}, but its other arguments make it "
        "compute something else."
    )
    if any("atten_mask" in op.arguments for op in pair.ops):
        message += (
            " In `atten_mask`, True excludes a key, the opposite of torch's masks; and without "
            "one, `sparse_mode` has no effect."
        )
    return Finding.at(pair.candidate, "candidate", "structure", message, metrics=pair.metrics)
