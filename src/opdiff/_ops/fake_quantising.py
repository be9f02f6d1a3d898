"""torch's fake quantisation, whose kernels divide in float32 whatever they are given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.numbers import unit
from opdiff._trace import Op

_TIE = 8 * unit(torch.float32)  # of a quotient, within which it may round either way


def _fake_quantised(
    self: Tensor, quant_min: int, quant_max: int, recorded: Op, rounds: bool = True, **given: Any
) -> tuple[Tensor, Tensor]:
    """A twin that leaves quantising out passes `rounds=False`. Clipping is kept."""
    if not given.get("fake_quant_enabled", True):
        return self, torch.ones_like(self, dtype=torch.bool)
    scale, zero = (torch.as_tensor(given[n], dtype=self.dtype) for n in ("scale", "zero_point"))
    shape = [-1 if axis == given.get("axis") else 1 for axis in range(self.dim())]
    scale, zero = scale.view(shape), zero.view(shape)
    steps = self / scale
    codes = (steps + zero).round() if zero.frac().any() else steps.round() + zero
    exact, mask = (codes.clamp(quant_min, quant_max) - zero) * scale, codes.ge(quant_min)
    mask &= codes <= quant_max
    theirs, their_mask = (value.peek() for value in recorded.output_values)
    is_tie = ((steps + zero - codes).abs() >= 0.5 - _TIE * steps.abs()) & (
        (theirs - exact).abs() < 1.5 * scale
    )
    exact, mask = theirs.to(exact.dtype).where(is_tie, exact), their_mask.where(is_tie, mask)
    return exact if rounds else self.where((exact - self).abs() <= scale, exact), mask


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.fake_quantize_per_tensor_affine_cachemask": _fake_quantised,
    "aten.fake_quantize_per_channel_affine_cachemask": _fake_quantised,
    "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_quantised,
}
