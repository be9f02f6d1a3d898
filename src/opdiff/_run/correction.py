"""Corrects the culprit, and nothing before it, while its side is run again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdiff._check.replay import CannotReplay, plain_torch, replay
from opdiff._check.rerun import Rerun
from opdiff._graph.parts import parts_of
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.arguments import encode


@dataclass(frozen=True, slots=True)
class Plan:
    """`ops` maps the index of each op to correct to that of its twin on the other side, if any."""

    cause: str
    trace: Path
    other_trace: Path
    ops: dict[int, int | None]
    argument: str | None = None


def _overwrite(tensor: Tensor, correct: Tensor | None) -> None:
    if correct is not None and correct.shape == tensor.shape:
        with torch.no_grad():
            # Not through the tensor itself, whose version autograd is watching.
            tensor.data.copy_(correct.to(tensor.dtype))


class Corrector:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._trace, self._other = Trace(plan.trace), Trace(plan.other_trace)
        self._wide = Rerun()
        self._outputs: dict[int, Tensor | None] = {}
        self._is_in_step = True

    def before(self, index: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        self._outputs = {}
        while index < len(self._trace) and self._trace[index].kind == "opaque":
            index += 1
        # The correction may itself change what the program does next.
        self._is_in_step &= index < len(self._trace) and self._trace[index].name == name
        if not self._is_in_step:
            return arguments
        op, plan = self._trace[index], self._plan
        twin = None if (twin_index := plan.ops.get(index)) is None else self._other[twin_index]
        tensors: list[Tensor] = []
        encode(arguments, tensors)
        with plain_torch():
            if plan.cause == "precision":
                self._keep_wide(op)
            elif plan.cause == "kernel" and index in plan.ops:
                self._compute_in_float64(op, tensors)
            elif twin and plan.argument:
                return arguments | {plan.argument: twin.arguments[plan.argument]}
            elif twin and plan.cause == "input":
                for tensor, value, correct in zip(
                    tensors, op.input_values, twin.inputs, strict=False
                ):
                    if value.writer is None:
                        _overwrite(tensor, correct)
            elif twin:
                self._outputs = dict(enumerate(twin.outputs))
        return arguments

    def after(self, outputs: list[Tensor]) -> None:
        for position, correct in self._outputs.items():
            if position < len(outputs):
                _overwrite(outputs[position], correct)

    def _compute_in_float64(self, op: Op, tensors: list[Tensor]) -> None:
        live = {
            value.serial: t.detach().cpu()
            for value, t in zip(op.input_values, tensors, strict=True)
        }
        for part in parts_of(op):
            try:
                self._outputs |= replay(part, lambda value: live[value.serial])
            except CannotReplay:
                self._outputs |= replay(part, lambda value: live[value.serial], wide=False)

    def _keep_wide(self, op: Op) -> None:
        """A tensor's dtype is the program's choice, so its unrounded values travel beside it."""
        if (
            traits.role(op) in ("view", "allocation")
            or op.step > self._trace[max(self._plan.ops)].step
        ):
            return
        for part in parts_of(op):
            if op.index in self._plan.ops or any(map(self._wide.has_computed, part.dependencies)):
                self._wide.step(part)
                written = zip(part.outputs, part.output_values, strict=True)
                self._outputs |= {
                    at: self._wide.read(v) for at, v in written if self._wide.has_computed(v)
                }
