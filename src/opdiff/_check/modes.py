"""Tells a device's documented modes, such as TF32 and saturation, from faults in its kernels.

A mode earns no wider budget. The op is judged again as the mode would have computed it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdiff._check.rating import judge_op, judge_part, slabs_of
from opdiff._check.replay import CannotReplay, replay
from opdiff._check.scoring import Judgement
from opdiff._devices.environment import saturation_key
from opdiff._devices.switches import SWITCHES
from opdiff._evidence.metrics import differences, norm
from opdiff._graph.parts import Part, parts_of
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
    parts = [part for part in parts_of(op) if part.outputs]
    if not any(map(slabs_of, parts)):
        return _review(op, judgement, environment)
    device = _device(op)
    switch = SWITCHES.get((device, PRODUCTS[op.name].kind)) if op.name in PRODUCTS else None
    if environment.get(saturation_key(device)) or (switch and switch.mode_in(environment)):
        found = _reviews_of_slabs(parts, environment)
        return max(found, key=lambda each: each.judgement.score, default=Review(judgement))
    # No mode can excuse it, and the worst slab is enough to say what the error looks like.
    part = judgement.slab.part if judgement.slab else judgement.part
    return Review(judgement, _review(part.op, judgement, environment, part).note if part else "")


def _device(op: Op) -> str:
    return op.output_values[0].device.partition(":")[0]


def _reviews_of_slabs(parts: list[Part], environment: Mapping[str, Any]) -> Iterator[Review]:
    """Of each that is wrong."""
    for whole in parts:
        for slab in slabs_of(whole) or (None,):
            part = slab.part if slab else whole
            if (first := judge_part(part)).is_wrong:
                second, note = _review(part.op, first, environment, part)
                yield Review(dataclasses.replace(second, part=whole, slab=slab), note)


def _review(
    op: Op, judgement: Judgement, environment: Mapping[str, Any], only: Part | None = None
) -> Review:
    """Of the whole op, or `only` of one slab or member."""

    def judge(other: Op) -> Judgement:
        return judge_part(dataclasses.replace(only, op=other)) if only else judge_op(other)

    device, found, product = _device(op), Review(judgement), PRODUCTS.get(op.name)
    saturates = environment.get(saturation_key(device)) is True
    if saturates and (plain := _unsaturated(op, [only] if only else parts_of(op))) is not op:
        note = (
            f"On {device}, overflow saturates: infinities become the largest number, and NaNs "
            "zero. Chips that can do otherwise do so with INF_NAN_MODE_ENABLE=1."
        )
        op, found = plain, Review(judge(plain), note)
    if device == "npu" and found.judgement.is_wrong and _is_tanh_gelu(op):
        return Review(found.judgement, _TANH_GELU)
    if found.judgement.is_wrong and product and (device, product.kind) in SWITCHES:
        with contextlib.suppress(CannotReplay):  # the first judgement then stands
            return _review_product(op, product, environment, only and only.whole) or found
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


def _unsaturated(op: Op, parts: list[Part]) -> Op:
    """With an infinity or NaN put back wherever the op gave what saturation makes of one."""
    outputs = list(op.output_values)
    for part in parts:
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
    op: Op, product: Product, environment: Mapping[str, Any], whole: Part | None
) -> Review | None:
    device = _device(op)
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
    outputs = (Part(op, None, (at,), whole=whole) for at in traits.result_outputs(op))
    judged = (_judge_output(output, variants, may_transform) for output in outputs)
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


def _judge_output(output: Part, variants: list[Op], may_transform: bool) -> Judgement:
    op, (position,) = output.op, output.outputs
    plain = judge_part(output)
    if not plain.is_wrong or plain.exact is None:
        return plain
    exact, _, error = differences(plain.exact, op.output_values[position].peek())
    fits = []
    for variant in variants:
        part = dataclasses.replace(output, op=variant)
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
