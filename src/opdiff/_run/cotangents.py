"""What `--backward` differentiates, and whether that checks anything."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._capture.naming import named_tensors
from opdiff._errors import OpdiffError
from opdiff._ops.numbers import unit
from opdiff._run.rehearsal import Answer

COTANGENTS = ("ones", "random")
_BOTH = "ones+random"
_NEGLIGIBLE = 1e-4  # float32 leaves about 1e-7 of a gradient that cancels


class Backward(NamedTuple):
    """`remark` is what the report says of it, unless the output has a loss of its own."""

    cotangent: str
    remark: str = ""

    @classmethod
    def chosen(cls, asked: str | None, is_blind: Answer) -> "Backward":
        """`is_blind` is what `sum_is_blind` said of the model, or why it could not be asked."""
        if not is_blind:
            return cls(asked or "ones")
        fact = "The sum of the outputs has a gradient of zero, as after a softmax or a norm"
        if is_blind is not True:
            fact = f"The sum of the outputs could not be tried for a zero gradient ({is_blind})"
        if asked:
            loss = "so the backward pass may carry only noise. Test it with --cotangent random."
            return cls(asked, f"{fact}, {loss}")
        return cls(_BOTH, f"{fact}, so the weighted sum of --cotangent random was added to it.")


def check_cotangent(cotangent: str | None, backward: bool) -> None:
    if cotangent not in (None, *COTANGENTS):
        raise OpdiffError(f"Unknown cotangent {cotangent!r}. Choose from {', '.join(COTANGENTS)}.")
    if cotangent == "random" and not backward:
        raise OpdiffError("A cotangent is only used in a backward pass. Add --backward.")


def loss_of(output: Any, cotangent: str = "ones") -> Tensor:
    loss = own_loss(output)
    return weighted_sum(_differentiable(output), cotangent) if loss is None else loss


def own_loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        return None
    return loss.sum() if loss.dim() else loss


def _differentiable(output: Any) -> list[Tensor]:
    tensors = [t for _, t in named_tensors("", output) if t.is_floating_point() and t.requires_grad]
    if not tensors:
        raise OpdiffError(
            "--backward needs a floating output that requires grad, and the model gave none."
        )
    return tensors


def weighted_sum(tensors: list[Tensor], cotangent: str) -> Tensor:
    terms = [tensor.float() for tensor in tensors]
    if cotangent != "ones":  # not from torch, whose stream must stay the program's own
        noise, mean = np.random.RandomState(0), float(cotangent == _BOTH)
        weights = (np.asarray(noise.normal(mean, 1, term.shape), np.float32) for term in terms)
        terms = [
            term * torch.from_numpy(w).to(term.device)
            for term, w in zip(terms, weights, strict=True)
        ]
    first, *rest = (term.sum() for term in terms)
    return sum(rest, first)


def leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    seen: set[torch.autograd.graph.Node] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            yield from [node.variable] if hasattr(node, "variable") else ()


def sum_is_blind(output: Any) -> bool:
    """Whether some leaf gets next to nothing from the plain sum, but does from a random one."""
    if own_loss(output) is not None:
        return False
    plain, random = (loss_of(output, cotangent) for cotangent in COTANGENTS)
    leaves = list(leaves_behind(plain))
    sizes, usual = (_gradient_sizes(loss, leaves) for loss in (plain, random))
    share = max(_NEGLIGIBLE, *(4 * unit(leaf.dtype) for leaf in leaves))
    # Some have none under any cotangent, as a bias before a batch norm. Those hold only noise.
    least = share * max(usual)
    return any(own < share * its and its > least for own, its in zip(sizes, usual, strict=True))


def _gradient_sizes(loss: Tensor, leaves: list[Tensor]) -> list[float]:
    for leaf in leaves:
        leaf.grad = None
    loss.backward(retain_graph=True)  # a reentrant checkpoint refuses `autograd.grad`
    return [0.0 if leaf.grad is None else float(leaf.grad.norm()) for leaf in leaves]
