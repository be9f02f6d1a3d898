"""Plants faults in CPU kernels, beneath the recorder. For the tests and the benchmarks."""

import contextlib
import itertools

import torch
from torch.utils._pytree import tree_leaves

from opdiff._quiet import no_warnings


def scaled(by):
    return lambda out: out.mul_(1 + by)


def shifted(by):
    """Adds `by` times the tensor's root mean square to every element."""
    return lambda out: out.add_(by * float(out.double().square().mean().sqrt()))


def noisy(by, seed=0):
    """Adds noise whose L2 norm is `by` times the tensor's."""

    def spoil(out):
        noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).double()
        out.copy_(out.double() + noise * (by * out.double().norm() / noise.norm()))

    return spoil


def one_element(by=0.25, at=1 / 3):
    """Moves one element by a share of the tensor's largest."""

    def spoil(out):
        index = torch.unravel_index(torch.tensor(int(out.numel() * at)), out.shape)
        out[index] += by * out.abs().max()

    return spoil


def swapped_rows(first=0, second=-1):
    def spoil(out):
        dim = max(range(out.dim() - 1), key=out.size, default=0)
        rows = out.movedim(dim, 0)
        rows[[first, second]] = rows[[second, first]]

    return spoil


@contextlib.contextmanager
def planted(name, spoil, *, call=None, when=None):
    """Spoil the first output of `aten::name`: in one call, counted from 0, or else in all.

    `when` takes the op's arguments, and says whether the call counts.
    """
    (key, real), calls = place_for(name), itertools.count()

    def faulty(keys, *args, **kwargs):
        result = real(keys, *args, **kwargs)
        if (when is None or when(*args, **kwargs)) and call in (None, next(calls)):
            spoil(next(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)))
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with no_warnings():  # about overriding a kernel
            library.impl(name, faulty, key, with_keyset=True)
        yield


def place_for(name):
    """A dispatch key beneath the recorder's, and how to call the real kernel from there."""
    if hasattr(torch.library, "get_kernel"):
        return "CPU", torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    beneath = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # which a factory's keys lack

    def real(keys, *args, **kwargs):
        if str(kwargs.get("device")) == "meta":
            return op.redispatch(
                torch._C.DispatchKeySet(torch._C.DispatchKey.Meta), *args, **kwargs
            )
        return op.redispatch(keys & beneath | cpu, *args, **kwargs)

    return "BackendSelect", real
