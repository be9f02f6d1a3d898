"""Puts every collective's arguments in one form, by which the ranks' records find each other."""

import atexit
import math
import traceback
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from opdiff._ops.collectives import Collective

_PEER_ARGUMENTS = ("root_rank", "src", "dst")
# Kept until the next recording. If DDP's reducer is a gloo group's last owner, it holds the GIL
# while it waits for workers that may need it. A group's Python object lets go of the GIL first.
_groups_kept_alive: set[Any] = set()
atexit.register(_groups_kept_alive.clear)  # while the workers can still run Python


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(item) if isinstance(leaf, torch.Tensor)]


def work_in(result: Any) -> Any:
    """What a c10d op returned to wait on. A backend that ran it in stream order returns none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def _group(arguments: dict[str, Any]) -> Any:
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, torch.ScriptObject):
        return dist.ProcessGroup.unbox(group)
    if isinstance(group, str):
        return torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group


def _reduce_op(given: Any) -> str:
    if isinstance(given, str):
        return given.lower()
    if hasattr(given, "op"):
        return str(dist.ReduceOp.RedOpType(given.op()).name).lower()
    # torch 2.7 hides it from the dispatcher's side. DDP's reducer, which runs in backward, sums.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
            asked = frame.f_locals.get("op")
            return str(getattr(getattr(asked, "op", asked), "name", "unknown")).lower()
    return "sum" if torch._C._current_graph_task_id() != -1 else "unknown"


def _pieces(arguments: dict[str, Any], sent: list[torch.Tensor], peers: int) -> list[int]:
    """How many elements an all-to-all sends to each member."""
    if "input_split_sizes" not in arguments:
        return [tensor.numel() for tensor in sent]
    row = math.prod(sent[0].shape[1:])
    splits = [int(rows) * row for rows in arguments["input_split_sizes"]]
    return splits or [sent[0].numel() // peers] * peers


class Describer:
    """Every member issues a group's collectives in one order, so counting them names them."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        _groups_kept_alive.clear()

    def describe(self, collective: Collective, arguments: dict[str, Any]) -> dict[str, Any]:
        group, pattern = _group(arguments), collective.pattern
        _groups_kept_alive.add(group)
        sent, filled = (tensors_in(arguments.get(n)) for n in (collective.sends, collective.fills))
        peer = next((arguments[name] for name in _PEER_ARGUMENTS if name in arguments), None)
        try:
            exchange = {"group": group.group_name, "ranks": dist.get_process_group_ranks(group)}
        except (KeyError, ValueError, RuntimeError):  # made by hand, and never registered
            exchange = {"group": "", "ranks": []}
        exchange["member"] = group.rank()
        if pattern == "broadcast" and peer != group.rank():
            sent = []
        if pattern == "all_to_all":
            exchange["pieces"] = _pieces(arguments, sent, group.size())
        described: dict[str, Any] = {"input": sent, "out": filled}
        if "reduce_op" in arguments:
            described["reduce_op"] = _reduce_op(arguments["reduce_op"])
        if pattern in ("send", "recv"):
            exchange["tag"] = arguments["tag"]
        if peer is not None:
            described["peer"] = peer
        if peer is not None or pattern != "recv":
            exchange["number"] = self._next(exchange, pattern, peer)
        return described | {"exchange": exchange}

    def count_receipt(self, described: dict[str, Any], source: int) -> None:
        """A receive from any source has taken one of that member's sends."""
        self._next(described["exchange"], "recv", source)

    def _next(self, exchange: dict[str, Any], pattern: str, peer: int | None) -> int:
        channel = (pattern, peer, exchange["tag"]) if "tag" in exchange else None
        self._counts[key := (exchange["group"], channel)] += 1
        return self._counts[key] - 1
