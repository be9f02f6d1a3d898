"""The usual remedy for each cause."""

from opdiff._findings import Finding
from opdiff._ops import traits
from opdiff._ops.collectives import COLLECTIVES
from opdiff._trace.schema import OPAQUE_WRITE

_BY_CAUSE = {
    "kernel": (
        "Report it to the kernel's authors. Until it is fixed, run this op in a wider dtype, on "
        "contiguous inputs, or on another backend."
    ),
    "compiler": (
        "Report it to the compiler's authors. Until it is fixed, move this line into a function "
        "under @torch.compiler.disable."
    ),
    "argument": "Make the argument the same: look for a changed configuration or library default.",
    "input": "Load the same weights and data on both sides, or seed before making them.",
    "random": "Record both sides with --sync-rng, or use eval() for dropout.",
    "structure": "Make both sides run the same code: check flags, shapes, versions and train/eval.",
    "tolerance": "Look at this op's inputs on both sides, and at the code that makes them.",
}
_IN_AN_OPTIMIZER = (
    "Check the gradients that reach the optimizer, then its settings and its state. Return the "
    "gradients, or name them with opdiff.result, to compare them directly."
)
_OF_A_COLLECTIVE = (
    "Record every rank, and check that the ranks call the same collectives, on the same groups."
)
_BY_SYMPTOM = {
    "overflow": "Do this op and the next in float32 or bfloat16, or scale its input down.",
    "underflow": "Do this op in float32 or bfloat16, or train with autocast and GradScaler.",
    "collapsed values": "Keep these values in float32, or as integers, until after they are used.",
    "stalled sum": "Keep the running total in float32.",
    "flipped choice": "Compute the scores that the choice depends on in float32.",
    "accumulated rounding": "Keep the weights, or more of the layers up to here, in float32.",
    "narrow copy": "Keep the wide tensor, in checkpoints too, and do not rebuild it.",
    "lost digits": "Do this op and the next in a wider dtype, or rearrange them not to cancel.",
}


_BY_ORIGIN = {
    "detached": "Remove the detach, or have the other side cut the gradient there too.",
    "overflow": "Widen the integers before this arithmetic, and not after it.",
    "stale": "Make the copy again after each update, or clear the cache that holds it.",
}
_BY_RELATION = {
    "extra_term": "Look for a term that is added twice, or that the other side leaves out.",
    "missing_term": "Add the term that the reference has.",
    "scale": "Look for a scale that one side leaves out or applies twice, or a sum for a mean.",
    "factor": "Look for a scale that one side leaves out or applies twice, or a sum for a mean.",
    "offset": "Look for a constant term that one side leaves out or adds twice.",
    "transposed": "Look for a transpose that one side leaves out.",
    "shifted": "Look for an index or a slice that is off by one.",
    "permuted": "Look for a reshape, a split or a concatenation that assumes another layout.",
    "result": "Check this line and what it is given against the other side's code.",
}


def remedy(finding: Finding) -> str:
    if finding.cause == "precision":
        return _BY_SYMPTOM[finding.details["how"]]
    if finding.details.get("origin") in _BY_ORIGIN:
        return _BY_ORIGIN[finding.details["origin"]]
    if "bit_exact" in finding.details:
        return "Run the same op on the same shapes on both sides, or use a batch-invariant kernel."
    if "quantised" in finding.details:
        return "Check the scale, the zero point and the axis that this weight was quantised by."
    if finding.cause == "structure" and (known := _BY_RELATION.keys() & finding.details):
        return next(text for name, text in _BY_RELATION.items() if name in known)
    if "uninitialised" in finding.details:
        return "Fill this tensor, as torch.zeros does, or write all of it before it is read."
    if "removed_cast" in finding.details:
        return "Set torch._inductor.config.emulate_precision_casts = True before compiling."
    if "compiled" in finding.details:
        return "Set torch._inductor.config.fallback_random = True, or use eval() for dropout."
    if "replaced_by" in finding.details:
        return "Correct the rewrite of this node, or narrow the pattern that matches it."
    if "read_by" in finding.details:
        return "Bracket the code that wrote it with opdiff.opaque, to record what it wrote."
    if "rtol" in finding.details:
        return "Compare without a tolerance to learn whether this is a fault or only rounding."
    if "parameters" in finding.details:
        return "Let the gradient reach these parameters on both sides, or on neither."
    if "outside_torch" in finding.details:
        return "Return the tensor that this value is made from."
    if "launch" in finding.details:
        return (
            "Check the kernel's source and the numbers that it is launched with, or switch it off."
        )
    if finding.cause == "tolerance":
        return _of_an_unexplained_gap(finding)
    if finding.cause == "argument" and finding.phase == "optimizer":
        return (
            "Compare the optimizers' learning rate, weight decay, betas and eps, their schedulers "
            "and any clipping: the argument is made from those."
        )
    if finding.cause == "kernel" and finding.op in COLLECTIVES:
        return (
            "Check that no rank touches these tensors before the collective is waited for. "
            "Otherwise report it to the backend's authors."
        )
    if (
        finding.cause == "input"
        and finding.phase == "backward"
        and not finding.details.get("tensor")
    ):
        return "Look for a backward that makes its gradient outside torch, or is given another one."
    return _BY_CAUSE[finding.cause]


def _of_an_unexplained_gap(finding: Finding) -> str:
    if finding.op == OPAQUE_WRITE:
        return (
            "To learn which side is wrong, bracket the code that wrote it with opdiff.opaque, and "
            "give that name a reference with opdiff.register_op."
        )
    if finding.op in COLLECTIVES:
        return _OF_A_COLLECTIVE
    if "dumped" in finding.details:
        return "To learn which side is wrong, record both runs with `opdiff record`."
    if "estimate" in finding.details:
        return "To learn which side is wrong, store this op in full on both: zoom in on it."
    if not traits.has_reference(finding.op, finding.overload):
        return "To learn which side is wrong, give the op a reference with opdiff.register_op."
    return _IN_AN_OPTIMIZER if finding.phase == "optimizer" else _BY_CAUSE["tolerance"]
