"""Builds a model with the user's function, moves it to a target, and records one pass."""

import copy
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map

from opdiff._capture.naming import named_tensors
from opdiff._capture.recording import Recording, recorder_of
from opdiff._devices.targets import Target, parse_target
from opdiff._errors import OpdiffError
from opdiff._run.cotangents import Backward, loss_of, own_loss, sum_is_blind
from opdiff._run.loading import describe_error
from opdiff._run.rehearsal import rehearsed
from opdiff._trace.schema import COTANGENT


class Built(NamedTuple):
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: Callable[..., Any] | None = None

    def __call__(self) -> Any:
        return (self.model if self.compiled is None else self.compiled)(*self.args, **self.kwargs)


def seed_everything() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def build_for(build: Callable[[], Any], target: Target) -> Built:
    return placed(built_by(build), target)


def built_by(build: Callable[[], Any]) -> Built:
    name = getattr(build, "__name__", "The function")
    seed_everything()
    try:
        returned = build()
    except (Exception, SystemExit) as error:
        raise OpdiffError(f"{name}() raised {describe_error(error)}") from None
    return _unpack(returned, name)


def placed(built: Built, target: Target) -> Built:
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


def plan_backward(built: Built, cotangent: str | None) -> Backward:
    """Before the model is moved, so that both sides come to the same plan."""
    # A rehearsal would take part in the job's collectives.
    if cotangent == "random" or (distributed.is_available() and distributed.is_initialized()):
        return Backward(cotangent or "ones")

    def is_blind() -> bool:
        target = parse_target("cpu+fp32" if _has_16_bit_weights(built) else "cpu")
        return sum_is_blind(moved(built, target, target.device())())

    return Backward.chosen(cotangent, rehearsed(is_blind))


def _has_16_bit_weights(built: Built) -> bool:
    model = getattr(built.model, "__self__", built.model)
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)


def record_pass(
    built: Built, target: Target, recording: Recording, backward: Backward | None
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
        if own_loss(output) is None:
            recorder.note("environment", {COTANGENT: backward.cotangent})
            if backward.remark:
                recorder.note("remark", {"text": backward.remark})
        loss_of(output, backward.cotangent).backward()
