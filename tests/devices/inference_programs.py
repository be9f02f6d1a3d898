"""A decoder's steps with Ascend's inference ops, and by hand on the CPU."""

import torch
from torch.nn import functional as F

import opdiff

npu, atb = torch.ops.npu, torch.ops.atb


def draw(device, *shapes):
    return [torch.randn(shape).bfloat16().to(device) for shape in shapes]


def ints(device, numbers, dtype=torch.int32):
    return torch.tensor(numbers, dtype=dtype).to(device)


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def attend(q, k, v, is_causal):
    heads = (t.transpose(0, 1) for t in (q, k, v))
    found = F.scaled_dot_product_attention(*heads, is_causal=is_causal, scale=0.1, enable_gqa=True)
    return found.transpose(0, 1)


def attention(device):
    """Two prompts of three and two tokens, and one token of padding. Then a step of decoding."""
    q, k, v, cos, sin, last = draw(
        device, (6, 4, 64), *[(6, 2, 64)] * 2, *[(6, 1, 64)] * 2, (2, 4, 64)
    )
    if device == "cpu":
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        spans = slice(0, 3), slice(3, 5)
        prefill = torch.cat([attend(q[s], k[s], v[s], True) for s in spans])
        step = torch.cat([attend(last[n, None], k[s], v[s], False) for n, s in enumerate(spans)])
        return opdiff.result("out", [prefill, step])
    caches = [torch.zeros(2, 128, 2, 64, dtype=torch.bfloat16).to(device) for _ in range(2)]
    table, mask = (
        ints(device, [[1], [0]]),
        torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device),
    )
    npu.npu_apply_rotary_pos_emb(q, k, cos, sin, "TND")
    atb._npu_reshape_and_cache(k, v, *caches, ints(device, [128, 129, 130, 0, 1, -1]))
    lengths = {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": [3, 2], "block_size": 128}
    heads = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.1, "input_layout": "TND"}
    flat = (cache.view(2, 128, -1) for cache in caches)
    prefill, _ = npu.npu_fused_infer_attention_score(
        q, *flat, atten_mask=mask, block_table=table, sparse_mode=3, **lengths, **heads
    )
    step = torch.empty_like(last)
    atb._npu_paged_attention(last, *caches, 2, 4, 0.1, table, ints(device, [3, 2]), step)
    return opdiff.result("out", [prefill[:5], step])


def latent_cache(device):
    kv, gamma, cos, sin = draw(device, (3, 1, 1, 576), (512,), *[(3, 1, 1, 64)] * 2)
    caches = [torch.zeros(2, 4, 1, size, dtype=torch.bfloat16).to(device) for size in (64, 512)]
    slots = ints(device, [5, 0, 2], torch.int64)
    if device == "cpu":
        paired = torch.cat([kv[..., 512::2], kv[..., 513::2]], -1)
        made = rotate(paired, cos, sin), F.rms_norm(kv[..., :512], [512], gamma, 1e-5)
        for cache, rows in zip(caches, made, strict=True):
            cache.view(8, -1)[slots] = rows.view(3, -1)
    else:
        npu.npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, slots, *caches, cache_mode="PA")
    opdiff.result("caches", [cache * 2 for cache in caches])


def experts(device):
    """This rank holds the first 12 of 16 experts."""
    x, weight = draw(device, (6, 32), (12, 32, 24))
    logits, bias = torch.randn(6, 16).to(device), (torch.randn(16) / 4).to(device)
    if device == "cpu":
        scores = (logits.sigmoid() + bias).view(6, 4, 4)
        losers = scores.topk(2).values.sum(-1).topk(2, largest=False).indices
        chosen = scores.scatter(1, losers[..., None].expand(-1, -1, 4), -9.0).flatten(1).topk(3)[1]
        shares = logits.sigmoid().gather(1, chosen)
        shares = shares / shares.sum(1, keepdim=True) * (chosen < 12)
        each = torch.einsum("th,tkho->tko", x, weight[chosen.clamp(max=11)])
        return opdiff.result("out", (each * shares[..., None]).sum(1).bfloat16())
    grouping = {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1}
    shares, chosen, _ = npu.npu_moe_gating_top_k(logits, 3, bias=bias, **grouping)
    counting = {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    rows, places, counts, _ = npu.npu_moe_init_routing_v2(
        x, chosen, expert_num=16, active_expert_range=[0, 12], **counting
    )
    grouped = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    (rows,) = npu.npu_grouped_matmul([rows], [weight], **grouped)
    return opdiff.result(
        "out", npu.npu_moe_token_unpermute(rows, places.abs(), shares * (chosen < 12))
    )


def quantised(device, rounds=True):
    (x,), scale = draw(device, (6, 32)), (torch.rand(24) / 100).to(device)
    weight, bias = torch.randint(-127, 128, (32, 24)), torch.randint(-999, 999, (24,))
    weight, bias = weight.to(device, torch.int8), bias.to(device, torch.int32)
    if not rounds:
        step = x.float().abs().amax(-1, keepdim=True) / 127
        out = ((x.float() @ weight.float() + bias * step) * scale).bfloat16()
    elif device == "cpu":
        step = x.float().abs().amax(-1, keepdim=True) / 127
        codes = (x.float() / step).round().to(torch.int8)
        out = ((torch._int_mm(codes, weight) + bias) * scale * step).bfloat16()
    else:
        codes, step = npu.npu_dynamic_quant(x)
        options = {"pertoken_scale": step, "bias": bias, "output_dtype": torch.bfloat16}
        out = npu.npu_quant_matmul(codes, weight, scale, **options)
    opdiff.result("out", out)


def _grow(tensor):
    tensor.copy_(tensor.float() * 1.1)


def _shift_rows(tensor):
    tensor.copy_(tensor.roll(1, 0))


# Each op's program, the result or the argument to spoil, and how.
FAULTS = {
    "npu::npu_apply_rotary_pos_emb": (attention, 1, _grow),
    "atb::_npu_reshape_and_cache": (attention, "value_cache", _shift_rows),
    "npu::npu_fused_infer_attention_score": (attention, 0, _grow),
    "atb::_npu_paged_attention": (attention, "out", _grow),
    "npu::npu_kv_rmsnorm_rope_cache": (latent_cache, 1, _grow),
    "npu::npu_moe_gating_top_k": (experts, 1, _shift_rows),
    "npu::npu_moe_init_routing_v2": (experts, 1, _shift_rows),
    "npu::npu_grouped_matmul": (experts, 0, _grow),
    "npu::npu_moe_token_unpermute": (experts, 0, _grow),
    "npu::npu_dynamic_quant": (quantised, 0, lambda codes: codes.copy_(codes // 2)),
    "npu::npu_quant_matmul": (quantised, 0, _grow),
}


def record(program, device, path):
    torch.manual_seed(0)
    with torch.inference_mode(), opdiff.record(path):
        program(device)
    return path


def record_with_fault(name, path):
    from simulated_npu.dispatch import by_name

    (namespace, op), (program, which, spoil) = name.split("::"), FAULTS[name]
    real = torch.library.get_kernel(name, "PrivateUse1")

    def faulty(keys, *args, **kwargs):
        result = real.call_boxed(keys, *args, **kwargs)
        named = by_name(getattr(getattr(torch.ops, namespace), op).default, args, kwargs)
        found = named if isinstance(which, str) else [result] if torch.is_tensor(result) else result
        spoil(host := found[which].cpu())
        found[which].copy_(host)
        return result

    with torch.library._scoped_library(namespace, "IMPL") as library:
        library.impl(op, faulty, "PrivateUse1", with_keyset=True)
        record(program, "npu", path)


if __name__ == "__main__":
    import simulated_npu  # noqa: F401

    for each in (attention, latent_cache, experts, quantised):
        record(each, "npu", f"{each.__name__}.h5")
    for name in FAULTS:
        record_with_fault(name, f"{name.partition('::')[2]}.h5")
