"""Ascend's ops for mixtures of experts, and its quantised products.

Read from Ascend/op-plugin (517f2e7): each op's page in `docs/zh/custom_APIs/torch_npu`, and the
tests in `test/test_custom_ops` that are named below.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op

_MOST_ELEMENTS = 1 << 29
_TIE = 4  # roundings, within which a choice may go either way


def _as_recorded(recorded: Op, position: int, dtype: torch.dtype | None = None) -> Tensor:
    """For what has several right answers, or none."""
    given = recorded.output_values[position].peek()
    return given.to(dtype or given.dtype, copy=True)


def _chosen(scores: Tensor, k: int, recorded: Op, is_open: Tensor | None = None) -> Tensor:
    """The best `k` of each row, or the kernel's own where those are as good, or `is_open`."""
    best, own = scores.detach().topk(k)
    theirs = _as_recorded(recorded, 1, torch.int64)
    valid = theirs.clamp(0, scores.shape[-1] - 1)
    is_near = _are_tied(scores.detach().gather(-1, valid), best, recorded).all(-1, keepdim=True)
    is_sound = ((theirs == valid).all(-1) & (theirs.sort().values.diff() > 0).all(-1))[..., None]
    return torch.where(is_sound & (is_near if is_open is None else is_near | is_open), theirs, own)


def _are_tied(a: Tensor, b: Tensor, recorded: Op) -> Tensor:
    return (a - b).abs() <= _TIE * max(unit(recorded.input_values[0].dtype), 1e-6) * b.abs()


def _gate(x: Tensor, k: int, bias: Tensor | None, recorded: Op, **options: Any) -> list[Tensor]:
    """`test_npu_moe_gating_topk.py`. The bias bears on the choice, and not on the weights."""
    is_sigmoid, kept = options["norm_type"] == 1, options["k_group"]
    normed = x.sigmoid() if is_sigmoid else x.softmax(-1)
    scores, is_open = normed if bias is None else normed + bias, None
    if options["group_count"] > kept:
        groups = scores.unflatten(-1, (options["group_count"], -1))
        merit = groups.topk(1 + options["group_select_mode"]).values.sum(-1, keepdim=True)
        ranked = merit.sort(1, descending=True).values
        is_open = _are_tied(ranked[:, kept], ranked[:, kept - 1], recorded)
        scores = groups.masked_fill(merit < ranked[:, kept - 1, None], -math.inf).flatten(1)
    weights = normed.gather(-1, experts := _chosen(scores, k, recorded, is_open))
    if is_sigmoid:
        weights = weights / (weights.sum(-1, keepdim=True) + options["eps"])
    return [weights * options["routed_scaling_factor"], experts.int(), normed]


def _gate_by_softmax(x: Tensor, k: int, recorded: Op, **_: Any) -> list[Tensor]:
    experts = _chosen(scores := x.softmax(-1), k, recorded)
    rows = torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape)
    return [scores.gather(-1, experts), experts.int(), rows.int()]


def _route(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int, **_: Any) -> Any:
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    active = min(active_num, len(x)) * expert_idx.shape[-1]
    return x[sources[:active] % len(x)], sources.argsort().int(), experts


def _route_v2(x: Tensor, expert_idx: Tensor, recorded: Op, **options: Any) -> list[Tensor]:
    """`test_npu_moe_init_routing_v2.py`. The rows past this rank's tokens are left unwritten."""
    first, stop = options["active_expert_range"] or (0, options["expert_num"])
    experts = expert_idx.flatten().long() - first
    is_here = (experts >= 0) & (experts < (stop - first if stop > 0 else math.inf))
    order = experts.masked_fill(~is_here, 1 << 40).argsort(stable=True)[: int(is_here.sum())]
    rows, places = _as_recorded(recorded, 0, x.dtype), _as_recorded(recorded, 1)
    rows[: len(order)] = x[order[: len(rows)] // expert_idx.shape[-1]]
    if options["row_idx_type"]:
        places[: len(order)] = order
    else:
        places.fill_(-1)[order] = torch.arange(len(order), dtype=places.dtype)
    if not options["expert_tokens_num_flag"]:
        return [rows, places]
    counts = _as_recorded(recorded, 2).zero_().index_add(0, experts[order], torch.ones_like(order))
    return [rows, places, counts if options["expert_tokens_num_type"] else counts.cumsum(0)]


def _permute(tokens: Tensor, indices: Tensor, recorded: Op, **_: Any) -> list[Tensor]:
    """`test_npu_moe_token_permute_and_unpermute.py`: it returns where each choice went."""
    order = indices.flatten().argsort(stable=True)
    sources = order[: recorded.output_values[0].shape[0]] // math.prod(indices.shape[1:])
    return [tokens[sources], order.argsort().int()]


def _unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, **_: Any
) -> Tensor:
    rows = permuted_tokens[sorted_indices.long()]
    return rows if probs is None else (rows.view(*probs.shape, -1) * probs[..., None]).sum(1)


def _finalize(expanded_permuted_rows: Tensor, scales: Tensor | None, **options: Any) -> Tensor:
    """`test_npu_moe_finalize_routing_v2.py`. A place of -1 is a token that was dropped."""
    k, places = 1 if scales is None else scales.shape[1], options["expanded_src_to_dst_row"].long()
    places = places.view(-1, k) if options["drop_pad_mode"] in (2, 3) else places.view(k, -1).T
    terms = expanded_permuted_rows.flatten(0, -2)[places].masked_fill(places[..., None] < 0, 0)
    if options["bias"] is not None:
        terms = terms + options["bias"][options["export_for_source_row"].long()]
    total = (terms if scales is None else terms * scales[..., None]).sum(1)
    return sum((options[name] for name in ("skip1", "skip2") if options[name] is not None), total)


def _dequantised(
    product: Tensor,
    scale: Tensor | None,
    per_token: Tensor | None,
    bias: Tensor | None,
    recorded: Op,
) -> Tensor:
    """An integer bias is added before the scales, and a floating one after.

    The device has no float64, so such a bias is a twin's stand-in for an integer one.
    """
    if bias is not None and recorded.values_of("bias")[0].dtype in (torch.int32, torch.float64):
        product, bias = product + bias, None
    product = product if scale is None else product * scale
    product = product if per_token is None else product * per_token[:, None]
    return product if bias is None else product + bias


def _quant_matmul(x1: Tensor, x2: Tensor, scale: Tensor, **options: Any) -> Tensor:
    product = x1.double() @ x2.double()
    return _dequantised(
        product, scale, options["pertoken_scale"], options["bias"], options["recorded"]
    )


def _dynamic_quant(input: Tensor, smooth_scales: Tensor | None, recorded: Op, **_: Any) -> Any:
    x = input if smooth_scales is None else input * smooth_scales
    scale = x.abs().amax(-1) / 127
    exact, theirs = (x / scale[..., None]).nan_to_num(0), _as_recorded(recorded, 0)
    if theirs.is_floating_point():  # in a twin, which leaves quantising out
        return exact, scale
    is_as_near = (theirs - exact).abs() <= 0.5 + 127 * 4 * _TIE * unit(torch.float32)
    return torch.where(is_as_near, theirs, exact.round().to(theirs.dtype)), scale


def _grouped_matmul(x: list[Tensor], weight: list[Tensor], recorded: Op, **options: Any) -> Any:
    """Groups of rows. Those past the last group are left unwritten."""
    weights, groups = _by_group(weight, 2), options["group_list"]
    ends = groups.tolist() if isinstance(groups, Tensor) else groups
    if len(x) > 1 or not ends:
        ends = list(itertools.accumulate(map(len, x)))
    elif options["group_list_type"] == 1:
        ends = list(itertools.accumulate(ends))
    names = ("scale", "bias", "antiquant_scale", "antiquant_offset")
    extras = [_by_group(options[name], 1) or [None] * len(weights) for name in names]
    rows, per_token = torch.cat(x), torch.cat(options["per_token_scale"] or [torch.empty(0)])
    products = []
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    for span, own, scale, bias, step, offset in zip(spans, weights, *extras, strict=True):
        own = own.double() if step is None else (own + (0 if offset is None else offset)) * step
        each = per_token[span] if len(per_token) else None
        products.append(_dequantised(rows[span].double() @ own, scale, each, bias, recorded))
    if options["split_item"] in (0, 1):
        return products
    return [torch.cat([*products, _as_recorded(recorded, 0, torch.float64)[ends[-1] :]])]


def _by_group(tensors: list[Tensor] | None, dims: int) -> list[Any]:
    """One for each group, whether they come as a list or stacked."""
    return [each for t in tensors or () for each in (t.unbind() if t.dim() > dims else [t])]


def uncovered(op: Op) -> str | None:
    get = op.arguments.get
    if any(map(op.values_of, ("offset", "finished", "tid2eid", "group_index", "y_scale"))):
        return "an optional tensor with no reference"
    if "matmul" in op.name and (why := _unknown_product(op)):
        return why
    is_dropping = op.name.endswith("routing_v2") and (get("drop_pad_mode") or op.values_of("scale"))
    if is_dropping or get("quant_mode", -1) not in (-1, "pertoken") or get("padded_mode"):
        return "quantised or padded routing"
    if get("renorm") or get("expert_tokens_num_type") == 2 or get("dst_type_max"):
        return "a mode with no reference"
    if op.name.endswith("dynamic_quant") and any(
        v.dtype != torch.int8 for v in op.output_values[:1]
    ):
        return "codes that are not int8"
    widths = [math.prod(value.shape[-1:]) for value in op.input_values] or [0]
    counts = [v.numel for v in op.input_values if v.dtype in (torch.int32, torch.int64)] or [0]
    rows = math.prod(op.input_values[0].shape[:-1]) if op.input_values else 0
    largest = rows * max(widths) if "matmul" in op.name else max(counts) * widths[0]
    return "too large" if largest > _MOST_ELEMENTS else None


def _unknown_product(op: Op) -> str | None:
    get = op.arguments.get
    factors = [v for name in ("x", "weight", "x1", "x2") for v in op.values_of(name)]
    scales = [v for name in ("scale", "pertoken_scale") for v in op.values_of(name)]
    is_packed = any(v.dtype != torch.int8 and v.dtype.itemsize == 1 for v in factors + scales)
    if is_packed or any(v.dtype == torch.int32 for v in factors) or get("weight_dtype"):
        return "codes that are not int8"
    if not all(is_inexact(value.dtype) for value in (*scales, *op.output_values)):
        return "packed scales or an integer result"
    most = 1 + ("grouped" in op.name)
    has_groups = any(len(v.shape) > most for v in scales + op.values_of("antiquant_scale"))
    is_other = get("group_type") == 2 or get("group_list_type") == 2 or get("act_type")
    return "a mode with no reference" if has_groups or is_other or get("group_sizes") else None


FORMULAS: dict[str, Callable[..., Any]] = {
    "npu.npu_moe_gating_top_k": _gate,
    "npu.npu_moe_gating_top_k_softmax": _gate_by_softmax,
    "npu.npu_moe_init_routing": _route,
    "npu.npu_moe_init_routing_v2": _route_v2,
    "npu.npu_moe_token_permute": _permute,
    "npu.npu_moe_token_unpermute": _unpermute,
    "npu.npu_moe_finalize_routing": _finalize,
    "npu.npu_grouped_matmul": _grouped_matmul,
    "npu.npu_quant_matmul": _quant_matmul,
    "npu.npu_dynamic_quant": _dynamic_quant,
}
