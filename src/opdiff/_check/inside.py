"""Looks inside one op: the steps that it could be written as, and which elements it depends on."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opdiff._check.replay import CannotReplay, Reader, bind, obstacle, replay, run
from opdiff._graph.parts import Part
from opdiff._ops import replayable, traits
from opdiff._ops.norms import normalising_steps
from opdiff._trace import Value

_LARGE = 1 << 16


class _Decomposing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Tensor] = []
        self._open: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # which would import it
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_plain = kwargs or {}, func.is_view or func._schema.is_mutable
        if func in decomposition_table and func not in self._open and not is_plain:
            self._open.add(func)
            # Only its steps are wanted, so one that refuses these arguments costs nothing.
            with self, contextlib.suppress(Exception):
                decomposition_table[func](*args, **kwargs)
            self._open.remove(func)
        returned = func(*args, **kwargs)
        if not func.is_view:
            tensors = (leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor))
            self.steps += (tensor for tensor in tensors if tensor.dtype == torch.float64)
        return returned


def steps_of(part: Part, read: Reader) -> list[Tensor]:
    """What torch's decomposition of the op, or opdiff's formula, computes on the way."""
    if obstacle(part.op) or traits.functional_name(part.op.name) in replayable.ELEMENTARY:
        return []
    with contextlib.suppress(CannotReplay):
        bound = bind(part, read, wide=True)
        with (mode := _Decomposing()):
            run(part, bound, wide=True)
        return mode.steps + normalising_steps(part.op.name, bound)
    return []


def depended_on(part: Part, marked: Mapping[int, Tensor]) -> dict[Value, Tensor]:
    """For each input, the elements that the marked elements of the outputs depend on.

    Inputs without a derivative are left out, and so are large weights.
    """
    is_product = traits.functional_name(part.op.name) in replayable.MATMULS
    if is_product and any(v.writer is None and v.numel > _LARGE for v in part.inputs):
        rows = next(iter(marked.values())).any(-1, keepdim=True)  # a dense weight mixes a row
        return {v: rows.expand(v.shape) for v in part.inputs if v.shape[:-1] == rows.shape[:-1]}
    inputs = {
        value: value.peek().to(torch.float64, copy=True).requires_grad_()
        for value in part.inputs
        if value.dtype.is_floating_point and not value.skipped
        if value.writer is not None or value.numel <= _LARGE
    }
    if obstacle(part.op) or not inputs:
        return {}
    weights = torch.Generator().manual_seed(0)
    with torch.enable_grad(), contextlib.suppress(CannotReplay, RuntimeError, LookupError):
        outputs = replay(part, lambda value: inputs[value] if value in inputs else value.peek())
        terms = (
            outputs[at].where(mask, 0) * torch.rand(mask.shape, generator=weights).add_(1)
            for at, mask in marked.items()
        )
        totals = [term.sum() for term in terms]
        slopes = torch.autograd.grad(totals, list(inputs.values()), materialize_grads=True)
        if any(slope.any() for slope in slopes):  # as those of `floor` are not
            return {value: slope != 0 for value, slope in zip(inputs, slopes, strict=True)}
    return {}
