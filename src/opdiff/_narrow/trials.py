"""Compiles one piece, records it from fresh inputs, and judges it as any compiled graph is."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from opdiff._blame.compiled.judge import CompiledJudge
from opdiff._blame.ledger import Ledger
from opdiff._capture.compiled.graphs import Backend
from opdiff._capture.compiled.pieces import Piece, tapping
from opdiff._capture.compiled.scopes import tensors_in
from opdiff._capture.compiled.state import without_effect
from opdiff._capture.mode import muted
from opdiff._capture.recording import Recording
from opdiff._check.replay import plain_torch
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Finding
from opdiff._graph.graph import Graph
from opdiff._ops import traits
from opdiff._ops.graphs import OpKey, keys_of
from opdiff._quiet import no_warnings
from opdiff._trace import Trace
from opdiff._trace.model import GRAPH_BUFFER, GRAPH_OUTPUTS


@dataclass(frozen=True, slots=True)
class Symptom:
    """What the whole graph showed, and a piece must show too."""

    in_backward: bool
    kind: Literal["value", "removed_cast", "aliasing"]


def kind_of(finding: Finding) -> Literal["value", "removed_cast", "aliasing"]:
    details = finding.details
    return (
        "removed_cast"
        if "removed_cast" in details
        else "aliasing"
        if "aliasing" in details
        else "value"
    )


@dataclass(frozen=True, slots=True)
class Failure:
    """`results` are those of the compiled piece, as `results_of` gives them."""

    piece: Piece
    finding: Finding
    culprit: OpKey
    results: list[Tensor | None]
    dispatched: frozenset[str]  # by the compiled code, where it still calls aten ops


def _weights(like: Tensor, place: int) -> Tensor:
    generator = torch.Generator().manual_seed(place)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.device, like.dtype)


def attempt(piece: Piece, backend: Backend, symptom: Symptom) -> Failure | None:
    """Raises whatever compiling or running the piece does."""
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        path, inputs = Path(folder, "piece.h5"), piece.fresh_inputs()
        devices = {tensor.device for tensor in tensors_in(inputs)}
        with no_warnings(), tapping(), without_effect(devices):
            compiled = piece.compile(backend)
            with Recording(path, overwrite=False):
                results = results_of(compiled, inputs, symptom)
        with Trace(path) as trace, plain_torch():
            finding = _first_finding(trace, symptom)
            if finding is None:
                return None
            twin = [op for op in trace if op.parent is not None and op.kind != "compiled"]
            keys = keys_of(twin)
            return Failure(
                piece,
                finding,
                keys.get(finding.index, next(reversed(keys.values()))),
                results,
                frozenset(
                    traits.functional_name(str(op.arguments["kernel"]))
                    for op in trace
                    if op.name == GRAPH_BUFFER
                ),
            )


def results_of(
    function: Callable[..., Any], inputs: list[Any], symptom: Symptom
) -> list[Tensor | None]:
    """The outputs, the inputs as they were left, and their gradients. As a reproducer gets them."""
    tensors = tensors_in(inputs)
    with muted():  # before the call, which may write to an input
        edges = [(t.grad_fn, get_gradient_edge(t) if t.requires_grad else None) for t in tensors]
    outputs = tensors_in(function(*inputs))
    written = [t for t, edge in zip(tensors, edges, strict=True) if t.grad_fn is not edge[0]]
    ends = [tensor for tensor in (*outputs, *written) if tensor.grad_fn is not None]
    tracked = {at: edge for at, (_, edge) in enumerate(edges) if edge is not None}
    gradients: dict[int, Tensor | None] = {}
    if symptom.in_backward and ends and tracked:
        with muted():
            weights = [_weights(end, place) for place, end in enumerate(ends)]
        with torch.autocast(ends[0].device.type, enabled=False):
            found = torch.autograd.grad(ends, list(tracked.values()), weights, allow_unused=True)
        gradients = dict(zip(tracked, found, strict=True))
    with muted(), torch.no_grad():
        for place, output in enumerate(outputs if symptom.kind == "aliasing" else ()):
            output[(0,) * output.dim()] = 100 + place
    return [*outputs, *tensors, *map(gradients.get, range(len(tensors)))]


def _first_finding(trace: Trace, symptom: Symptom) -> Finding | None:
    judge = CompiledJudge(Graph("candidate", trace), Ledger(), Tolerance())
    findings = [each for op in trace.named(GRAPH_OUTPUTS) for each in judge.judge(op)]
    if symptom.kind == "aliasing":
        return judge.alias_before(None)
    # Cut out of a 16-bit model, any cast would look as if its rounding were wanted.
    found = (each for each in findings if each.cause == "compiler")
    return next((each for each in found if kind_of(each) == symptom.kind), None)
