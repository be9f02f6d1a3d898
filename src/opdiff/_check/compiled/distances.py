"""Whether what compiled code gave is as near to float64, or to eager, as rounding explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._check.compiled.probes import Known, Probe
from opdiff._check.replay import bind
from opdiff._evidence import metrics
from opdiff._evidence.chunking import chunks
from opdiff._evidence.metrics import Tolerance, differences, norm, same_bytes
from opdiff._evidence.rounding import working_unit
from opdiff._findings import Metrics
from opdiff._graph.calls import Sighting
from opdiff._graph.parts import Part
from opdiff._ops.choices import CHOICES, picked
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact
from opdiff._trace import Value

QUICK, THOROUGH = 2, 16  # probes
_MASKED = -9e3
# torch promises the first index of a tie for these, and for a stable sort.
_FIRST_OF_A_TIE = ("aten.argmax", "aten.argmin", "aten.max", "aten.min")
_TYPICAL, _WORST = 1.5, 3.0  # times the probes' own distance


class Size(NamedTuple):
    """Of a tensor, or of a difference. One between integers is 1 wherever they differ."""

    length: float = 0.0
    largest: float = 0.0

    def plus(self, other: "Size", times: float = 1.0) -> "Size":
        return Size(*(mine + times * its for mine, its in zip(self, other, strict=True)))

    def explains(self, error: "Size") -> bool:
        return error.length <= _TYPICAL * self.length and error.largest <= _WORST * self.largest


def _grown(size: Size, tensor: Tensor) -> Size:
    largest = float(tensor.abs().max().nan_to_num(math.inf, math.inf)) if tensor.numel() else 0.0
    return Size(math.hypot(size.length, norm(tensor)), max(size.largest, largest))


def _has_finite_masks(tensor: Tensor) -> bool:
    """Such as -1e4 or -1e9 among attention scores, beside which no error would show."""
    if not (tensor.dtype.is_floating_point and is_inexact(tensor.dtype) and tensor.numel()):
        return False
    tensor = as_comparable(tensor)
    return not tensor.min() > _MASKED and bool((tensor.abs() < -_MASKED / 10).any())


def apart(want: Tensor, got: Tensor) -> tuple[Size, Size]:
    """The size of their difference, and of what is finite in `want`. Masks count for neither."""
    error = size = Size()
    has_masks = _has_finite_masks(want)
    for left, right in chunks(want, got):
        if is_inexact(left.dtype) or is_inexact(right.dtype):
            kept, _, difference = differences(left, right)
            if has_masks:
                masked = (kept < _MASKED) & (difference.abs() < -0.1 * kept)
                kept, difference = kept.masked_fill(masked, 0), difference.masked_fill(masked, 0)
            size = _grown(size, kept.nan_to_num(0, 0, 0))
        else:
            difference = (as_comparable(left) != as_comparable(right)).double()
        error = _grown(error, difference)
    return error, size


def _rounding(sighting: Sighting) -> float:
    return max(working_unit(sighting.twin.dtype), working_unit(sighting.seen.dtype))


def is_plainly_equal(want: Value, sighting: Sighting) -> bool:
    if same_bytes(want, sighting.seen):
        return True
    error, size = apart(want.peek(), sighting.seen.peek())
    return Size().plus(size, _rounding(sighting) / _TYPICAL).explains(error)


@dataclass(eq=False)
class Measured:
    """`errors` are from the exact rerun and from the twin's recorded value."""

    sighting: Sighting
    parts: list[Part]
    known: Known
    exact: Tensor
    errors: tuple[Size, Size]
    size: Size
    noise: Size = Size()  # noqa: RUF009
    probes: int = 0

    @property
    def allowed(self) -> Size:
        dtype = self.sighting.seen.dtype
        tiny = torch.finfo(dtype).tiny if is_inexact(dtype) else 0.0
        # float16 has subnormals in earnest; the wider types may be flushed.
        underflow = tiny * (torch.finfo(dtype).eps if tiny > 1e-10 else 1)
        floor = Size(underflow * math.sqrt(self.exact.numel()), underflow)
        return self.noise.plus(self.size, _rounding(self.sighting)).plus(floor)

    @property
    def is_right(self) -> bool:
        return any(map(self.allowed.explains, self.errors))


def measure(sightings: Sequence[Sighting], parts: list[Part], known: Known) -> list[Measured]:
    exact = Probe(known).values(parts, [sighting.twin for sighting in sightings])
    found = []
    for sighting, want in zip(sightings, exact, strict=True):
        eager, got = sighting.twin.peek(), sighting.seen.peek().reshape(want.shape)
        error, size = apart(want, got)
        if error.length == math.inf:  # overflowing where eager does is no error
            shared = ~as_float64(got).isfinite() & ~as_float64(eager).isfinite()
            shared &= as_float64(got).isnan() == as_float64(eager).isnan()
            want = torch.where(shared & want.isfinite(), as_float64(got), want)
            error, size = apart(want, got)
        if error.length and not is_inexact(want.dtype) and _breaks_a_tie(sighting, parts, known):
            error = Size()
        found.append(Measured(sighting, parts, known, want, (error, apart(eager, got)[0]), size))
    return found


def _breaks_a_tie(sighting: Sighting, parts: list[Part], known: Known) -> bool:
    """Whether other indices than eager's pick the same numbers."""
    twin = sighting.twin
    part = next((p for p in parts if any(v.version == twin.version for v in p.output_values)), None)
    if part is None or part.op.name not in CHOICES or not twin.fills_storage:
        return False
    if part.op.name in _FIRST_OF_A_TIE or part.op.arguments.get("stable"):
        return False
    at = next(at for at in part.outputs if part.op.output_values[at].version == twin.version)
    source, indices = Probe(known).values(parts, [part.inputs[0], part.op.output_values[at]])
    arguments = bind(part, lambda _: source, wide=True)
    choices = indices, sighting.seen.peek().reshape(indices.shape).to(indices.dtype)
    if source.dtype == torch.int64 and source.abs().max() > 2**53:  # `picked` works in float64
        return False
    left, right = (picked(part.op.name, arguments, {at: chosen})[at] for chosen in choices)
    return torch.equal(left, right)


def probe(measured: Sequence[Measured], count: int) -> list[Measured]:
    """Widen what is allowed by up to `count` probes. Returns those that are still wrong."""
    wrong = [each for each in measured if not each.is_right]
    while wrong and (number := wrong[0].probes + 1) <= count:
        noisy = Probe(wrong[0].known, number).values(
            wrong[0].parts, [m.sighting.twin for m in wrong]
        )
        for each, tensor in zip(wrong, noisy, strict=True):
            each.probes, each.noise = number, Size(*map(max, each.noise, _moved(each, tensor)))
        wrong = [each for each in wrong if not each.is_right]
    return wrong


def _moved(measured: Measured, noisy: Tensor) -> Size:
    """Where noise makes or unmakes a NaN, that excuses the compiled code's element, and no more."""
    exact = measured.exact
    if (moved := apart(exact, noisy)[0]).length < math.inf:
        return moved
    unsure = exact.isfinite() != noisy.isfinite()
    got = as_float64(measured.sighting.seen.peek()).reshape(exact.shape)
    measured.exact = torch.where(unsure & (got.isfinite() == noisy.isfinite()), got, exact)
    measured.errors = apart(measured.exact, got)[0], measured.errors[1]
    return apart(exact, torch.where(exact.isfinite() & noisy.isfinite(), noisy, exact))[0]


def against_eager(sighting: Sighting, tolerance: Tolerance = Tolerance()) -> Metrics:  # noqa: B008
    twin, seen, _ = sighting
    return metrics.measure(twin.peek(), seen.peek().reshape(twin.shape), tolerance)
