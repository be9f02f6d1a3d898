"""How much error rounding can explain in each element of an op's output.

`docs/judging.md` gives the method.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from opdiff._check.replay import CannotReplay, replay
from opdiff._evidence.metrics import is_mask, mean_size
from opdiff._evidence.rounding import coarsest_dtype, output_unit
from opdiff._graph.parts import Part
from opdiff._ops import replayable, traits
from opdiff._ops.memo import per_op
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, is_precise, unit
from opdiff._ops.references import FORMULAS
from opdiff._trace import Op, Value

Outputs = dict[int, Tensor]
_Key = TypeVar("_Key")
_PROBES = 3
_NOISE_PERIOD = 65521


def is_wide(part: Part) -> bool:
    return is_precise(coarsest_dtype(part.whole or part))


def is_elementary(op: Op) -> bool:
    return traits.functional_name(op.name).replace("_foreach_", "") in replayable.ELEMENTARY


def may_jump(op: Op) -> bool:
    rounds = op.arguments.get("rounding_mode") is not None or op.name == "aten.floor_divide"
    return (
        rounds
        or replayable.COORDINATES in op.arguments
        or (traits.is_pointwise(op) and not is_elementary(op))
    )


def least_spread(part: Part, position: int, want: Tensor) -> Tensor | float:
    """Inside most ops, terms of the output's typical size cancel."""
    if is_elementary(part.op) or not is_inexact(want.dtype):
        return 0.0
    if part.whole:
        return _least_spread_as_recorded(part.whole, position)
    if (rounding := score_rounding(part.op)) > output_unit(part, position):
        size = want.abs().nan_to_num_(0, 0)
        return size.add_(size.square().mean().sqrt()).mul_(rounding)
    return output_unit(part, position) * _typical(part, position, want) / 2


@per_op(8)
def _least_spread_as_recorded(part: Part, position: int) -> float:
    """For slabs, whose whole exact result is never at hand."""
    typical = _typical(part, position, part.op.output_values[position].peek())
    return output_unit(part, position) * typical / 2


def _typical(part: Part, position: int, result: Tensor) -> float:
    typical = mean_size(result, part.op.output_values[position].dtype)
    if not typical and part.inputs and part.inputs[0].numel and not traits.is_pointwise(part.op):
        return mean_size(part.inputs[0].peek(), part.inputs[0].dtype)  # all of it has cancelled
    return typical


def score_rounding(op: Op) -> float:
    """Fused attention's backward recomputes its scores, and exponentiates their rounding error."""
    arguments = op.arguments
    if not ({"query", "key"} <= arguments.keys() and arguments.keys() & {"logsumexp", "dy"}):
        return 0.0
    query, key = (op.values_of(name)[0] for name in ("query", "key"))
    size = query.shape[-1]
    if op.name in FORMULAS and str(arguments.get("input_layout")).endswith("H"):
        size //= arguments["head_num"]
    heads = (v.peek().double().unfold(-1, size, size) for v in (query, key))
    lengths = (float(head.norm(dim=-1).nan_to_num(0, 0).max()) for head in heads)
    scale = arguments.get("scale") or arguments.get("scale_value") or size**-0.5
    return float(math.prod(lengths) * abs(scale) * min(unit(query.dtype), unit(torch.float32)))


def inner_slack(part: Part, want: Outputs) -> Outputs:
    """What cancels inside an op by its design, where no noise on its inputs would show that."""
    if part.op.name != "aten._euclidean_dist":
        return _coefficient_slack(part, want)
    # It takes the root of |a|² + |b|² - 2ab, which is not zero between a point and itself.
    left, right = (
        as_float64(part.op.values_of(n)[0].peek()).square().sum(-1) for n in ("x1", "x2")
    )
    noise = (left[..., :, None] + right[..., None, :]) * output_unit(part, 0)
    return {0: (want[0].square() + noise).sqrt() - want[0]}


def _coefficient_slack(part: Part, want: Outputs) -> Outputs:
    """A fused Adam may hold its betas in float32. `1 - beta` then cancels, in all that it adds."""
    op = part.op
    betas = [op.arguments.get(name) for name in ("beta1", "beta2")]
    decays = [1 - beta for beta in betas if isinstance(beta, float) and beta < 1]
    if op.name not in FORMULAS or not decays:
        return {}
    share = min(unit(coarsest_dtype(part)), unit(torch.float32)) / min(decays)
    return {
        after: (want[after] - op.input_values[before].peek()).abs().nan_to_num(0, 0) * share
        for before, after in op.written.items()
        if after in want
    }


@functools.cache
def _noise() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, 2 * _NOISE_PERIOD))


def shaken(tensor: Tensor, amount: float, seed: int, recorded: torch.dtype) -> Tensor:
    """With relative noise on each element. A mask is a symbol, not a measurement, and is spared."""
    if not is_inexact(tensor.dtype) or not tensor.numel():
        return tensor
    start = seed * 7919 % _NOISE_PERIOD
    factors = _noise()[start : start + min(_NOISE_PERIOD, tensor.numel())] * amount + 1
    tiled = factors.repeat(-(-tensor.numel() // _NOISE_PERIOD))[: tensor.numel()].view(tensor.shape)
    if not tensor.is_complex() and not as_comparable(tensor).min() > -3e4:
        tiled = tiled.masked_fill(is_mask(tensor.to(recorded)), 1)
    return as_float64(tensor) * tiled


def _changes(want: Outputs, rerun: Callable[[], Outputs]) -> Outputs:
    """How far the outputs of a rerun from other inputs lie from these."""
    try:
        probe = rerun()
    except CannotReplay:  # noise can leave an op's domain, as with a probability of 1
        return {}
    return {
        at: (as_float64(probe[at]) - as_float64(exact)).abs().nan_to_num_(0, 0)
        for at, exact in want.items()
        if probe[at].shape == exact.shape
    }


def _replay_from(part: Part, inputs: Mapping[Value, Tensor]) -> Outputs:
    return replay(part, lambda value: inputs[value] if value in inputs else value.peek())


def conditioning(part: Part, want: Outputs) -> Outputs:
    """How much each output element moves, on average, when the inputs move by a rounding."""
    inputs = [(value, value.peek()) for value in part.inputs]
    return mean_change(part, want, inputs, functools.partial(_replay_from, part))


def mean_change(
    part: Part,
    want: Outputs,
    inputs: Iterable[tuple[_Key, Tensor]],
    rerun: Callable[[dict[_Key, Tensor]], Outputs],
) -> Outputs:
    amount = 2 * max(output_unit(part, at) for at in want)
    total: Outputs = {}
    for probe in range(_PROBES):
        noisy = {
            key: shaken(tensor, amount, 31 * probe + 7 * place + 1, tensor.dtype)
            for place, (key, tensor) in enumerate(inputs)
        }
        for at, change in _changes(want, functools.partial(rerun, noisy)).items():
            total[at] = total[at].add_(change) if at in total else change
    return {at: change.div_(_PROBES) for at, change in total.items()}


def jumps(part: Part, want: Outputs) -> Outputs:
    """Random noise can miss a step that lies just beside an input, so push each way in turn."""
    amount = 2 * unit(coarsest_dtype(part))
    coordinates = part.op.values_of(replayable.COORDINATES)
    largest: Outputs = {}
    for pushed in coordinates or [value for value in part.inputs if is_inexact(value.dtype)]:
        tensor = as_float64(pushed.peek())
        # One axis at a time, since a push along a diagonal may cancel.
        steps = 2 * torch.eye(tensor.shape[-1]).double() if coordinates else [tensor]
        for step, sign in product(steps, (-amount, amount)):
            probe = functools.partial(_replay_from, part, {pushed: tensor + sign * step})
            for at, change in _changes(want, probe).items():
                largest[at] = largest[at].maximum(change) if at in largest else change
    return largest


def as_rows(tensor: Tensor) -> Tensor:
    """With trailing dimensions merged until a row has eight elements."""
    width = 1
    for size in reversed(tensor.shape):
        width *= size if width < 8 else 1
    return tensor.reshape(-1, width)


def pooled(change: Tensor, least: Tensor | float, *, across_rows: bool = True) -> Tensor:
    """Probes miss some elements by luck, and cancellation inside the op always."""
    rows = as_rows(change)
    floor = rows.mean(-1, keepdim=True).clamp_min(rows.mean() * across_rows)
    return rows.maximum(floor).view(change.shape).clamp_min(least)
