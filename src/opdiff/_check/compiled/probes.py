"""How far from float64 a stretch of ops may end up, however a compiler rounds or fuses them."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from opdiff._check.budget import least_spread
from opdiff._check.replay import CannotReplay
from opdiff._check.rerun import Rerun
from opdiff._evidence.metrics import gap, is_mask, same_bytes
from opdiff._evidence.rounding import output_unit, working_unit
from opdiff._graph.calls import ReducedPart, Sighting
from opdiff._graph.parts import Part
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64, is_inexact, is_precise, unit
from opdiff._trace import Value, Version

Known = Mapping[Version, Sighting]
_PERIOD = 65521


@functools.cache
def _pattern() -> Tensor:
    """Never near zero, so that of two opposite probes, one crosses any step beside a value."""
    draw = np.random.default_rng(0)
    return torch.from_numpy(draw.uniform(1, 2, 2 * _PERIOD) * draw.choice((-1, 1), 2 * _PERIOD))


class Probe(Rerun):
    """A float64 rerun from what compiled code is known to have computed.

    Args:
        number: 0 for the exact rerun. Each other adds noise wherever an op may round, and an
            even one is the opposite of the one before it.
        casts: the ops whose rounding is part of the program's meaning, and is kept.
        scale: of the noise, in float32 and wider.
    """

    def __init__(
        self, known: Known, number: int = 0, casts: Collection[int] = (), scale: float = 1.0
    ) -> None:
        super().__init__()
        self._known, self._number, self._casts, self._scale = known, number, casts, scale
        self._input_noise = 0.0

    def values(self, parts: Sequence[Part], wanted: Sequence[Value]) -> list[Tensor]:
        entering = [*(value for part in parts for value in part.dependencies), *wanted]
        for version in {value.version for value in entering} & self._known.keys():
            twin, seen, _ = self._known[version]
            tensor = seen.peek().reshape(twin.shape)
            # The kernel that stored it may have gone on with more digits.
            if not (is_precise(twin.dtype) and same_bytes(twin, seen)):
                tensor = self._shaken(tensor, twin, unit(twin.dtype))
            self.substitute(twin, tensor)
        return self.run(parts, wanted)

    def read(self, value: Value) -> Tensor:
        return self._shaken(super().read(value), value, self._input_noise, salt=1)

    def _instead(self, part: Part, reason: CannotReplay) -> dict[int, Tensor]:
        if self._number:
            self._blur(part)
        return {}

    def _blur(self, part: Part) -> None:
        """An op that cannot be replayed gives what it gave the twin, whose inputs were others."""
        inputs = [v for v in part.inputs if is_inexact(v.dtype) and not v.skipped]
        apart = max((gap(value.peek(), self.read(value)) for value in inputs), default=0.0)
        for value in part.output_values if inputs else ():
            if is_inexact(value.dtype) and not value.skipped and value.version not in self._known:
                amount = working_unit(value.dtype) + min(2 * apart, 0.1)
                self.substitute(value, self._shaken(value.peek(), value, amount))

    def _compute(self, part: Part, *, has_garbage: bool = False) -> dict[int, Tensor]:
        op = part.op
        is_exact = traits.is_exact(op)
        # Noise on the terms of a sum stands for what cancels inside it.
        is_elementwise = (
            traits.is_pointwise(op) or traits.functional_name(op.name) == "aten.floor_divide"
        )
        sums = not (is_exact or is_elementwise or part.member is not None)
        self._input_noise = output_unit(part, part.outputs[0]) if sums and part.outputs else 0.0
        if isinstance(part, ReducedPart):
            self._input_noise = part.rounding / self._scale
        try:
            outputs = super()._compute(part)
        finally:
            self._input_noise = 0.0
        for at, tensor in list(outputs.items()):
            value = op.output_values[at]
            if value.version in self._known:
                del outputs[at]
            elif op.index in self._casts:
                outputs[at] = tensor.to(value.dtype)
            elif self._number and is_inexact(value.dtype) and tensor.numel():
                outputs[at] = self._rounded(part, at, tensor, sums)
        return outputs

    def _rounded(self, part: Part, at: int, tensor: Tensor, sums: bool) -> Tensor:
        value = part.op.output_values[at]
        if not traits.is_exact(part.op):
            noisy = self._shaken(tensor, value, output_unit(part, at))
            floor = least_spread(part, at, tensor)
            noisy = noisy + self._noise_like(tensor, value, 2) * floor * self._scale_of(value)
        elif traits.role(part.op) == "move" or not part.inputs:
            noisy = self._shaken(tensor, value, unit(value.dtype))
        else:
            return tensor
        if sums or tensor.is_complex():
            return noisy
        # A result that its dtype holds exactly was not rounded by anyone.
        narrow = torch.float32 if is_precise(value.dtype) else value.dtype
        return torch.where(tensor.to(narrow).to(tensor.dtype) == tensor, tensor, noisy)

    def _scale_of(self, value: Value) -> float:
        return self._scale if is_precise(value.dtype) else 1.0

    def _noise_like(self, tensor: Tensor, value: Value, salt: int) -> Tensor:
        pair, count = math.ceil(self._number / 2), tensor.numel()
        start = (value.serial * 7919 + pair * 104729 + salt * 15485863) % _PERIOD
        period: Tensor = _pattern()[start : start + min(_PERIOD, count)] * (-1) ** self._number
        return period.repeat(-(-count // _PERIOD))[:count].view(tensor.shape)

    def _shaken(self, tensor: Tensor, value: Value, amount: float, salt: int = 0) -> Tensor:
        if not (self._number and amount and is_inexact(tensor.dtype) and tensor.numel()):
            return tensor
        tensor = as_float64(tensor)
        factors = self._noise_like(tensor, value, salt).mul_(amount * self._scale_of(value)).add_(1)
        if not tensor.is_complex() and not tensor.min() > -3e4:
            factors.masked_fill_(is_mask(tensor), 1)
        return tensor * factors
