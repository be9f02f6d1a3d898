"""Records one call of a function, with what it returns as the results."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from opdiff._capture.naming import named_tensors, pytree_leaves
from opdiff._capture.recording import Recording, recorder_of
from opdiff._capture.results import result
from opdiff._devices.targets import Target
from opdiff._errors import OpdiffError
from opdiff._findings import Side
from opdiff._findings.wording import other
from opdiff._run.cotangents import leaves_behind, own_loss, weighted_sum
from opdiff._run.loading import Function, as_function
from opdiff._run.models import Built, seed_everything
from opdiff._trace import Trace
from opdiff._trace.schema import BESIDE_NAMES

RETURNED = "return"


@dataclass(frozen=True, slots=True)
class Call:
    """One side of `opdiff diff`."""

    function: Function


def find_call(text: str) -> Call:
    if (function := as_function(text)) is None:
        raise OpdiffError(
            f"diff takes FILE.py:FUNCTION, and {text} names no function. To compare two traces, "
            "use `opdiff compare`."
        )
    return Call(function)


@contextlib.contextmanager
def on_its_device(target: Target) -> Iterator[None]:
    device = target.device()
    with target.settings(), contextlib.nullcontext() if device.type == "cpu" else device:
        seed_everything()
        yield


def record_call(built: Built, target: Target, recording: Recording, backward: bool) -> None:
    inputs = [*named_tensors("args", built.args), *named_tensors("kwargs", built.kwargs)]
    with on_its_device(target), recording:
        recorder = recorder_of(recording)
        asked = {BESIDE_NAMES: "gradients"} if backward else {}
        recorder.note("environment", {"target": str(target), **asked})
        recorder.label(inputs)
        recorder.expects_graphs = target.backend is not None
        with target.autocast():
            returned = built()
        if all(leaf is None for _, leaf in pytree_leaves("", returned)):  # it works in place
            recorder.note("environment", {BESIDE_NAMES: "all"})
            returned = None
            result("args", built.args)
            result("kwargs", built.kwargs)
        result(RETURNED, returned)
        if backward:
            _differentiate(returned)


def _differentiate(returned: object) -> None:
    """The leaves may be the caller's, and both sides', so their gradients are put back."""
    tensors = [leaf for _, leaf in pytree_leaves("", returned) if isinstance(leaf, Tensor)]
    if not (tensors := [t for t in tensors if t.is_floating_point() and t.requires_grad]):
        raise OpdiffError(
            "A backward pass needs a result that requires grad, and there is none. Call "
            "requires_grad_() on the inputs whose gradients matter."
        )
    loss = own_loss(returned)
    loss = weighted_sum(tensors, "random") if loss is None else loss
    earlier = [(leaf, leaf.grad) for leaf in leaves_behind(loss)]
    try:
        for leaf, _ in earlier:
            leaf.grad = None
        loss.backward()
    finally:
        for leaf, gradient in earlier:
            leaf.grad = gradient


def check_returns(traces: Mapping[Side, Path]) -> None:
    """Where neither function gives anything, what leaves the runs is compared."""
    silent = []
    for side, path in traces.items():
        with Trace(path) as trace:
            silent += [side] * (trace.environment.get(BESIDE_NAMES) == "all")
    if len(silent) == 1:
        raise OpdiffError(f"The {other(silent[0])} returns something, and the {silent[0]} nothing.")
