"""What each collective does, and which of its arguments it sends and fills."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opdiff._trace import Op

Pattern = Literal[
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "all_gather",
    "gather",
    "broadcast",
    "scatter",
    "all_to_all",
    "send",
    "recv",
    "barrier",
    "other",
]


class Collective(NamedTuple):
    """`fills` is empty where the result is a new tensor. A coalesced one is several in one call."""

    pattern: Pattern
    sends: str = ""
    fills: str = ""
    is_coalesced: bool = False


_C10D = {
    "allreduce_": Collective("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": Collective("all_reduce", "tensors", "tensors", True),
    "reduce_": Collective("reduce", "tensors", "tensors"),
    "broadcast_": Collective("broadcast", "tensors", "tensors"),
    "allgather_": Collective("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": Collective("all_gather", "input_tensor", "output_tensor"),
    "allgather_coalesced_": Collective("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": Collective("all_gather", "inputs", "outputs", True),
    "reduce_scatter_": Collective("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": Collective("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Collective("reduce_scatter", "inputs", "outputs", True),
    "gather_": Collective("gather", "input_tensors", "output_tensors"),
    "scatter_": Collective("scatter", "input_tensors", "output_tensors"),
    "alltoall_": Collective("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": Collective("all_to_all", "input", "output"),
    "send": Collective("send", "tensors"),
    "recv_": Collective("recv", "", "tensors"),
    "recv_any_source_": Collective("recv", "", "tensors"),
    "barrier": Collective("barrier"),
    "monitored_barrier_": Collective("barrier"),
}
_FUNCTIONAL = {
    "all_reduce": Collective("all_reduce", "input"),
    "all_reduce_": Collective("all_reduce", "input", "input"),
    "all_reduce_coalesced": Collective("all_reduce", "inputs", "", True),
    "all_reduce_coalesced_": Collective("all_reduce", "inputs", "inputs", True),
    "broadcast": Collective("broadcast", "input"),
    "broadcast_": Collective("broadcast", "input", "input"),
    "all_gather_into_tensor": Collective("all_gather", "input"),
    "all_gather_into_tensor_out": Collective("all_gather", "input", "out"),
    "all_gather_into_tensor_coalesced": Collective("all_gather", "inputs", "", True),
    "reduce_scatter_tensor": Collective("reduce_scatter", "input"),
    "reduce_scatter_tensor_out": Collective("reduce_scatter", "input", "out"),
    "reduce_scatter_tensor_coalesced": Collective("reduce_scatter", "inputs", "", True),
    "all_to_all_single": Collective("all_to_all", "input"),
    "isend": Collective("send", "tensor"),
    "irecv": Collective("recv", "", "tensor"),
    "batch_p2p_ops": Collective("other", "tensors", "tensors"),
}
COLLECTIVES: dict[str, Collective] = {
    **{f"c10d.{name}": each for name, each in _C10D.items()},
    **{f"_c10d_functional.{name}": each for name, each in _FUNCTIONAL.items()},
    "_dtensor.shard_dim_alltoall": Collective("other", "input"),
}
WAIT = "_c10d_functional.wait_tensor"
# Their ops only call other ops, which are recorded in their place.
WRAPPING_NAMESPACES = ("fsdp", "c10d_functional", "_c10d_functional_autograd")
NAMESPACES = frozenset({"c10d", "_c10d_functional", "_dtensor", *WRAPPING_NAMESPACES})

REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
# The pure ops that stand for collectives, in a trace that joins those of a job's ranks.
RECEIVED, REDUCED = "opdiff.received", "opdiff.reduced"
Stretch = tuple[int, int, int]  # which of the tensors sent, and a range of its flat elements


def reduced(terms: Sequence[Tensor], reduce_op: str) -> Tensor:
    total = functools.reduce(REDUCTIONS[reduce_op], terms)
    if reduce_op != "avg":
        return total
    return total / len(terms) if total.is_floating_point() else total // len(terms)


def _delivered(
    input: list[Tensor], terms: list[list[Stretch]], recorded: Op, reduce_op: str = "sum", **_: Any
) -> list[Tensor]:
    """Each term has all the outputs' elements. An op that only moves them has one term."""
    shapes = [value.shape for value in recorded.output_values]
    sizes = [value.numel for value in recorded.output_values]
    flat = [tensor.reshape(-1) for tensor in input]
    pieces = [[flat[at][start:stop] for at, start, stop in term] for term in terms]
    if len(terms) > len(flat) or any(sum(map(len, term)) != sum(sizes) for term in pieces):
        raise ValueError("what was sent does not fit what was received")
    total = reduced([torch.cat(term) for term in pieces], reduce_op)
    return [each.view(shape) for each, shape in zip(total.split(sizes), shapes, strict=True)]


FORMULAS = dict.fromkeys((RECEIVED, REDUCED), _delivered)
