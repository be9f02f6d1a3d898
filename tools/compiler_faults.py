"""Faults planted in Inductor itself. Each makes one aten op's result too large, until it exits."""

import contextlib
from unittest import mock

import torch
from torch._inductor import config, decomposition, lowering

from opdiff._quiet import no_warnings


@contextlib.contextmanager
def in_a_lowering(op, factor):
    right = lowering.lowerings[op]

    def wrong(*args, **kwargs):
        return lowering.mul(right(*args, **kwargs), factor)

    with mock.patch.dict(lowering.lowerings, {op: wrong}):
        yield


@contextlib.contextmanager
def in_a_decomposition(op, factor):
    right = decomposition.decompositions[op]

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    with mock.patch.dict(decomposition.decompositions, {op: wrong}):
        decomposition.fast_random_decomps.cache_clear()
        try:
            yield
        finally:
            decomposition.fast_random_decomps.cache_clear()


@contextlib.contextmanager
def in_a_pass(op, factor):
    def rescale(graph):
        for node in graph.find_nodes(op="call_function", target=op):
            with graph.inserting_after(node):
                scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, factor))
            scaled.meta = dict(node.meta)
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    with config.patch(post_grad_custom_post_pass=rescale), no_warnings():
        yield


STAGES = {
    "code generation": in_a_lowering,
    "decomposition": in_a_decomposition,
    "pass": in_a_pass,
}
_planted = contextlib.ExitStack()


def plant(stage, name, factor):
    """For the rest of this process. `name` is an aten overload, such as `tanh.default`."""
    packet, overload = name.split(".")
    _planted.enter_context(
        STAGES[stage](getattr(getattr(torch.ops.aten, packet), overload), factor)
    )
