"""Gives the toy device every op, and counts what leaves it. Import it only in a subprocess."""

import functools

import device
import torch
from torch.utils._pytree import tree_map_only

copied = []  # bytes, for each copy to the host
sums = "right"  # or "wrong", or "missing"

# These would otherwise allocate on the device, and then call a form that writes into that.
NAMES = """
    add.Tensor sum sum.dim_IntList cat stack new_zeros abs nan_to_num le.Scalar masked_fill.Scalar
    max isnan isinf bitwise_and.Tensor bitwise_xor.Tensor bitwise_not __rshift__.Scalar
"""


def copy_from(source, target, non_blocking=False):
    copied.append(target.nbytes * target.is_cpu)
    return device.copy_from(source, target)


def on_host(op, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, device.on_host, (args, kwargs))
    if op is torch.ops.aten._local_scalar_dense.default:
        copied.append(args[0].nbytes)
    result = op(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))
    if sums != "right" and op is torch.ops.aten.sum.dim_IntList and result.is_floating_point():
        if sums == "missing":
            raise NotImplementedError(op)
        result *= 1.001
    return tree_map_only(torch.Tensor, device.on_device, result)


library, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
library.fallback(on_host, "PrivateUse1")
overrides.impl("_copy_from", copy_from, "PrivateUse1")
for packet, _, overload in (name.partition(".") for name in NAMES.split()):
    kernel = getattr(getattr(torch.ops.aten, packet), overload or "default")
    overrides.impl(kernel, functools.partial(on_host, kernel), "PrivateUse1")
