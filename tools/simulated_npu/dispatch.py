"""Turns functions of host tensors into the device's kernels and autograd nodes."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from simulated_npu import memory, settings

ATEN = torch.library.Library("aten", "IMPL")
NPU = torch.library.Library("npu", "DEF")
_LIBRARIES = {"aten": ATEN, "npu": NPU, "atb": torch.library.Library("atb", "DEF")}


def _library(op):
    return _LIBRARIES[op.namespace]


def define(schema, namespace="npu"):
    _LIBRARIES[namespace].define(" ".join(schema.split()))
    name, _, overload = schema.partition("(")[0].partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def by_name(op, args, kwargs):
    """The dispatcher leaves out trailing arguments that have their defaults."""
    arguments = op._schema.arguments
    named = {a.name: a.default_value for a in arguments}
    return named | dict(zip(named, args, strict=False)) | kwargs


@contextlib.contextmanager
def _own_random_stream():
    outer = torch.get_rng_state()
    torch.set_rng_state(settings.GENERATOR.get_state())
    try:
        yield
    finally:
        settings.GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _on_host(item):
    if isinstance(item, torch.device) and item.type == memory.DEVICE.type:
        return torch.device("cpu")
    return memory.to_host(item) if memory.is_on_device(item) else item


def _saturate(tensors):
    for tensor in tensors:
        if torch.is_tensor(tensor) and tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.nan_to_num_()


def kernel(op, compute=None, *, on_host=(), draws=False, writes=()):
    """Register `compute`, or else the op's CPU kernel. Outputs listed in `on_host` stay there."""
    draws = draws or torch.Tag.nondeterministic_seeded in op.tags
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    written += writes
    allocates = op.__name__.startswith(("empty", "resize"))

    def run(*args, **kwargs):
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        with _own_random_stream() if draws else contextlib.nullcontext():
            result = (compute or op)(*host_args, **host_kwargs)
        given, used = by_name(op, args, kwargs), by_name(op, host_args, host_kwargs)
        targets = [tree_leaves([named[name] for name in written]) for named in (given, used)]
        changed = [(t, host) for t, host in zip(*targets, strict=True) if memory.is_on_device(t)]
        if not (settings.is_support_inf_nan() or allocates):
            _saturate([*tree_leaves(result), *(host for _, host in changed)])
        for tensor, host in changed:
            memory.write_back(tensor, host)
        known = dict(zip(map(id, tree_leaves(used)), tree_leaves(given), strict=True))
        known |= {id(result[place]): result[place] for place in on_host}
        return tree_map_only(
            torch.Tensor, lambda t: known[id(t)] if id(t) in known else memory.to_device(t), result
        )

    _library(op).impl(op, run, "PrivateUse1")


def differentiable(op, gradients):
    """`gradients(call, outputs, grad)` gives, by argument name, those of the first output."""
    names = [argument.name for argument in op._schema.arguments]

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            named = dict(zip(names, arguments, strict=True))
            with torch._C._AutoDispatchBelowAutograd():
                result = op(**named)
            outputs = result if isinstance(result, tuple) else (result,)
            items = [*arguments, *outputs]
            ctx.save_for_backward(*(i if torch.is_tensor(i) else None for i in items))
            ctx.others = [None if torch.is_tensor(i) else i for i in items]
            ctx.mark_non_differentiable(*filter(torch.is_tensor, outputs[1:]))
            ctx.set_materialize_grads(False)
            return result

        @staticmethod
        def backward(ctx, grad, *_):
            saved = zip(ctx.saved_tensors, ctx.others, strict=True)
            items = [other if tensor is None else tensor for tensor, other in saved]
            call = SimpleNamespace(**dict(zip(names, items, strict=False)))
            found = gradients(call, items[len(names) :], grad)
            needed = zip(names, ctx.needs_input_grad, strict=True)
            return tuple(found.get(name) if is_needed else None for name, is_needed in needed)

    def run(*args, **kwargs):
        return Node.apply(*by_name(op, args, kwargs).values())

    _library(op).impl(op, run, "AutogradPrivateUse1")
