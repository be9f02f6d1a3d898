"""How far the results of a healthy pair have drifted, and whose rounding that is."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from opdiff._findings import SIDES, Contribution, Drift, Side
from opdiff._judge.dataflow import Dataflow, TooManyOps
from opdiff._judge.lineage import on_sides
from opdiff._judge.metrics import differences, norm
from opdiff._judge.replay import CannotReplay, Part, obstacle, replay
from opdiff._judge.results import ResultPair
from opdiff._ops.numbers import as_float64
from opdiff._trace import Frame, Value, Version

_SHOWN = 5
_SMALLEST_SHARE = 0.02
# Finding the shares takes a float64 forward and backward pass on each side, with whole tensors.
_MOST_OPS, _MOST_ELEMENTS = 20_000, 1 << 26
# Drift below this is float32's own noise, and is explained only where that is quick.
_SLIGHT, _QUICK_OPS, _QUICK_ELEMENTS = 1e-4, 1000, 1 << 24


def drift_per_step(
    results: Sequence[ResultPair], zeros: Collection[ResultPair]
) -> tuple[Drift, ...]:
    steps: defaultdict[int, list[ResultPair]] = defaultdict(list)
    for result in results:
        if result not in zeros:
            steps[result.step].append(result)
    drifts = []
    # A last `loss.item()` or a log line makes a step of its own, which holds no result.
    named = {step: found for step, found in steps.items() if any(r.kind != "end" for r in found)}
    for step, found in sorted((named or steps).items()):
        outputs, gradients = _outputs(found), [r for r in found if r.kind == "gradient"]
        worst = max((result.gap for result in outputs), default=None)
        drifts.append(Drift(step, worst, _joint_gap(gradients) if gradients else None))
    return tuple(drifts)


def _outputs(results: Sequence[ResultPair]) -> list[ResultPair]:
    return [r for r in results if r.kind == "output"] or [r for r in results if r.kind == "end"]


def _joint_gap(gradients: list[ResultPair]) -> float:
    """All gradients as one vector, which is how an optimizer sees them."""
    if not any(result.gap for result in gradients):
        return 0.0
    apart = size = 0.0
    for result in gradients:
        if result.gap == math.inf:
            return math.inf
        apart, size = math.hypot(apart, result.gap * result.size), math.hypot(size, result.size)
    return apart / size if size else 1.0


def contributions(
    flows: dict[Side, Dataflow], results: Sequence[ResultPair], zeros: Collection[ResultPair]
) -> tuple[Contribution, ...]:
    """For the output that drifted most in the first step that drifts. Shares are first-order."""
    usable = [r for r in results if r not in zeros and 0 < r.gap < math.inf]
    first = [r for r in usable if r.step == min(result.step for result in usable)]
    outputs = [r for r in _outputs(first) if all(v.dtype.is_floating_point for v in r.values)]
    if not outputs:
        return ()
    result = max(outputs, key=lambda result: result.gap)
    is_slight = result.gap < _SLIGHT
    try:
        limit = _QUICK_OPS if is_slight else _MOST_OPS
        routes = [_route(flows[side], value, limit) for side, value in on_sides(result.values)]
    except TooManyOps:
        return ()
    elements = sum(v.numel for parts in routes for part in parts for v in part.dependencies)
    if is_slight and elements > _QUICK_ELEMENTS:
        return ()
    reference, candidate = result.values
    direction = differences(reference.peek(), candidate.peek().reshape(reference.shape))[2]
    direction = direction / norm(direction) ** 2
    shares: Counter[tuple[str, Side, Frame | None]] = Counter()
    for side, parts, value, sign in zip(SIDES, routes, result.values, (-1, 1), strict=True):
        for part, share in _shares(parts, value, direction.reshape(value.shape)):
            shares[part.op.name, side, part.op.source] += sign * share  # type: ignore[assignment]
    if any(abs(share) > 2 for share in shares.values()):  # too far from linear to mean anything
        return ()
    return tuple(
        Contribution(*key, share)
        for key, share in shares.most_common(_SHOWN)
        if share >= _SMALLEST_SHARE
    )


def _route(flow: Dataflow, result: Value, limit: int) -> list[Part]:
    step = writer.step if (writer := flow.writer(result)) else 0
    parts = flow.ancestors([result], lambda part: part.op.step >= step, limit)
    if any(v.numel > _MOST_ELEMENTS for part in parts for v in (*part.inputs, *part.output_values)):
        raise TooManyOps
    return parts


def _shares(parts: list[Part], result: Value, direction: Tensor) -> Iterator[tuple[Part, float]]:
    """Each op's own rounding error, dotted with the result's sensitivity to that op's output."""
    rounds = [
        any(v.dtype != torch.float64 and v.dtype.is_floating_point for v in p.output_values)
        for p in parts
    ]
    if not any(rounds):
        return
    with torch.enable_grad():
        memory = _differentiable(result)
        (seed,) = _gradients([result.window(memory)], [direction], [memory])
    sensitivity: dict[Version, Tensor] = {result.version: seed}
    for part in reversed(parts[rounds.index(True) :]):
        if not obstacle(part.op) and any(v.version in sensitivity for v in part.output_values):
            try:
                yield part, _pull_back(part, sensitivity)
            except (CannotReplay, RuntimeError):  # an op without a derivative ends this path
                continue


def _gradients(outputs: list[Tensor], weights: list[Tensor], of: list[Tensor]) -> Sequence[Tensor]:
    """Through a scalar, since giving autograd the weights makes it import sympy."""
    with torch.enable_grad():
        terms = [(output * weight).sum() for output, weight in zip(outputs, weights, strict=True)]
    return torch.autograd.grad(terms, of, allow_unused=True)


def _differentiable(value: Value) -> Tensor:
    return value.read_memory().to(torch.float64, copy=True).requires_grad_()


def _pull_back(part: Part, sensitivity: dict[Version, Tensor]) -> float:
    op = part.op
    computed = [
        v for v in part.inputs if v.writer is not None and v.dtype.is_floating_point and v.numel
    ]
    memories = {value.version: _differentiable(value) for value in computed}
    with torch.enable_grad():
        exact = replay(part, lambda v: v.window(memories[v.version]) if v in computed else v.peek())
    share, outputs, weights = 0.0, [], []
    earlier = {after: op.input_values[before] for before, after in op.written.items()}
    for position, tensor in exact.items():
        value = op.output_values[position]
        if (
            not value.dtype.is_floating_point
            or (whole := sensitivity.pop(value.version, None)) is None
        ):
            continue
        weight = value.window(whole).clone()
        error = (as_float64(value.peek()) - tensor.detach()).nan_to_num_(0, 0, 0)
        share += float((weight * error).nan_to_num_(0, 0, 0).sum())
        if tensor.requires_grad:
            outputs.append(tensor)
            weights.append(weight)
        if position in earlier and not value.fills_storage:
            value.window(whole).zero_()
            _accumulate(sensitivity, earlier[position].version, whole)
    if outputs:
        pulled = _gradients(outputs, weights, list(memories.values()))
        for version, gradient in zip(memories, pulled, strict=True):
            if gradient is not None:
                _accumulate(sensitivity, version, gradient.nan_to_num(0, 0, 0))
    return share


def _accumulate(sensitivity: dict[Version, Tensor], version: Version, addition: Tensor) -> None:
    sensitivity[version] = sensitivity[version] + addition if version in sensitivity else addition
