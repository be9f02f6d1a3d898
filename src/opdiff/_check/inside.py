"""Looks inside one op: the steps that it could be written as, and which elements it depends on."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opdiff._check.replay import CannotReplay, Reader, obstacle, replay
from opdiff._graph.parts import Part
from opdiff._trace import Value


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
    if obstacle(part.op):
        return []
    inputs = {value: read(value) for value in part.inputs}
    with (mode := _Decomposing()), contextlib.suppress(CannotReplay):
        replay(part, inputs.__getitem__)
    return mode.steps


def depended_on(part: Part, read: Reader, marked: Mapping[int, Tensor]) -> dict[Value, Tensor]:
    """For each input, the elements that the marked elements of the outputs depend on.

    Without a derivative, that is all of them.
    """
    found = {value: torch.ones(value.shape, dtype=torch.bool) for value in part.inputs}
    floats = (value for value in part.inputs if value.dtype.is_floating_point and not value.skipped)
    inputs = {value: read(value).to(torch.float64, copy=True).requires_grad_() for value in floats}
    if obstacle(part.op) or not inputs:
        return found
    weights = torch.Generator().manual_seed(0)
    with torch.enable_grad(), contextlib.suppress(CannotReplay, RuntimeError, KeyError):
        outputs = replay(part, lambda value: inputs[value] if value in inputs else read(value))
        terms = (outputs[at][mask] for at, mask in marked.items())
        total = sum((t * (1 + torch.rand(t.shape, generator=weights))).sum() for t in terms)
        assert isinstance(total, Tensor)
        slopes = torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)
        if any(slope.any() for slope in slopes):  # as those of `floor` are not
            found |= {value: slope != 0 for value, slope in zip(inputs, slopes, strict=True)}
    return found
