"""`opdiff.result`."""

import numbers
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from opdiff._capture.mode import active_mode
from opdiff._capture.naming import held_tensors, pytree_leaves
from opdiff._capture.quiet import is_tracing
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
    if not mode.recorder.has_run(mode.thread):
        torch.empty(0)  # a result has its place in the trace from the op before it
    for path, leaf in pytree_leaves(name, tensors):
        with _disable_current_modes():
            found = list(_tensors_of(path, leaf))
        if not found and leaf is not None:
            text = f"`{path}` is a {type(leaf).__name__} with no tensor in it, and was not compared"
            mode.recorder.note("remark", {"text": text})
        for each in found:
            mode.recorder.distributed.add_results(each[0], NAMED, each[1], mode.thread)


def _tensors_of(name: str, leaf: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(leaf, Set) and all(isinstance(each, numbers.Real) for each in leaf):
        leaf = np.array(sorted(leaf))
    elif isinstance(leaf, Set) and all(isinstance(each, str) for each in leaf):
        leaf = "\n".join(sorted(map(repr, leaf)))
    if isinstance(leaf, str):
        leaf = leaf.encode(errors="surrogatepass")
    if isinstance(leaf, bytes | bytearray):
        leaf = np.frombuffer(leaf, np.uint8)
    is_numeric = isinstance(leaf, numbers.Number | np.ndarray | np.generic)
    if isinstance(leaf, torch.Tensor):
        yield name, leaf
    elif is_numeric and (array := np.array(leaf)).dtype.kind in "biufc":
        yield name, torch.from_numpy(array)
    else:
        yield from held_tensors(name, leaf)
