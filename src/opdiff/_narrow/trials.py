"""Compiles one piece, records it from fresh inputs, and judges it as any compiled graph is."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from opdiff._capture.compiled.graphs import Backend
from opdiff._capture.compiled.pieces import Piece, tapping
from opdiff._capture.compiled.scopes import tensors_in
from opdiff._capture.compiled.state import without_effect
from opdiff._capture.mode import muted
from opdiff._capture.recording import Recording
from opdiff._findings import Finding
from opdiff._judge.compiled.judge import CompiledJudge
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.ledger import Ledger
from opdiff._judge.metrics import Tolerance
from opdiff._judge.replay import plain_torch
from opdiff._ops import traits
from opdiff._ops.graphs import OpKey, keys_of
from opdiff._trace import Trace
from opdiff._trace.model import GRAPH_BUFFER, GRAPH_OUTPUTS


@dataclass(frozen=True, slots=True)
class Symptom:
    """What the whole graph showed, and a piece must show too."""

    in_backward: bool
    is_removed_cast: bool


@dataclass(frozen=True, slots=True)
class Failure:
    """`results` are the compiled piece's outputs, and then its inputs as it left them."""

    piece: Piece
    finding: Finding
    culprit: OpKey
    ops: list[OpKey]
    results: list[Tensor]
    dispatched: frozenset[str]  # by the compiled code, where it still calls aten ops


def cotangent(like: Tensor, place: int) -> Tensor:
    generator = torch.Generator().manual_seed(place)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.device, like.dtype)


def attempt(piece: Piece, backend: Backend, symptom: Symptom) -> Failure | None:
    """Raises whatever compiling or running the piece does."""
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        path, inputs = Path(folder, "piece.h5"), piece.fresh_inputs()
        devices = {tensor.device for tensor in tensors_in(inputs)}
        with warnings.catch_warnings(action="ignore"), tapping(), without_effect(devices):
            compiled = piece.compile(backend)
            with Recording(path, overwrite=False):
                outputs = tensors_in(compiled(*inputs))
                if symptom.in_backward:
                    _differentiate([*outputs, *(t for t in tensors_in(inputs) if t._version)])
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
                list(keys.values()),
                [tensor.detach() for tensor in (*outputs, *tensors_in(inputs))],
                frozenset(
                    traits.functional_name(str(op.arguments["kernel"]))
                    for op in trace
                    if op.name == GRAPH_BUFFER
                ),
            )


def _differentiate(results: list[Tensor]) -> None:
    ends = [tensor for tensor in results if tensor.grad_fn is not None]
    with muted():
        cotangents = [cotangent(end, place) for place, end in enumerate(ends)]
    if ends:
        with torch.autocast(ends[0].device.type, enabled=False):
            torch.autograd.backward(ends, cotangents)


def _first_finding(trace: Trace, symptom: Symptom) -> Finding | None:
    ledger = Ledger()
    judge = CompiledJudge(Dataflow("candidate", trace), ledger, Tolerance())
    for op in trace:
        if op.name == GRAPH_OUTPUTS:
            judge.judge(op)
    # Cut out of a 16-bit model, any cast would look as if its rounding were wanted.
    return next(
        (
            finding
            for finding in ledger.findings()
            if finding.cause == "compiler"
            and ("removed_cast" in finding.details) == symptom.is_removed_cast
        ),
        None,
    )
