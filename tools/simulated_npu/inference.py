"""The ops that vllm-ascend's models run, with op-plugin's schemas less some unused arguments.

They work token by token in float32, and refuse what op-plugin's pages say that the device does.
"""

import torch
from torch.nn import functional as F

from simulated_npu.dispatch import by_name, define, kernel

UNWRITTEN = 7.0  # what memory holds that a kernel leaves alone


def op(schema, namespace="npu", *, writes=()):
    """Its kernel takes the arguments by name. It also `writes` some, undeclared."""
    defined = define(schema, namespace)

    def register(compute):
        kernel(defined, lambda *a, **k: compute(**by_name(defined, a, k)), writes=writes)

    return register


def _require(condition, text):
    if not condition:
        raise RuntimeError(text)


def _in_16_bits(*tensors):
    _require(all(t.dtype in (torch.float16, torch.bfloat16) for t in tensors), "16-bit only")


def _attend(query, keys, values, scale):
    """One token's `[heads, size]`, over `[length, shared heads, size]`."""
    q, k, v = query[:, None].float(), *(t.transpose(0, 1).float() for t in (keys, values))
    return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)[:, 0]


def _from_blocks(cache, blocks, length, heads):
    size = cache.shape[1]
    return torch.stack(
        [cache[blocks[at // size], at % size].view(heads, -1) for at in range(length)]
    )


@op("""npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *,
    Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None, Tensor? block_table=None, int num_heads=1,
    float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647,
    str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, int block_size=0,
    bool softmax_lse_flag=False) -> (Tensor, Tensor)""")
def _infer_attention(query, key, value, atten_mask, block_table, sparse_mode, scale, **options):
    _in_16_bits(query, key, value)
    _require(all(t.is_contiguous() for t in (query, key, value)), "contiguous only")
    _require(options["input_layout"] == "TND" and sparse_mode in (0, 3), "not simulated")
    _require(not sparse_mode or atten_mask.shape[-2:] == (2048, 2048), "the mask is 2048 by 2048")
    _require(block_table is None or options["block_size"] % 128 == 0, "blocks of 128")
    out, heads = torch.full_like(query, UNWRITTEN), options["num_key_value_heads"] or query.shape[1]
    starts, ends = [0, *options["actual_seq_lengths"]], [0, *options["actual_seq_lengths_kv"]]
    for row, stop in enumerate(starts[1:]):
        k, v = (
            t[ends[row] : ends[row + 1]]
            if block_table is None
            else _from_blocks(t, block_table[row], ends[row + 1], heads)
            for t in (key, value)
        )
        for token in range(starts[row], stop):
            seen = len(k) - (stop - 1 - token) * (sparse_mode == 3)
            out[token] = _attend(query[token], k[:seen], v[:seen], scale)
    return out, torch.zeros(1)


@op(
    """_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *,
    Tensor? workspace=None) -> ()""",
    "atb",
)
def _paged_attention(query, key_cache, value_cache, block_table, context_lens, out, **options):
    for row, length in enumerate(context_lens.tolist()):
        where = block_table[row], length, options["num_kv_heads"]
        k, v = (_from_blocks(cache, *where) for cache in (key_cache, value_cache))
        out[row] = _attend(query[row], k, v, options["scale_value"])


@op(
    """_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache,
    Tensor(b!) value_cache, Tensor slot_indices) -> ()""",
    "atb",
)
def _reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    for token, slot in enumerate(slot_indices.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key[token], value[token]


def _turned(low, high, cos, sin):
    (cos_low, cos_high), (sin_low, sin_high) = cos.float().chunk(2, -1), sin.float().chunk(2, -1)
    return torch.cat([low * cos_low - high * sin_low, high * cos_high + low * sin_high], -1)


@op(
    """npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin,
    str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)""",
    writes=("query", "key"),
)
def _apply_rotary(query, key, cos, sin, layout, rotary_mode):
    _require(query.shape[-1] in (64, 128) and cos.shape[-2] == 1, "heads of 64 or 128, one table")
    _require(layout in ("BSND", "TND") and rotary_mode == "half", "only on Ascend 950")
    return tuple(x.copy_(_turned(*x.float().chunk(2, -1), cos, sin)) for x in (query, key))


@op(
    """npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,
    Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None,
    float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    writes=("k_cache", "ckv_cache"),
)
def _norm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, **options):
    _in_16_bits(kv, gamma)
    _require(kv.shape[-1] == 576 and index.dtype == torch.int64, "512 and 64 features")
    _require(options["cache_mode"] == "PA", "not simulated")
    normed = F.rms_norm(kv[..., :512].float(), [512], gamma.float(), epsilon).to(kv.dtype)
    turned = _turned(kv[..., 512::2].float(), kv[..., 513::2].float(), cos, sin).to(kv.dtype)
    for token, slot in enumerate(index.tolist()):
        if slot >= 0:
            place = divmod(slot, k_cache.shape[1])
            k_cache[place], ckv_cache[place] = (
                turned.view(-1, 64)[token],
                normed.view(-1, 512)[token],
            )
    if not options["is_output_kv"]:
        turned, normed = (torch.full_like(t, UNWRITTEN) for t in (turned, normed))
    return k_cache, ckv_cache, turned, normed


@op("""npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, int k_group=1,
    int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False,
    float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)""")
def _gating(x, k, bias, k_group, group_count, group_select_mode, norm_type, **options):
    _require(x.dim() == 2 and x.shape[1] // group_count > 2, "over two experts in a group")
    normed, picks = x.float().sigmoid() if norm_type else x.float().softmax(-1), []
    for row in normed + (0 if bias is None else bias):
        groups = torch.arange(len(row)).view(group_count, -1).tolist()
        groups.sort(key=lambda g: -sum(sorted(row[g].tolist())[-1 - group_select_mode :]))
        allowed = [expert for group in groups[:k_group] for expert in group]
        picks.append(sorted(allowed, key=lambda expert: -row[expert])[:k])
    weights = normed.gather(1, experts := torch.tensor(picks))
    weights = weights / (weights.sum(1, keepdim=True) + options["eps"]) if norm_type else weights
    normed = normed if options["out_flag"] else torch.full_like(normed, UNWRITTEN)
    return (weights * options["routed_scaling_factor"]).to(x.dtype), experts.int(), normed


@op("""npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,
    Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,
    int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,
    int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0)
    -> (Tensor, Tensor, Tensor, Tensor)""")
def _init_routing(x, expert_idx, expert_num, active_expert_range, **options):
    _require(expert_idx.dtype == torch.int32, "the experts are int32")
    rows = x.new_full((expert_idx.numel(), x.shape[1]), UNWRITTEN)
    places, ends, taken = torch.full_like(expert_idx, -1), [], 0
    for expert in range(*(active_expert_range or [expert_num])):
        for token, choice in (expert_idx == expert).nonzero().tolist():
            rows[taken], places[token, choice] = x[token], taken
            taken += 1
        ends.append(taken)
    counts = torch.tensor([0, *ends]).diff() if options["expert_tokens_num_type"] else ends
    return rows, places.flatten(), torch.as_tensor(counts), torch.full([len(rows)], UNWRITTEN)


@op("""npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,
    bool padded_mode=False, int[]? restore_shape=None) -> Tensor""")
def _unpermute(permuted_tokens, sorted_indices, probs, **_):
    _require(bool((sorted_indices >= 0).all()), "a place is never negative")
    places = sorted_indices.view(probs.shape)
    rows = (p.float() @ permuted_tokens[at].float() for p, at in zip(probs, places, strict=True))
    return torch.stack(list(rows)).to(permuted_tokens.dtype)


@op("""npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,
    Tensor[]? scale=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, Tensor? group_list=None, int? split_item=0,
    int? group_type=None, int? group_list_type=0, int? act_type=0) -> Tensor[]""")
def _grouped_matmul(x, weight, group_list, group_list_type, split_item, group_type, **_):
    _require(split_item in (2, 3) and group_type == 0, "not simulated")
    _require(group_list.dtype == torch.int64, "the groups are int64")
    out = x[0].new_full((len(x[0]), weight[0].shape[-1]), UNWRITTEN)
    counts = group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))
    for row, expert in enumerate(torch.repeat_interleave(counts).tolist()):
        out[row] = x[0][row].float() @ weight[0][expert].float()
    return [out]


@op("npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None) -> (Tensor, Tensor)")
def _dynamic_quant(input, smooth_scales):
    _in_16_bits(input)
    x = input.float() * (1 if smooth_scales is None else smooth_scales.float())
    largest = x.abs().amax(-1, keepdim=True)
    return (x * (127 / largest)).round().to(torch.int8), largest[..., 0] / 127


@op("""npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,
    Tensor? pertoken_scale=None, Tensor? bias=None, ScalarType? output_dtype=None) -> Tensor""")
def _quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype, **_):
    _require(x1.dtype == x2.dtype == torch.int8, "both are int8")
    early = bias if bias is not None and bias.dtype == torch.int32 else 0
    out = (x1.int() @ x2.int() + early) * scale.float() * pertoken_scale[:, None]
    return (out if bias is None or early is bias else out + bias).to(output_dtype)
