"""The calls that an op's formula does not cover, told from the record alone."""

import math

import torch

from opdiff._ops import attention, fake_quantising, npu, npu_attention, npu_decoding, npu_experts
from opdiff._trace import Op

_MOST_SCORES = 1 << 32  # they are computed in blocks, so this bounds time rather than memory
_MOST_ELEMENTS = 1 << 29
_SPARSE_MODES = range(9)


def uncovered(op: Op) -> str | None:
    """Why the formula cannot stand for this call, or None if it can."""
    arguments = op.arguments
    if op.name in attention.FORMULAS or op.name in npu_attention.FORMULAS:
        return _attention(op)
    if arguments.get("rotary_mode", "half") not in ("half", "interleave"):
        return "a rotary mode with no reference"
    if op.name in npu_decoding.FORMULAS:
        return npu_decoding.uncovered(op)
    if op.name in npu_experts.FORMULAS:
        return npu_experts.uncovered(op)
    if op.name in fake_quantising.FORMULAS and torch.float64 in (v.dtype for v in op.output_values):
        return "float32 arithmetic on float64"
    if op.name == "aten._scaled_mm" and not _has_plain_scales(op):
        return "scales by block, or of the result"
    if op.name == "aten._grouped_mm":
        return _groups(op)
    if op.name.removesuffix("_") in npu.CASTS and arguments.get("input_dtype") is not None:
        return "a dtype that torch does not have"
    return "too large" if _broadcast_size(op) > _MOST_ELEMENTS else None


def _has_plain_scales(op: Op) -> bool:
    """One for the tensor, or one for each row of the left operand and each column of the right."""
    left, right = op.values_of("scale_a"), op.values_of("scale_b")
    if len(left) != 1 or len(right) != 1 or op.values_of("scale_result"):
        return False
    is_by_row = left[0].shape[1:] == (1,) and right[0].shape[:-1] == (1,)
    is_whole = left[0].numel == right[0].numel == 1
    is_packed = any(str(value.dtype).endswith("_x2") for value in op.input_values)
    return (is_by_row or is_whole) and left[0].dtype == torch.float32 and not is_packed


def _groups(op: Op) -> str | None:
    shapes = [value.shape for name in ("self", "mat2") for value in op.values_of(name)]
    offsets = op.values_of("offs")
    if len(shapes) != 2 or {*map(len, shapes)} - {2, 3} or op.values_of("bias"):
        return "malformed arguments"
    left, right = shapes
    if any(value.skipped or len(value.shape) != 1 or not value.numel for value in offsets):
        return next((value.skipped for value in offsets), None) or "malformed arguments"
    ends = offsets[0].peek().tolist() if offsets else []
    if ends != sorted(ends) or min(ends, default=0) < 0:
        return "malformed arguments"
    cut = right[-1] if len(left) == 3 else left[int(len(right) == 2)]
    if ends and ends[-1] != cut:
        return "elements that are in no group"
    groups = max(len(ends), *(shape[0] for shape in shapes if len(shape) == 3), 1)
    size = left[-2] * right[-1] * (groups if len(left) == len(right) or not ends else 1)
    return "too large" if size > _MOST_ELEMENTS else None


def _attention(op: Op) -> str | None:
    arguments = op.arguments
    # The backward draws nothing: it makes the forward's mask again, by the device's own method.
    if arguments.get("dropout_p") or arguments.get("keep_prob", 1) != 1:
        return "dropout inside the kernel"
    layout = arguments.get("input_layout", "BNSD")
    if (
        layout not in tuple(npu_attention.AXES)
        or arguments.get("sparse_mode", 0) not in _SPARSE_MODES
    ):
        return "a layout or sparse mode with no reference"
    shapes = [value.shape for name in ("query", "key") for value in op.values_of(name)]
    if len(shapes) != 2 or min(map(len, shapes)) < (2 if layout == "BNSD" else 3):
        return "malformed arguments"
    axis = -2 if layout == "BNSD" else 0 if layout in ("SBH", "TND") else 1
    queries, keys = (shape[axis] for shape in shapes)
    for pse in op.values_of("pse"):
        if layout == "TND" or pse.shape[-2:] not in ((1, keys), (queries, keys)):
            return "a compressed position bias"
    heads = arguments.get("head_num") if layout.endswith("H") else 1
    scores = math.prod(shapes[0][:-1]) * keys * (heads if isinstance(heads, int) else 1)
    return "too large" if scores > _MOST_SCORES or _broadcast_size(op) > _MOST_SCORES else None


def _broadcast_size(op: Op) -> int:
    """Small inputs from someone else's file must not broadcast to something huge."""
    if op.name.startswith("aten._fused_"):  # the members of lists never meet
        return 0
    shapes = [value.shape[::-1] for value in op.input_values]
    size = 1
    for axis in range(max(map(len, shapes), default=0)):
        sizes = {shape[axis] for shape in shapes if axis < len(shape)} - {1}
        size *= sizes.pop() if len(sizes) == 1 else 1
    return size
