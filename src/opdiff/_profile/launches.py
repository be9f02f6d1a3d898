"""Finds the kernels among a profiler's events, each once."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from decimal import Decimal
from typing import Any

import torch

from opdiff._profile import compiled, profiler
from opdiff._profile.results import Launch

ChromeEvent = dict[str, Any]
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_COMPOSITE = "CompositeImplicitAutograd"


def on_host(
    events: Iterable[profiler.Event], generated: Set[str], is_compiled: bool = False
) -> Iterator[Launch]:
    """The dispatcher's leaves. `linear` only calls `addmm`, but what `addmm` calls is its own."""
    for event in filter(profiler.is_op, events):
        if event.name in generated or _has_kernel(event.name, event.overload_name):
            yield Launch(event.name, event.duration_time_ns / 1e9, is_compiled)
        else:
            yield from on_host(
                event.children, generated, is_compiled or compiled.is_graph(event.name)
            )


def _find_op(name: str, overload: str) -> Any:
    namespace, colons, rest = name.partition("::")
    if not (colons and namespace.isidentifier() and rest.isidentifier()):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), rest, None), overload or "default", None)


@functools.cache
def _has_kernel(name: str, overload: str) -> bool:
    if (op := _find_op(name, overload)) is None or op.namespace == "profiler":
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CPU") or not has(_COMPOSITE)


@functools.cache
def is_view(name: str) -> bool:
    """Whether an op only describes memory anew, in place or not."""
    namespace, _, rest = name.partition("::")
    packet = getattr(torch.ops.aten, rest, None) if namespace == "aten" else None
    ops = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(op.is_view or torch.Tag.inplace_view in op.tags for op in ops)


def on_gpu(events: list[ChromeEvent]) -> Iterator[Launch]:
    """Kineto gives a kernel, and the host's call that launched it, one correlation number."""
    graphs = _Graphs(events)
    calls = {
        event["args"]["correlation"]: event
        for event in events
        if str(event.get("cat")).endswith(("_runtime", "_driver"))
        and "correlation" in event.get("args", ())
    }
    for event in events:
        if event.get("cat") in _DEVICE_WORK:
            yield _launch(event, graphs.hold(calls.get(event.get("args", {}).get("correlation"))))


def on_npu(events: list[ChromeEvent]) -> Iterator[Launch]:
    """torch_npu draws an arrow from each op to the start of each of its kernels."""
    graphs = _Graphs(events)
    spans = {_point(event): event for event in events if event.get("ph") == "X"}
    arrows = [event for event in events if event.get("name") == "torch_to_npu"]
    # An arrow's id is only its kernel's time, which two streams may share. Its ends are adjacent.
    ops = {_point(end): start for start, end in zip(arrows[::2], arrows[1::2], strict=False)}
    # Without an op, as in a captured graph, there is still the runtime's own arrow.
    heads = (event for event in events if event.get("cat") == "HostToDevice" and event["ph"] == "f")
    for point in dict.fromkeys([*ops, *map(_point, heads)]):
        if point in spans:
            yield _launch(spans[point], graphs.hold(ops.get(point)))


def _launch(event: ChromeEvent, is_compiled: bool) -> Launch:
    return Launch(str(event["name"]), float(event["dur"]) / 1e6, is_compiled)


def _point(event: ChromeEvent) -> tuple[Any, Any, Decimal]:
    """Microseconds since 1970 come as text, since a float would lose their fraction."""
    return event.get("pid"), event.get("tid"), Decimal(str(event["ts"]))


class _Graphs:
    """When each of the host's threads was inside a compiled graph."""

    def __init__(self, events: list[ChromeEvent]) -> None:
        self._spans: dict[Any, list[tuple[Decimal, Decimal]]] = defaultdict(list)
        for event in events:
            if event.get("ph") == "X" and compiled.is_graph(str(event.get("name"))):
                process, thread, start = _point(event)
                self._spans[process, thread].append((start, start + Decimal(str(event["dur"]))))

    def hold(self, call: ChromeEvent | None) -> bool:
        if call is None:
            return False
        process, thread, moment = _point(call)
        return any(start <= moment <= end for start, end in self._spans[process, thread])
