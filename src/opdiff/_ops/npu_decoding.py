"""Ascend's attention over a key-value cache, and the ops that rotate keys and fill that cache.

Read from Ascend/op-plugin (517f2e7). A page is `docs/zh/custom_APIs/torch_npu/torch_npu-OP.md`, and
a test lies in `test/test_custom_ops`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.attention import EVERYTHING, Attention, Band
from opdiff._ops.npu import rotated
from opdiff._trace import Op

_MOST_ELEMENTS = 1 << 29
_MOST_SCORES = 1 << 32
_LAYOUTS = ("BSH", "BSND", "BNSD", "TND", "NTD", "NBSD")
_FIRST_NAMES = {  # of the arguments that `_v2` renames
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
}
_ATTENTION_TENSORS = (
    *("query", "key", "value", "query_rope", "key_rope", "atten_mask", "block_table"),
    *("learnable_sink", "workspace", "attention_out", "softmax_lse"),
)


def _as_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view. Sequences that are packed along T make one batch row."""
    if layout == "BSH":
        tensor, layout = tensor.unflatten(-1, (heads, -1)), "BSND"
    elif "T" in layout:
        tensor, layout = tensor[None], "B" + layout.replace("T", "S")
    return tensor.permute([layout.index(axis) for axis in "BNSD"])


def _paged(cache: Tensor, blocks: Tensor, length: int, heads: int) -> Tensor:
    """One sequence as `[heads, length, size]`. Blocks are BsH, NBsD, or that tiled as NZ."""
    size = cache.shape[1 if cache.dim() == 3 else -2]
    pages = cache[blocks[: math.ceil(length / size)].long()]
    if cache.dim() == 3:
        pages = pages.unflatten(-1, (heads, -1)).transpose(1, 2)
    elif cache.dim() == 5:
        pages = pages.transpose(2, 3).flatten(-2)
    return pages.transpose(0, 1).flatten(1, 2)[:, :length]


def _stretches(
    lengths: list[int] | None, tensor: Tensor, batch: int, is_packed: bool
) -> list[tuple[int, slice]]:
    """Each sequence's batch row and positions. Packed lengths are cumulative."""
    if is_packed:
        return [(0, slice(*ends)) for ends in itertools.pairwise([0, *(lengths or ())])]
    lengths = lengths or [tensor.shape[2]]
    return [(row, slice(0, lengths[row if len(lengths) > 1 else 0])) for row in range(batch)]


def _cached(name: str, options: dict[str, Any], layout: str, count: int) -> Iterator[Tensor]:
    """Each sequence's keys or values. With a block table, the lengths are never cumulative."""
    heads = options["num_key_value_heads"] or options["num_heads"]
    lengths, table = options["actual_seq_lengths_kv"], options["block_table"]
    if table is None:
        whole = _as_bnsd(options[name], layout, heads)
        for row, positions in _stretches(lengths, whole, count, "T" in layout):
            yield whole[row, :, positions]
        return
    for row in range(count):
        yield _paged(options[name], table[row], lengths[row if len(lengths) > 1 else 0], heads)


def _masking(
    options: dict[str, Any], row: int, queries: int, keys: int, is_decoding: bool
) -> tuple[Tensor | None, Band]:
    """One query for each batch row ignores the sparse mode. Modes 2 to 4 only name their band."""
    mask, mode, surplus = options["atten_mask"], options["sparse_mode"], keys - queries
    if mask is None:
        return None, EVERYTHING
    if is_decoding or mode in (0, 1):
        mask = mask[:, None] if is_decoding and mask.dim() == 2 else mask
        mask = mask if mask.dim() == 2 else mask[row if len(mask) > 1 else 0]
        return mask[..., :queries, :keys].bool(), EVERYTHING
    if mode == 4:
        return None, (surplus - options["pre_tokens"], surplus + options["next_tokens"])
    return None, (-math.inf, surplus * (mode == 3))


def _infer_attention(recorded: Op, **arguments: Any) -> Tensor:
    """The page of the op, and `op_plugin/ops/opapi/FusedInferAttentionScoreKernelNpuOpApi.cpp`."""
    options = {_FIRST_NAMES.get(name, name): item for name, item in arguments.items()}
    layout, _, out_layout = options["input_layout"].partition("_")
    heads, has_rope = options["num_heads"], options.get("query_rope") is not None
    parts = [options[name] for name in ("query", "query_rope")[: 1 + has_rope]]
    query = torch.cat([_as_bnsd(part, layout, heads) for part in parts], -1)
    is_decoding = query.shape[2] == 1 and "T" not in layout and not has_rope
    own = None if is_decoding else options["actual_seq_lengths"]
    sequences = _stretches(own, query, len(query), "T" in layout)
    names = ("value", "key", "key_rope")[: 2 + has_rope]
    cached = zip(*(_cached(name, options, layout, len(sequences)) for name in names), strict=True)
    sink = options.get("learnable_sink")
    # Padding has no defined result, so it stays as the kernel left it.
    result = recorded.output_values[0].peek().to(query.dtype, copy=True)
    target = _as_bnsd(result, out_layout or layout, heads)
    for (row, positions), (value, *keys) in zip(sequences, cached, strict=True):
        q, key = query[row, :, positions], torch.cat(keys, -1)
        hidden, band = _masking(options, row, q.shape[1], key.shape[1], is_decoding)
        extra = None if sink is None else sink.view(-1, 1, 1)
        attention = Attention(q, key, value, options["scale"], None, hidden, band, None, extra)
        if key.shape[1]:
            target[row, :, positions] = attention.forward()
    return result


def _paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, out: Tensor, **options: Any
) -> None:
    """`op_plugin/ops/atb/PagedAttentionAtb.cpp`, and `test_atb_paged_attention.py`."""
    out.copy_(options["recorded"].output_values[0].peek())
    heads, table = options["num_kv_heads"], options["block_table"]
    for row, length in enumerate(options["context_lens"].tolist()):
        caches = (cache.flatten(2) for cache in (key_cache, value_cache))
        key, value = (_paged(cache, table[row], length, heads) for cache in caches)
        if length:
            found = Attention(query[row, :, None], key, value, options["scale_value"]).forward()
            out[row] = found.view(out.shape[1:])


def _store(cache: Tensor, slots: Tensor, rows: Tensor, size: int, *, is_nz: bool = False) -> None:
    """Into blocks of `size` tokens. A negative slot is padding."""
    slots = slots.flatten().long()
    slots, rows = slots[slots >= 0], rows.reshape(len(slots), -1)[slots >= 0].to(cache.dtype)
    if is_nz:
        tile = 32 if cache.dtype == torch.int8 else 16
        tiles = cache.view(len(cache), -1, size, tile)
        tiles[slots // size, :, slots % size] = rows.unflatten(1, (-1, tile))
    else:
        cache.view(len(cache) * size, -1)[slots] = rows


def _fill_caches(key: Tensor, value: Tensor, **options: Any) -> None:
    """`test_atb_reshape_and_cache.py` and `test_scatter_pa_kv_cache.py`. The shape tells NZ."""
    slots = options["slot_indices" if "slot_indices" in options else "slot_mapping"]
    for rows, cache in ((key, options["key_cache"]), (value, options["value_cache"])):
        is_nz = options.get("cache_mode", cache.shape[2:] != rows.shape[1:]) in ("PA_NZ", True)
        _store(cache, slots, rows, cache.shape[1 + is_nz], is_nz=is_nz)


def _apply_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", **_: Any
) -> tuple[Tensor, ...]:
    """`op_plugin/ops/opapi/ApplyRotaryPosEmb*.cpp` writes both, though its schema is silent."""
    return tuple(x.copy_(x * cos + rotated(x, rotary_mode) * sin) for x in (query, key))


def _rotary_embedding(positions: Tensor, query: Tensor, key: Tensor, **options: Any) -> None:
    """`op_plugin/ops/atb/RopeAtb.cpp`: each row of the table is the cosines, then the sines."""
    halves = options["cos_sin_cache"][positions.flatten().long(), None].chunk(2, -1)
    mode = "half" if options["is_neox_style"] else "interleave"
    cos, sin = (h.repeat(1, 1, 2) if mode == "half" else h.repeat_interleave(2, -1) for h in halves)
    query, key = (x.view(len(cos), -1, options["head_size"]) for x in (query, key))
    _apply_rotary(query, key, cos, sin, mode)


def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> Tensor:
    """The page of the op: pairs are read side by side, and written half a head apart."""
    x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
    return x * cos + rotated(x, "half") * sin


def _norm_rotate_and_cache(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    """The page of the op, and `test_npu_kv_rms_norm_rope_cache.py`."""
    latent, positional = kv.split([len(gamma), cos.shape[-1]], -1)
    normed = latent * (latent.square().mean(-1, keepdim=True) + options["epsilon"]).rsqrt() * gamma
    made = _interleave_rope(positional, cos, sin), normed
    caches, mode = (options["k_cache"], options["ckv_cache"]), options["cache_mode"]
    size = caches[0].shape[2 if mode == "Norm" else 1]
    if mode == "Norm":  # each batch row has a cache of its own
        index = torch.where(index < 0, index, index + size * torch.arange(len(index))[:, None])
    for cache, rows in zip(caches, made, strict=True):
        _store(cache, index, rows, size, is_nz=mode == "PA_NZ")
    return made if options["recorded"].name.endswith("_v2") else (*caches, *made)


def uncovered(op: Op) -> str | None:
    arguments = op.arguments
    if "kv_rmsnorm" in op.name:
        is_plain = not any(map(op.values_of, ("k_rope_scale", "c_kv_scale", "v")))
        is_known = arguments.get("cache_mode") in ("Norm", "PA", "PA_BNSD", "PA_NZ")
        return None if is_plain and is_known else "a quantised or blockwise cache"
    if op.values_of("compress_lens") or op.values_of("seq_lens"):
        return "a compressed cache"
    if "attention" not in op.name:
        return None
    if "infer" in op.name:
        if any(op.values_of(name) for name in arguments if name not in _ATTENTION_TENSORS):
            return "quantising, padding, a prefix or a position bias"
        layouts = str(arguments.get("input_layout")).split("_")
        if not set(layouts) <= set(_LAYOUTS) or arguments.get("sparse_mode") not in range(5):
            return "a layout or sparse mode with no reference"
    return _too_large(op)


def _too_large(op: Op) -> str | None:
    """A block table may name one block many times."""
    queries, keys = op.values_of("query"), op.values_of("key") + op.values_of("key_cache")
    if not (queries and keys and queries[0].numel and keys[0].numel and keys[0].shape):
        return "malformed arguments"
    held, sequences = keys[0].numel, 1
    for table in op.values_of("block_table"):
        held = math.prod(keys[0].shape[1:]) * math.prod(table.shape[1:])
        sequences = math.prod(table.shape[:1]) or 1
    work = queries[0].numel * held // sequences // math.prod(keys[0].shape[-1:])
    return "too large" if held > _MOST_ELEMENTS or work > _MOST_SCORES << 10 else None


FORMULAS: dict[str, Callable[..., Any]] = {
    "npu.npu_fused_infer_attention_score": _infer_attention,
    "npu.npu_fused_infer_attention_score_v2": _infer_attention,
    "atb._npu_paged_attention": _paged_attention,
    "atb._npu_reshape_and_cache": _fill_caches,
    "npu.npu_scatter_pa_kv_cache": _fill_caches,
    "npu.npu_apply_rotary_pos_emb": _apply_rotary,
    "atb._npu_rotary_embedding": _rotary_embedding,
    "npu.npu_interleave_rope": _interleave_rope,
    "npu.npu_kv_rmsnorm_rope_cache": _norm_rotate_and_cache,
    "npu.npu_kv_rmsnorm_rope_cache_v2": _norm_rotate_and_cache,
}
