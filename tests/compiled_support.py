"""Shared by the tests of compiled code."""

import torch
from support import trace_of
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import opdiff

aten = torch.ops.aten


def against_eager(program, backend="aot_eager", *, tolerance=None, **options):
    """`program` is given a function that compiles, on one side, and on the other does nothing."""
    torch.compiler.reset()
    eager = trace_of(program, lambda function: function)
    compiled = trace_of(program, lambda f: torch.compile(f, backend=backend, **options))
    return opdiff.compare(eager, compiled, **(tolerance or {}))


def editing(edit):
    """A backend that lets `edit` change each aten graph, forward and backward, then runs it."""

    def compiler(module, _examples):
        edit(module.graph)
        module.recompile()
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=compiler)


def scale_after(graph, node, factor):
    with graph.inserting_after(node):
        scaled = graph.call_function(aten.mul.Tensor, (node, factor))
    scaled.meta = dict(node.meta)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)


def scaling(op, factor):
    def edit(graph):
        for node in graph.find_nodes(op="call_function", target=op):
            scale_after(graph, node, factor)

    return editing(edit)


def fused(finding, key="fused_ops"):
    return [op["op"] for op in finding.details[key]]
