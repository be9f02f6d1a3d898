"""Builds a model with the user's function, moves it to a target, and records one pass."""

import contextlib
import copy
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from opdiff._capture.naming import named_tensors
from opdiff._capture.recording import Recording, recorder_of
from opdiff._devices.targets import Target
from opdiff._errors import OpdiffError
from opdiff._ops.numbers import unit
from opdiff._run.loading import describe_error

COTANGENTS = ("ones", "random")


class Built(NamedTuple):
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: Callable[..., Any] | None = None

    def __call__(self) -> Any:
        return (self.model if self.compiled is None else self.compiled)(*self.args, **self.kwargs)


def check_cotangent(cotangent: str, backward: bool) -> None:
    if cotangent not in COTANGENTS:
        raise OpdiffError(f"Unknown cotangent {cotangent!r}. Choose from {', '.join(COTANGENTS)}.")
    if cotangent != "ones" and not backward:
        raise OpdiffError("A cotangent is only used in a backward pass. Add --backward.")


def seed_everything() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def build_for(build: Callable[[], Any], target: Target) -> Built:
    name = getattr(build, "__name__", "The function")
    seed_everything()
    try:
        returned = build()
    except (Exception, SystemExit) as error:
        raise OpdiffError(f"{name}() raised {describe_error(error)}") from None
    built = _unpack(returned, name)
    device = target.device()
    try:
        return moved(built, target, device)
    except (RuntimeError, TypeError) as error:
        raise OpdiffError(f"Moving the model to {target} raised {describe_error(error)}") from None


def _unpack(returned: Any, name: str) -> Built:
    match returned:
        case (model, Mapping() as kwargs) if callable(model):
            return Built(model, (), dict(kwargs))
        case (model, args) | (model, args, None) if callable(model):
            return Built(model, as_tuple(args), {})
        case (model, args, Mapping() as kwargs) if callable(model):
            return Built(model, as_tuple(args), dict(kwargs))
    parts = returned if isinstance(returned, tuple | list) else [returned]
    kinds = ", ".join(type(part).__name__ for part in parts)
    raise OpdiffError(
        f"{name}() must return (model, args) or (model, args, kwargs), but returned ({kinds})."
    )


def as_tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def moved(built: Built, target: Target, device: torch.device) -> Built:
    def convert(tensor: Tensor) -> Tensor:
        # Not `Module.to(dtype)`, which would drop the imaginary part of a complex weight.
        tensor = tensor.to(device, target.dtype if tensor.is_floating_point() else None)
        if target.channels_last and tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    converted: dict[int, Any] = {}  # one tensor passed twice stays one, as self-attention checks

    def move(item: Any) -> Any:
        if isinstance(item, nn.Module):
            return item._apply(convert)
        if isinstance(item, Mapping):  # one that pytree does not know, such as a tokenizer's output
            item = copy.copy(item)
            item.update(tree_map(move, dict(item)))
        elif isinstance(item, Tensor):
            if id(item) not in converted:
                converted[id(item)] = convert(item.detach()).requires_grad_(item.requires_grad)
            return converted[id(item)]
        return item

    move(getattr(built.model, "__self__", built.model))
    return Built(built.model, *tree_map(move, (built.args, built.kwargs)))


def record_pass(
    built: Built, target: Target, recording: Recording, backward: bool, cotangent: str
) -> None:
    """An error in the model propagates, and leaves a trace that ends at the failing op."""
    inputs = [*named_tensors("args", built.args), *named_tensors("kwargs", built.kwargs)]
    with target.settings(), recording:
        recorder = recorder_of(recording)
        recorder.note("environment", {"target": str(target)})
        recorder.label(inputs)
        recorder.expects_graphs = target.backend is not None
        with target.autocast():
            output = built()
        recorder.add_results("output", "", output, thread=0)
        if not backward:
            return
        if (loss := own_loss(output)) is not None:
            loss.backward()
            return
        tensors = _differentiable(output)
        # A compiled backward pass that keeps its graph is generated differently.
        probes = cotangent == "ones" and not recorder.graph_calls
        weighted_sum(tensors, cotangent).backward(retain_graph=probes)
        if probes and _gradient_vanishes(built, tensors):
            text = (
                "The sum of the outputs has a gradient of zero, as after a softmax, so the "
                "backward pass carries only noise. Test it with --cotangent random."
            )
            recorder.note("remark", {"text": text})


def loss_of(output: Any) -> Tensor:
    """What `--backward` differentiates."""
    loss = own_loss(output)
    return weighted_sum(_differentiable(output), "ones") if loss is None else loss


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
    if cotangent == "random":  # not from torch, whose stream must stay the program's own
        noise = np.random.RandomState(0)
        weights = (np.asarray(noise.standard_normal(term.shape), np.float32) for term in terms)
        terms = [
            term * torch.from_numpy(w).to(term.device)
            for term, w in zip(terms, weights, strict=True)
        ]
    first, *rest = (term.sum() for term in terms)
    return sum(rest, first)


def _gradient_vanishes(built: Built, outputs: list[Tensor]) -> bool:
    """Whether most gradients are negligible beside those that a random cotangent gives."""
    model = getattr(built.model, "__self__", built.model)
    candidates = [
        *tree_leaves((built.args, built.kwargs)),
        *(model.parameters() if isinstance(model, nn.Module) else ()),
    ]
    leaves = [t for t in candidates if isinstance(t, Tensor) and t.grad is not None]
    # Reentrant checkpoints and sparse gradients refuse this probe, which is only for a hint.
    with _disable_current_modes(), contextlib.suppress(RuntimeError):
        usual = torch.autograd.grad(weighted_sum(outputs, "random"), leaves, allow_unused=True)
        rounding = max(1e-4, 4 * max(unit(tensor.dtype) for tensor in (*outputs, *leaves)))
        tiny = [
            bool(leaf.grad.abs().max() < rounding * gradient.abs().max())
            for leaf, gradient in zip(leaves, usual, strict=True)
            if gradient is not None and leaf.grad is not None and gradient.numel()
        ]
        return sum(tiny) > len(tiny) / 2
    return False
