"""What each collective does, and which of its arguments it sends and fills."""

from typing import Literal, NamedTuple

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
