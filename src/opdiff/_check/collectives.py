"""Works out in float64 what a collective should have given one rank, from what all of them sent."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opdiff._check.replay import CannotReplay
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._findings import Metrics
from opdiff._graph.exchanges import Exchange
from opdiff._ops.collectives import REDUCTIONS
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, unit
from opdiff._trace import Op, Value

_ROUNDINGS = 2  # for each rank that a sum passes through


def _flat(values: Sequence[Value]) -> Tensor:
    if not values or any(v.skipped or v.state != "initialised" for v in values if v.numel):
        raise CannotReplay("its tensors were not stored")
    return torch.cat([as_comparable(value.peek()).reshape(-1) for value in values])


def _share(exchange: Exchange, sender: Op, sent: Tensor, count: int) -> Tensor:
    """The part of what one rank sent that is meant for this one."""
    if (share := exchange.share(sender, len(sent), count)) is None:
        raise CannotReplay("the ranks disagree about it")
    return sent[share.start : share.stop]


def _reduced(name: object, shares: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The exact result, and how far rounding may move each element."""
    if not isinstance(name, str) or name not in REDUCTIONS or len({len(s) for s in shares}) > 1:
        raise CannotReplay("its reduce op is unknown")
    total, *rest = (as_float64(share) if is_inexact(dtype) else share for share in shares)
    size = as_float64(total).abs()
    for share in rest:
        total, size = REDUCTIONS[name](total, share), size + as_float64(share).abs()
    if not is_inexact(dtype):
        return total // len(shares) if name == "avg" else total, torch.zeros(())
    info, scale = torch.finfo(dtype), len(shares) if name == "avg" else 1
    size = total.abs() if name == "product" else size
    allowed = len(shares) * (_ROUNDINGS * unit(dtype) * size + info.tiny) / scale
    # A partial sum may overflow, and backends differ on the maximum of NaNs.
    return total / scale, allowed.masked_fill(~(size < info.max), math.inf)


def _error(
    op: Op, exchange: Exchange, sent: list[tuple[Op, list[Value]]], outputs: Sequence[Value]
) -> Metrics | None:
    got, dtype = _flat(outputs), outputs[0].dtype
    shares = [_share(exchange, sender, _flat(values), len(got)) for sender, values in sent]
    if any(share.dtype != got.dtype for share in shares):
        raise CannotReplay("the ranks disagree about it")
    if "reduce_op" in op.arguments:
        exact, allowed = _reduced(op.arguments["reduce_op"], shares, dtype)
    else:
        exact, allowed = torch.cat(shares), torch.zeros(())
    if exact.shape != got.shape:
        raise CannotReplay("the ranks disagree about it")
    is_right = (got == exact) | (got.isnan() & exact.isnan()) | (allowed == math.inf)
    if is_inexact(dtype):
        is_right |= (as_float64(got) - exact).abs() <= allowed
    if is_right.all():
        return None
    shape = outputs[0].shape if len(outputs) == 1 else got.shape
    shown = torch.where(is_right, got.to(exact.dtype), exact)
    return measure(shown.reshape(shape), got.reshape(shape), Tolerance(0.0, 0.0))


def error_of(op: Op, exchange: Exchange, senders: Sequence[Op | None]) -> Metrics | None:
    """None if the result is right. Raises `CannotReplay`."""
    known = [sender for sender in senders if sender and not sender.raised]
    if len(known) < len(senders) or exchange.collective.pattern == "other":
        raise CannotReplay("what another rank sent is unknown")
    if any(each.arguments.get("reduce_op") != op.arguments.get("reduce_op") for each in known):
        raise CannotReplay("the ranks disagree about its reduce op")
    for part in exchange.parts(op):
        sent = [(sender, sender.values_of("input")[part]) for sender in known]
        try:
            if error := _error(op, exchange, sent, op.output_values[part]):
                return error
        except RuntimeError as refusal:  # a reduce op that this dtype does not have
            raise CannotReplay(f"replay raised {refusal}") from None
    return None
