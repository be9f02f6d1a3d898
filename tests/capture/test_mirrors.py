"""Tensors of a device that has no storage. `tests/test_torchax.py` has a real one."""

import torch
from support import assert_match, blamed, trace_of
from torch.utils._pytree import tree_map_only

import opdiff


class Remote(torch.Tensor):
    """With `copies`, each result has memory of its own, as on a backend with immutable arrays."""

    device = "remote"

    def __new__(cls, array, copies):
        self = cls._make_wrapper_subclass(cls, array.shape, dtype=array.dtype, device="meta")
        self.array, self.copies = array, copies
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first = args[0]
        result = func(*tree_map_only(cls, lambda t: t.array, args), **(kwargs or {}))
        if func._schema.is_mutable:
            return first
        if func is torch.ops.aten._to_copy.default:
            return result
        return cls(result.clone() if first.copies else result, first.copies)


def program(x):
    x.t().add_(1.0)
    return x.tanh()


def against_cpu(copies):
    x = torch.randn(3, 4)
    return opdiff.compare(trace_of(program, x.clone()), trace_of(program, Remote(x, copies)))


def test_its_values_are_recorded():
    report = against_cpu(copies=False)
    assert_match(report)
    assert report.to_dict()["coverage"]["compared"] == 2


def test_a_write_that_never_reaches_the_base_is_blamed():
    assert blamed(against_cpu(copies=True)) == ("aten.add_", "kernel")
