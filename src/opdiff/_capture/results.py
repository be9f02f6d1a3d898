"""`opdiff.result`."""

import numbers
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from opdiff._capture.mode import active_mode, is_tracing
from opdiff._capture.naming import pytree_leaves
from opdiff._errors import OpdiffError
from opdiff._trace.model import NAMED


def result(name: str, tensors: Any) -> None:
    """Name what a recorded run is for. Outside a recording, and inside compiled code, do nothing.

    Where both runs name results, only those are compared, each with the one of the same name.

    Args:
        name: the same on both sides. It may be given many times, as in a loop.
        tensors: a tensor, or tensors and numbers in lists, dicts, dataclasses or any other pytree.

    Example:
        opdiff.result("logprobs", logits.log_softmax(-1))
    """
    if torch.compiler.is_compiling():
        return
    if not isinstance(name, str) or not name:
        kind = type(name).__name__ if name != "" else "an empty string"
        raise OpdiffError(f'result takes a name first, as in result("logits", x), not {kind}.')
    if is_tracing() or (mode := active_mode()) is None:
        return
    leaves = ((path, _as_tensor(leaf)) for path, leaf in pytree_leaves(name, tensors))
    found = [(path, tensor) for path, tensor in leaves if tensor is not None]
    if not mode.recorder.has_run(mode.thread):
        torch.empty(0)  # a result has its place in the trace from the op before it
    for path, tensor in found:
        mode.recorder.distributed.add_results(path, NAMED, tensor, mode.thread)


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if not isinstance(leaf, numbers.Number | np.ndarray | np.generic):
        return None
    if (array := np.array(leaf)).dtype.kind not in "biufc":
        return None
    with _disable_current_modes():
        return torch.from_numpy(array)
