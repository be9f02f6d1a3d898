"""The usual remedy for each cause."""

from opdiff._findings import Finding

_BY_CAUSE = {
    "kernel": (
        "Report it to the kernel's authors. Until it is fixed, run this op in a wider dtype, on "
        "contiguous inputs, or on another backend."
    ),
    "compiler": "Keep this line out of the compiled graph, and report it.",
    "argument": "Make the argument the same: look for a changed configuration or library default.",
    "input": "Load the same weights and data on both sides, or seed before making them.",
    "random": "Seed both sides alike and draw in one dtype on the CPU, or switch dropout off with eval().",
    "structure": "Make both sides run the same code on the same shapes: check flags, versions and train/eval.",
    "tolerance": "Give the op a float64 reference with opdiff.register_op, to learn which side is wrong.",
}
_BY_SYMPTOM = {
    "overflow": "Do this op, and those that use its result, in float32 or bfloat16, or scale its input down.",
    "underflow": "Do this op in float32 or bfloat16, or scale its input up; for gradients, use GradScaler.",
    "collapsed values": "Keep these values in float32, or as integers, until after they are used.",
    "stalled sum": "Keep the running total in float32.",
    "flipped choice": "Compute the scores that the choice depends on in float32.",
    "lost digits": "Keep this op and the next ones in a wider dtype, or rearrange them to avoid cancellation.",
}


def remedy(finding: Finding) -> str:
    if finding.cause == "precision":
        return _BY_SYMPTOM[finding.details["how"]]
    if "rtol" in finding.details:
        return "Compare without a tolerance to learn whether this is a fault or only rounding."
    return _BY_CAUSE[finding.cause]
