"""Runs a graph before and after a pass into one trace: the first is the twin of the second."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from opdiff._capture.compiled.graphs import Graph
from opdiff._capture.compiled.origins import run_graph
from opdiff._capture.compiled.rewrites import NodePair, Rewrite, by_path
from opdiff._capture.compiled.scopes import CallRecords, tensors_in
from opdiff._capture.compiled.state import Copies, RandomState, without_effect
from opdiff._capture.mode import active_mode, muted
from opdiff._capture.recording import Recording
from opdiff._errors import OpdiffError
from opdiff._run.loading import describe_error

_READS = ("item", "_local_scalar_dense.default", "item.default")
_STATE = "self."
_PLAIN = (str, bytes, int, float, complex, torch.dtype, torch.device, type(None))


@dataclass(slots=True)
class Recorded:
    """The last record of the trace holds a pair of tensors for each result, then for each node."""

    results: list[str] = field(default_factory=list)
    nodes: list[NodePair] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    draws_differently: bool = False


class _Keeping(fx.Interpreter):
    """Keeps each node's first tensor as it was made, whatever later nodes write to it."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[fx.Node, Tensor] = {}
        self._read_from: dict[int, tuple[float, Tensor]] = {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op != "output" and (tensors := tensors_in(result)):
            self.kept[n] = tensors[0].detach().clone()
        if type(result) is float and str(n.target).endswith(_READS):
            self._read_from[id(result)] = result, self.env[n.all_input_nodes[0]].detach().clone()
        return result

    def results(self, arguments: Any) -> dict[str, Any]:
        """The outputs, and whatever else the graph may have written to."""
        outputs = by_path(run_graph(self.run, arguments))
        # A float is judged as the tensor that it was read from, whose rounding is known.
        read = {
            k: self._read_from[id(v)][1] for k, v in outputs.items() if id(v) in self._read_from
        }
        outputs |= {path: tensor.reshape(()) for path, tensor in read.items()}
        inputs = {k: v for k, v in by_path(arguments).items() if isinstance(v, Tensor)}
        return (
            {f"output{path}": item for path, item in outputs.items()}
            | {f"args{path}": item for path, item in inputs.items()}
            | _state(self.module)
        )


def _state(module: torch.nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {f"{_STATE}{name}": tensor.detach() for name, tensor in named}


@contextlib.contextmanager
def _blaming(graph: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OpdiffError(f"{graph} raised {describe_error(error)}") from None


def record_both(rewrite: Rewrite, arguments: tuple[Any, ...], name: str, path: Path) -> Recorded:
    before, after = _Keeping(rewrite.before), _Keeping(rewrite.after)
    graph = Graph(rewrite.before, lambda module, _: module, name)
    tensors = tensors_in([arguments, graph.state])
    devices = graph.devices | {tensor.device for tensor in tensors}
    initial = Copies()([_state(module) for module in (rewrite.before, rewrite.after)])
    first, second, start = Copies()(arguments), Copies()(arguments), RandomState(devices)
    with Recording(path, overwrite=False):
        mode = active_mode()
        assert mode is not None
        with muted():
            records = CallRecords(mode, graph)
            records.begin(tensors_in(first))
            with without_effect(devices), _blaming("Before the pass, the graph"):
                with records.twin(is_forward=True):
                    wanted = before.results(first)
                drawn = RandomState(devices)
            with without_effect(devices), _blaming("After the pass, the graph"):
                got = after.results(second)
                recorded = Recorded(
                    draws_differently=not (drawn.is_current() or start.is_current())
                )
            _drop_constants(wanted, got, initial)
            pairs = _paired_results(wanted, got, recorded)
            for old, new in rewrite.pairs():
                if old in before.kept and new in after.kept:
                    recorded.nodes.append((old, new))
                    pairs.append((before.kept[old], after.kept[new]))
            records.end([a for a, _ in pairs], [b for _, b in pairs], [], same_stream=True)
    return recorded


def _drop_constants(wanted: dict[str, Any], got: dict[str, Any], initial: list[Any]) -> None:
    """A pass may fold a weight away or change it, as long as the graph never writes to it."""
    written = set()
    for results, state in zip((wanted, got), initial, strict=True):
        for name, was in state.items():
            if not torch.allclose(results[name], was, 0, 0, equal_nan=True):
                written.add(name)
    for results in (wanted, got):
        for name in [n for n in results if n.startswith(_STATE) and n not in written]:
            del results[name]


def _paired_results(
    wanted: dict[str, Any], got: dict[str, Any], recorded: Recorded
) -> list[tuple[Tensor, Tensor]]:
    pairs = []
    for name in wanted | got:
        if name not in wanted or name not in got:
            recorded.mismatches.append(f"{name} exists only {'after' if name in got else 'before'}")
            continue
        both = wanted[name], got[name]
        kinds = [isinstance(item, Tensor) for item in both]
        if not all(kinds) and all(map(_is_one_number, both)):
            if any(kinds):
                change = " to ".join(type(item).__name__ for item in both)
                recorded.notes.append(f"{name} changes from {change}, and is compared by value")
            numbers = [item.item() if isinstance(item, Tensor) else item for item in both]
            dtype = torch.int64 if all(isinstance(n, int) for n in numbers) else torch.float32
            if dtype == torch.int64:  # a seed may use all 64 bits
                numbers = [(number + 2**63) % 2**64 - 2**63 for number in numbers]
            both = tuple(torch.tensor(number, dtype=dtype, device="cpu") for number in numbers)  # type: ignore[assignment]
        elif not all(kinds):
            if not (any(kinds) or all(isinstance(item, _PLAIN) for item in both)):
                recorded.skipped.append(f"result: a {type(both[0]).__name__}")
            elif any(kinds) or both[0] != both[1]:
                shown = ("a tensor" if isinstance(x, Tensor) else repr(x) for x in both)
                recorded.mismatches.append(f"{name} changes from {' to '.join(shown)}")
            continue
        recorded.results.append(name)
        pairs.append(both)
    return pairs


def _is_one_number(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.numel() == 1 and not item.is_complex()
    return isinstance(item, int | float)
