"""The checks. Each returns a remark, or raises `Failed` or `Unsupported`."""

import contextlib
import importlib.util
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opdiff._capture.kernels import run_kernel
from opdiff._capture.quiet import QuietMode, pushed
from opdiff._capture.recording import record
from opdiff._devices.backend import builds_graphs
from opdiff._devices.targets import Target
from opdiff._doctor.model import build, train
from opdiff._report import Report, compare
from opdiff._trace import Trace
from opdiff._trace.sketches import can_sketch

CPU = Target("cpu", ())
_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph", "xpu": "XPUGraph"}


class Failed(Exception):
    """Holds what was seen instead."""


class Unsupported(Exception):
    """Holds why the check does not apply."""


class _WrongTanh(QuietMode):
    """Entered before a recording, it lies beneath the recorder, as a kernel does."""

    def __init__(self, factor: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._factor = factor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = run_kernel(func, args, kwargs or {})
        return result * self._factor if func is torch.ops.aten.tanh.default else result


class Checks:
    def __init__(self, target: Target, folder: Path) -> None:
        self._backend, self._target, self._device = (
            target.backend,
            target.uncompiled,
            target.device(),
        )
        self._paths = (folder / f"{os.getpid()}-{number}.h5" for number in itertools.count())
        self._is_narrow = bool({target.dtype, target.autocast_dtype} & {torch.half, torch.bfloat16})

    def by_title(self) -> dict[str, Callable[[], str]]:
        return {
            "The model runs without opdiff": self._runs,
            "Recording changes no result": self._changes_nothing,
            "Training matches the CPU": lambda: _matched(self._against_the_cpu()),
            "A planted fault is named": lambda: self._planted("full"),
            "Sketches match the CPU": self._sketches,
            "Sketches show a planted fault": lambda: self._planted("sketch"),
            "Dropout matches under --sync-rng": self._dropout,
            "A side stream is recorded": self._side_stream,
            "A graph can be captured": self._graph_capture,
            "A wrong Triton kernel is named": self._triton,
            "Compiled code matches eager": lambda: self._compiled("default"),
            "So it does with device graphs": lambda: self._compiled("reduce-overhead"),
        }

    def environment(self) -> dict[str, Any]:
        with Trace(self._trace(lambda: torch.ones(1).to(self._device) + 1)) as trace:
            return trace.environment

    def _trace(self, program: Callable[[], object], **options: Any) -> Path:
        with record(path := next(self._paths), **options):
            program()
        return path

    def _training(self, target: Target, dropout: float = 0.0, **options: Any) -> Path:
        built = build(target, dropout)
        return self._trace(lambda: train(built, target), **options)

    def _against_the_cpu(self, **options: Any) -> Report:
        return compare(self._training(CPU, **options), self._training(self._target, **options))

    def _runs(self) -> str:
        train(build(self._target), self._target).cpu()
        return ""

    def _changes_nothing(self) -> str:
        def output(is_recorded: bool) -> torch.Tensor:
            built = build(self._target)
            with record(next(self._paths)) if is_recorded else contextlib.nullcontext():
                return train(built, self._target).detach().cpu().double()

        plain, recorded = output(False), output(True)
        if recorded.equal(plain):
            return ""
        apart = float((recorded - plain).norm() / plain.norm())
        why = "nothing is fused" if builds_graphs(self._device) else ""
        why = why or ("two plain runs differ too" if not output(False).equal(plain) else "")
        if not (why and apart < (0.05 if self._is_narrow else 1e-4)):
            raise Failed(f"The outputs are {apart:.1g} apart.")
        return f"but for {apart:.1g} of rounding: {why}"

    def _planted(self, level: str) -> str:
        by, reference = 0.25 if self._is_narrow else 0.01, self._training(self._target, level=level)
        with pushed(_WrongTanh(1 + by)):
            candidate = self._training(self._target, level=level)
        report = compare(reference, candidate)
        found = next(
            (f for f in report.findings if (f.op, f.module) == ("aten.tanh", "gate")), None
        )
        if found is None or (
            level == "full" and (found.cause, found.side) != ("kernel", "candidate")
        ):
            raise Failed(f"aten.tanh in gate was {by:.0%} off, but the report says:\n{report}")
        return f"{by:.0%} in aten.tanh"

    def _sketches(self) -> str:
        remark = _matched(self._against_the_cpu(level="sketch"))
        device = self._device
        is_there = device.type == "cpu" or (not builds_graphs(device) and can_sketch(device))
        return remark if is_there else f"{remark}, each copied to the host"

    def _dropout(self) -> str:
        return _matched(self._against_the_cpu(dropout=0.1, sync_rng=True))

    def _module(self, *needed: str) -> Any:
        module = getattr(torch, self._device.type, None)
        if self._device.type == "cpu" or not all(hasattr(module, name) for name in needed):
            raise Unsupported("the device has none")
        return module

    def _side_stream(self) -> str:
        module = self._module("Stream", "stream")
        with module.stream(module.Stream()):
            candidate = self._training(self._target)
        return _matched(compare(self._training(CPU), candidate))

    def _graph_capture(self) -> str:
        kind = _GRAPHS.get(self._device.type, "Graph")
        module, x = self._module(kind, "graph"), torch.ones(8).to(self._device)
        graph = getattr(module, kind)()
        with record(next(self._paths)):
            with module.graph(graph):
                doubled = x * 2
            graph.replay()
            if doubled.sum().item() != 16:
                raise Failed("The captured graph computes something else.")
        return ""

    def _triton(self) -> str:
        if not importlib.util.find_spec("triton"):
            raise Unsupported("Triton is not installed")
        x = torch.randn(4, 32)
        try:
            from opdiff._doctor.kernel import scaled

            scaled(there := x.to(self._device), 2.0)
        except Exception:  # it has no driver or no compiler for this device
            raise Unsupported("Triton does not run here") from None
        reference = self._trace(lambda: (x * 2).tanh())
        _matched(compare(reference, self._trace(lambda: scaled(there, 2.0).tanh())))
        report = compare(reference, self._trace(lambda: scaled(there, 2.02).tanh()))
        if not (report.culprit and report.culprit.op == "triton.scale"):
            raise Failed(f"triton.scale was 1% off, but the report says:\n{report}")
        return ""

    def _compiled(self, mode: str) -> str:
        if self._backend is None:
            raise Unsupported("add +inductor to the target")
        if mode != "default":
            self._module(_GRAPHS.get(self._device.type, "Graph"))
        torch.compiler.reset()
        eager, built = build(self._target), build(self._target)
        options: Any = {"mode": mode} if self._backend == "inductor" else {}
        built = built._replace(
            compiled=torch.compile(built.model, backend=self._backend, **options)
        )
        reference = self._trace(lambda: train(eager, self._target, 3))
        return _matched(compare(reference, self._trace(lambda: train(built, self._target, 3))))


def _matched(report: Report) -> str:
    if report.verdict != "match":
        report.traces.clear()  # they are about to be deleted
        raise Failed(str(report))
    return f"{report.coverage.compared} ops"
