"""A sketch: what is kept of a tensor that is not stored, and how to compute it."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from opdiff._trace.projection import (
    GAIN,
    Numbers,
    blocks,
    checksum,
    host_array,
    host_blocks,
    project_each,
    project_on_device,
    project_on_host,
)

SKETCHED = "sketched"  # why a value's elements are missing
LARGEST_WHOLE = 512  # bytes of storage
XXH3, CHECKSUM = range(2)

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SIGNED = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
# Additive masks of -1e4 and -1e9 are told from data by their number, and by the gap above them.
_SOFT_MASK, _BESIDE_MASKS, _MASKED_SHARE = -9e3, 1e3, 0.01
_ORDINARY_RMS = 1e-30, 100.0  # well inside the sizes at which masks or underflow could matter
_LONE_FLOAT16_MASK = 8e3  # the least that one adds to an estimated norm
_LACKING = (RuntimeError, TypeError, NotImplementedError)


class Specials(NamedTuple):
    """The elements that a projection leaves out. `pattern` is a checksum of where they are."""

    nans: int = 0
    infinities: int = 0
    masks: int = 0
    pattern: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Sketch:
    """Of a tensor's elements in row-major order, whatever its shape, strides and device."""

    projection: Numbers
    digest: int
    hashed_by: int
    specials: Specials

    @property
    def norm(self) -> float:
        """An estimate of the L2 norm."""
        return estimated_length(self.projection)


def estimated_length(projection: Numbers) -> float:
    return math.hypot(*projection.tolist()) / GAIN


def has_numbers(dtype: torch.dtype) -> bool:
    """Other dtypes are sketched as whole numbers: their values, or else their raw bits."""
    return (dtype.is_floating_point or dtype.is_complex) and not str(dtype).endswith("_x2")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep opdiff's own ops from the program's modes and autocast."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
    ):
        yield


def sketch_of(tensor: Tensor, digest: int | None = None) -> Sketch:
    """`digest` is the XXH3-128 hash of the elements, where the caller already has it."""
    with unobserved():
        if not tensor.is_cpu and can_sketch(tensor.device):
            with contextlib.suppress(*_LACKING):  # a device may lack an op for just this dtype
                return _sketch(_flat(tensor), None, on_host=False)
        return _sketch(_flat(tensor.detach().cpu()), digest, on_host=True)


def hash_and_sketch(tensor: Tensor) -> tuple[int, Sketch]:
    """Of a contiguous float32 tensor on the CPU, in one pass. The hash is the whole XXH3-128."""
    hasher, count = xxhash.xxh3_128(), tensor.numel()
    projection = project_on_host(host_blocks(tensor, torch.float32), count, hasher)
    digest = hasher.intdigest()
    if _ORDINARY_RMS[0] < estimated_length(projection) / math.sqrt(count) < _ORDINARY_RMS[1]:
        return digest, Sketch(projection.astype(np.float32), digest % (1 << 64), XXH3, Specials())
    with unobserved():
        return digest, _finished(_flat(tensor), projection, digest % (1 << 64), XXH3, True)


def sketches_of_rows(data: bytearray, dtype: torch.dtype, digests: list[int]) -> Iterator[Sketch]:
    """Of small float tensors of one size, end to end in `data`, whose XXH3-128 hashes are known."""
    with unobserved():
        flats = torch.frombuffer(data, dtype=dtype).view(len(digests), -1)
        projections = project_each(flats.to(_working(flats)).numpy())
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(projections, axis=1) / GAIN
        stored = projections if dtype == torch.float64 else projections.astype(np.float32)
    rms, none = lengths / math.sqrt(flats.shape[1]), Specials()
    is_plain = ((_ORDINARY_RMS[0] < rms) & (rms < _ORDINARY_RMS[1])) | ~projections.any(axis=1)
    is_plain &= (lengths <= _LONE_FLOAT16_MASK) | (dtype != torch.float16)
    for at, (plain, digest) in enumerate(zip(is_plain.tolist(), digests, strict=True)):
        if plain:
            yield Sketch(stored[at], digest % (1 << 64), XXH3, none)
            continue
        with unobserved():
            sketch = _finished(flats[at], projections[at], digest % (1 << 64), XXH3, True)
        yield sketch


def sketches_of(tensors: Sequence[Tensor]) -> list[Sketch]:
    """Of tensors on a device that can sketch. It is waited for twice, however many they are."""
    with unobserved():
        try:
            flats = list(map(_flat, tensors))
            sums = fetched([_checksum_of_bits(flat) for flat in flats])
            found = fetched([project_on_device(_pieces(flat), len(flat)) for flat in flats])
            return [
                _finished(flat, projection.double().numpy(), _unsigned(total), CHECKSUM, False)
                for flat, projection, total in zip(flats, found, sums, strict=True)
            ]
        except _LACKING:
            return list(map(sketch_of, tensors))


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat copies on the host, made by one transfer for each device and dtype."""
    groups = defaultdict(list)
    for at, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(at)
    copies: dict[int, Tensor] = {}
    for members in groups.values():
        flats = [tensors[at].reshape(-1) for at in members]
        try:
            pieces = torch.cat(flats).cpu().split([len(flat) for flat in flats])
        except _LACKING:
            pieces = tuple(flat.cpu() for flat in flats)
        copies |= zip(members, pieces, strict=True)
    return [copies[at] for at in range(len(tensors))]


@functools.cache
def can_sketch(device: torch.device) -> bool:
    """The device is the suspect, so it must first give the CPU's sketches of known tensors."""
    plain = torch.from_numpy(np.sin(np.arange(5000.0) ** 2).astype("f4"))
    masked = plain.masked_fill(plain > 0.9, -math.inf).masked_fill(plain < -0.9, math.nan)
    try:
        for probe in (plain, masked, (plain * 1e15).long()):
            there = _sketch(probe.to(device), None, on_host=False)
            here = _sketch(probe, None, on_host=True)
            apart = estimated_length(there.projection - here.projection)
            wanted = here.specials, _unsigned(_checksum_of_bits(probe))
            is_same = (there.specials, there.digest) == wanted
            if not (is_same and apart <= 2e-6 * here.norm):
                return False
    except _LACKING:
        return False
    return True


def storage_checksum(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """Of all the memory under a tensor, if its device can compute that. It stays there.

    It depends on the dtype that the memory is read as, by default the tensor's own.
    """
    with unobserved(), contextlib.suppress(*_LACKING):
        if can_sketch(tensor.device):
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((count,), (1,), 0)
            whole = whole.conj() if whole.is_conj() else whole
            whole = torch._neg_view(whole) if whole.is_neg() else whole
            return _checksum_of_bits(
                _flat(whole if dtype in (None, whole.dtype) else whole.view(dtype))
            )
    return None


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif not (has_numbers(tensor.dtype) or tensor.dtype in _SIGNED + _UNSIGNED):
        tensor = tensor.view(_WORDS[tensor.element_size()])
    tensor = tensor.contiguous()
    return tensor.as_strided((tensor.numel(),), (1,))


def _unsigned(total: Tensor) -> int:
    return int(total) % (1 << 64)


def _checksum_of_bits(flat: Tensor) -> Tensor:
    words = flat.view(_WORDS[flat.element_size()]) if flat.is_floating_point() else flat
    return checksum(blocks(words), len(flat))


def _working(flat: Tensor) -> torch.dtype:
    return torch.float64 if flat.dtype == torch.float64 else torch.float32


def _pieces(flat: Tensor) -> Iterator[Tensor]:
    return (piece.to(_working(flat)) for piece in blocks(flat))


def _sketch(flat: Tensor, digest: int | None, *, on_host: bool) -> Sketch:
    if not (on_host and flat.is_floating_point()):
        digest, hashed_by = _unsigned(_checksum_of_bits(flat)), CHECKSUM
    else:
        digest = digest or xxhash.xxh3_128_intdigest(host_array(flat, "|u1").data)
        digest, hashed_by = digest % (1 << 64), XXH3
    if on_host:
        projection = project_on_host(host_blocks(flat, _working(flat)), len(flat))
    else:
        projection = _project(_pieces(flat), len(flat), on_host)
    return _finished(flat, projection, digest, hashed_by, on_host)


def _finished(
    flat: Tensor, projection: Numbers, digest: int, hashed_by: int, on_host: bool
) -> Sketch:
    """From the plain projection, which shows whether there may be elements to leave out."""
    length, specials = estimated_length(projection), Specials()
    if _needs_care(flat, length):
        projection, specials = _project_with_care(flat, _working(flat), on_host)
    if flat.dtype != torch.float64 and (not length or 1e-30 < estimated_length(projection) < 1e30):
        projection = projection.astype(np.float32)
    return Sketch(projection, digest, hashed_by, specials)


def _needs_care(flat: Tensor, length: float) -> bool:
    rms = length / math.sqrt(len(flat))
    hides_a_mask = flat.dtype == torch.float16 and length > _LONE_FLOAT16_MASK
    is_ordinary = not rms or _ORDINARY_RMS[0] < rms < _ORDINARY_RMS[1]
    if not flat.is_floating_point() or (is_ordinary and not hides_a_mask):
        return False
    is_only_large = flat.is_cpu and flat.element_size() > 1 and _ORDINARY_RMS[0] < rms < 1e20
    return not (is_only_large and float(flat.min()) > _SOFT_MASK)


def _project(pieces: Iterator[Tensor], count: int, on_host: bool) -> Numbers:
    if not on_host:
        return project_on_device(pieces, count).cpu().double().numpy()
    return project_on_host((host_array(p, f"<f{p.element_size()}") for p in pieces), count)


def _survey(flat: Tensor, working: torch.dtype) -> tuple[float, float]:
    """The value at and below which elements are masks, and the largest size among the rest."""
    lowest = torch.finfo(flat.dtype).min if flat.element_size() > 1 else -math.inf
    hard = max(lowest, -3e38) / 2
    low, above_soft, above_hard = 0, 0.0, 0.0
    for piece in blocks(flat):
        piece = piece.to(working)
        size = piece.abs().nan_to_num(0, 0)
        is_low = piece <= _SOFT_MASK
        low += int(is_low.sum())
        above_soft = max(above_soft, float(size.masked_fill(is_low, 0).max()))
        above_hard = max(above_hard, float(size.masked_fill(piece <= hard, 0).max()))
    if _MASKED_SHARE * len(flat) <= low < len(flat) and above_soft <= _BESIDE_MASKS:
        return _SOFT_MASK, above_soft
    return hard, above_hard


def _project_with_care(
    flat: Tensor, working: torch.dtype, on_host: bool
) -> tuple[Numbers, Specials]:
    """One NaN or mask would drown the rest, and sums of huge or tiny numbers leave the range."""
    threshold, largest = _survey(flat, working)
    limit = 1000 if working == torch.float64 else 120
    exponent = max(-limit, min(math.frexp(largest)[1], limit))
    counts = np.zeros(3, np.int64)

    def kinds() -> Iterator[Tensor]:
        for piece in blocks(flat):
            piece = piece.to(working)
            nan, infinite, low = piece.isnan(), piece.isinf(), piece <= threshold
            counts[:] += [int(found.sum()) for found in (nan, infinite, low & ~infinite)]
            yield nan.long() + 2 * (infinite & ~low).long() + 3 * low.long()

    def ordinary() -> Iterator[Tensor]:
        for piece in blocks(flat):
            piece = piece.to(working)
            yield piece.masked_fill(piece <= threshold, 0).nan_to_num(0, 0) * 2.0**-exponent

    pattern = _unsigned(checksum(kinds(), len(flat)))
    with np.errstate(over="ignore"):
        projection = np.ldexp(_project(ordinary(), len(flat), on_host), exponent)
    nans, infinities, masks = counts.tolist()
    return projection.clip(-1e306, 1e306), Specials(nans, infinities, masks, pattern)
