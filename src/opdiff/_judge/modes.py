"""Tells a device's documented modes, such as TF32 and saturation, from faults in its kernels.

A mode earns no wider budget. The op is judged again as the mode would have computed it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdiff._devices.environment import saturation_key
from opdiff._devices.switches import SWITCHES
from opdiff._judge.metrics import differences, norm
from opdiff._judge.rating import judge_op, judge_part
from opdiff._judge.replay import TOO_LARGE, CannotReplay, Part, obstacle, parts_of, replay
from opdiff._judge.scoring import Judgement
from opdiff._ops import traits
from opdiff._ops.products import PRODUCTS, Product
from opdiff._trace import Layout, Op, Value
from opdiff._trace.arguments import positions

_FLOAT32_BITS = 23
_BITS_KEPT = {"TF32": (10,), "HF32": (10, 11), "bfloat16": (7,)}
_RULES = ("nearest even", "nearest away", "towards zero")
_SLOPE_SLACK = 0.3
_TRANSFORM_GROWTH = 4  # how much more than its operands' rounding a fast convolution may lose
_TANH_GELU = (
    "On npu, GELU computes the tanh approximation whatever `approximate` says. For the exact one, "
    "set TORCH_NPU_USE_COMPATIBLE_IMPL=1 or call torch_npu.npu_gelu."
)


class Review(NamedTuple):
    judgement: Judgement
    note: str = ""


class _Fit(NamedTuple):
    """How well one way of rounding the operands accounts for an output's error."""

    part: Part
    residual: float
    slope: float  # of the error on what this rounding changes: 1 if the kernel rounds this way
    change: float


def review(op: Op, judgement: Judgement, environment: Mapping[str, Any]) -> Review:
    """A second look at an op that is wrong by IEEE arithmetic. Raises `CannotReplay`."""
    device = op.output_values[0].device.partition(":")[0]
    found, product = Review(judgement), PRODUCTS.get(op.name)
    if obstacle(op) == TOO_LARGE:  # it was judged in slabs, and the modes need it whole
        switch = SWITCHES.get((device, product.kind)) if product else None
        if environment.get(saturation_key(device)) or (switch and switch.mode_in(environment)):
            raise CannotReplay(TOO_LARGE)
        return found
    if environment.get(saturation_key(device)) is True and (plain := _unsaturated(op)) is not op:
        note = (
            f"On {device}, overflow saturates: infinities become the largest number, and NaNs "
            "zero. Chips that can do otherwise do so with INF_NAN_MODE_ENABLE=1."
        )
        op, found = plain, Review(judge_op(plain), note)
    if device == "npu" and found.judgement.is_wrong and _is_tanh_gelu(op):
        return Review(found.judgement, _TANH_GELU)
    if found.judgement.is_wrong and product and (device, product.kind) in SWITCHES:
        with contextlib.suppress(CannotReplay):  # the first judgement then stands
            return _review_product(op, product, device, environment) or found
    return found


def _is_tanh_gelu(op: Op) -> bool:
    """Documented, yet another function than was asked for, so it stays a fault."""
    if op.name not in ("aten.gelu", "aten.gelu_", "aten.gelu_backward"):
        return False
    arguments = {**op.arguments, "approximate": "tanh"}
    return not judge_op(dataclasses.replace(op, arguments=arguments)).is_wrong


def _with_elements(value: Value, compute: Callable[[], Tensor]) -> Value:
    """Computed at each reading, since caches hold on to ops."""
    strides = torch.empty(value.shape, device="meta").stride()
    return dataclasses.replace(
        value,
        layout=Layout(value.dtype, value.shape, strides, value.device),
        offset=0,
        content_hash=None,
        read_memory=lambda: compute().contiguous().view(-1),
    )


def _unsaturated(op: Op) -> Op:
    """With an infinity or NaN put back wherever the op gave what saturation makes of one."""
    outputs = list(op.output_values)
    for part in parts_of(op):
        for at, exact in replay(part, wide=not traits.is_exact(op)).items():
            value = op.output_values[at]
            if not value.dtype.is_floating_point or exact.shape != value.shape:
                continue
            ieee, got = exact.to(value.dtype), value.peek()
            if (saturated := ~ieee.isfinite() & (got == ieee.nan_to_num())).any():
                outputs[at] = _with_elements(value, ieee.where(saturated, got).detach)
    is_changed = outputs != list(op.output_values)
    return dataclasses.replace(op, output_values=tuple(outputs)) if is_changed else op


def _shortened(value: Value, bits: int, rule: str) -> Tensor:
    tensor, dropped = value.peek().contiguous(), _FLOAT32_BITS - bits
    raw, half = tensor.view(torch.int32), 1 << dropped - 1
    if rule == "nearest even":
        raw = raw + (half - 1 + (raw >> dropped & 1))
    elif rule == "nearest away":
        raw = raw + half
    return (raw >> dropped << dropped).view(torch.float32).where(tensor.isfinite(), tensor)


def _with_short_operands(op: Op, operands: list[int], bits: int, rule: str) -> Op:
    inputs = tuple(
        _with_elements(value, functools.partial(_shortened, value, bits, rule))
        if position in operands
        else value
        for position, value in enumerate(op.input_values)
    )
    return dataclasses.replace(op, input_values=inputs)


def _review_product(
    op: Op, product: Product, device: str, environment: Mapping[str, Any]
) -> Review | None:
    operands = [at for name in product.operands for at in positions(op.arguments.get(name))]
    if any(op.input_values[at].dtype != torch.float32 for at in operands):
        return None
    switch = SWITCHES[device, product.kind]
    allowed = switch.mode_in(environment)
    mode = allowed or next(iter(switch.modes.values()))
    variants = [
        _with_short_operands(op, operands, bits, rule)
        for bits in _BITS_KEPT[mode]
        for rule in _RULES
    ]
    may_transform = product.kind == "conv" and allowed is not None
    # One output may use the mode and another not, as a bias's gradient does not.
    judged = (_judge_output(op, at, variants, may_transform) for at in traits.result_outputs(op))
    worst = max(judged, key=lambda judgement: judgement.score)
    what = f"On {device}, float32 {'matmuls' if product.kind == 'matmul' else 'convolutions'}"
    if not allowed:
        note = f"{what} give what {mode} would, although {switch.setting} does not allow it."
        return None if worst.is_wrong else Review(judge_op(op), note)
    if worst.is_wrong and worst.part and worst.part.op is op:
        return None
    if worst.is_wrong:
        return Review(worst, f"{op.name} at {op.source} is off by more than {mode} explains.")
    return Review(
        worst,
        f"{what} run in {mode}, which rounds their operands to fewer bits and explains their "
        f"error. To turn it off, set {switch.setting} = {switch.off}.",
    )


def _judge_output(op: Op, position: int, variants: list[Op], may_transform: bool) -> Judgement:
    plain = judge_part(Part(op, None, (position,)))
    if not plain.is_wrong or plain.exact is None:
        return plain
    exact, _, error = differences(plain.exact, op.output_values[position].peek())
    fits = []
    for variant in variants:
        part = Part(variant, None, (position,))
        change = differences(plain.exact, replay(part)[position])[2]
        slope = float((error * change).sum()) / max(norm(change) ** 2, 1e-300)
        fits.append(_Fit(part, norm(error - change), slope, norm(change)))
        if fits[-1].residual < norm(error) / 128:  # closer than another rule for ties would be
            break
    if close := [fit for fit in fits if abs(fit.slope - 1) < _SLOPE_SLACK]:
        judgement = judge_part(min(close, key=lambda fit: fit.residual).part)
        # Matrix units also truncate as they accumulate, which a long sum shows.
        terms = traits.terms_summed(op, op.output_values[position])
        score = judgement.score / max(math.sqrt(terms) / 8, 1)
        return dataclasses.replace(judgement, score=score)
    return Judgement(0.0) if may_transform and _is_like_noise(exact, error, fits) else plain


def _is_like_noise(exact: Tensor, error: Tensor, fits: list[_Fit]) -> bool:
    """Winograd and FFT convolutions round transformed operands, so only the size is known."""
    usual, size = fits[0].change, norm(error)
    if not usual / 2 < size <= _TRANSFORM_GROWTH * usual:
        return False
    root = math.sqrt(error.numel())
    directions = exact / norm(exact), torch.full_like(exact, 1 / root)
    systematic = max(abs(float((error * direction).sum())) for direction in directions)
    return systematic <= size * (0.2 + 4 / root) and float(error.abs().max()) <= 16 * size / root
