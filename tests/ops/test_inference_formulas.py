"""The forms of Ascend's inference ops that the simulation lacks, against plain ops in float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from opdiff._ops.references import FORMULAS


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def call(name, *outputs, **arguments):
    """`outputs` are what the kernel is to have returned."""
    values = [SimpleNamespace(peek=t.clone, shape=t.shape, dtype=t.dtype) for t in outputs]
    recorded = SimpleNamespace(name=name, output_values=values, input_values=values)
    recorded.values_of = lambda _: [SimpleNamespace(dtype=torch.bfloat16)]
    return FORMULAS[name](**arguments, recorded=recorded)


def infer(like, **arguments):
    unset = ["atten_mask", "block_table", "actual_seq_lengths", "actual_seq_lengths_kv"]
    usual = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.3, "sparse_mode": 0}
    arguments = dict.fromkeys(unset) | usual | arguments
    return call("npu.npu_fused_infer_attention_score", torch.zeros_like(like), **arguments)


def sdpa(q, k, v, seen=None):
    return F.scaled_dot_product_attention(q, k, v, seen, scale=0.3, enable_gqa=True)


LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "NBSD": lambda t: t.transpose(0, 1),
}


@pytest.mark.parametrize("layout", ["BNSD", "BSH", "BNSD_BSND", "BSND_NBSD"])
@pytest.mark.parametrize("mode", [1, 2, 3, 4])
def test_attention_in_each_layout_and_sparse_mode(layout, mode):
    q, k, v, every = draw(2, 4, 3, 8), draw(2, 2, 5, 8), draw(2, 2, 5, 8), torch.ones(3, 5).bool()
    seen = [every.triu(1), every.tril(), every.tril(2), every.tril(2).triu(1)][mode - 1]
    given, wanted = (LAYOUTS[layout.split("_")[at]] for at in (0, -1))
    expected = wanted(sdpa(q, k, v, seen))
    tensors = {"query": given(q), "key": given(k), "value": given(v), "atten_mask": ~seen}
    band = {"pre_tokens": 1, "next_tokens": 0}
    assert_close(
        infer(expected, input_layout=layout, sparse_mode=mode, **tensors, **band), expected
    )


@pytest.mark.parametrize("is_nz", [False, True])
def test_decoding_from_blocks_with_a_rotary_part(is_nz):
    q, q_rope, k, k_rope = (
        draw(1, 4, 1, 32),
        draw(1, 4, 1, 16),
        draw(3, 2, 4, 32),
        draw(3, 2, 4, 16),
    )
    keys = torch.cat([k, k_rope], -1)
    keys = torch.cat([keys[2], keys[0]], 1)[None, :, :6]
    expected = sdpa(torch.cat([q, q_rope], -1), keys, keys[..., :32])
    if is_nz:
        k, k_rope = (t.unflatten(-1, (-1, 16)).transpose(2, 3) for t in (k, k_rope))
    tensors = {"query": q, "key": k, "value": k, "query_rope": q_rope, "key_rope": k_rope}
    paging = {"block_table": torch.tensor([[2, 0, 1]]), "actual_seq_lengths_kv": [6]}
    assert_close(infer(expected, input_layout="BNSD", **tensors, **paging), expected)


def test_a_tiled_cache_holds_what_a_plain_one_does():
    rows, slots = draw(3, 2, 16), torch.tensor([5, -1, 2])
    plain, tiled = torch.zeros(2, 2, 4, 2, 16).double(), torch.zeros(2, 2, 2, 4, 16).double()
    for (keys, values), mode in ((plain, "Norm"), (tiled, "PA_NZ")):
        caches = {"key_cache": keys, "value_cache": values, "cache_mode": mode}
        call("npu.npu_scatter_pa_kv_cache", key=rows, value=-rows, slot_mapping=slots, **caches)
    assert_close(plain[1].flatten(0, 1)[[5, 2]], -rows[[0, 2]])
    assert plain.count_nonzero() == 4 * 32
    assert_close(tiled.transpose(2, 3), plain)


@pytest.mark.parametrize("is_neox", [True, False])
def test_rotary_embedding_multiplies_complex_numbers(is_neox):
    query, key, angles, positions = draw(3, 16), draw(3, 8), draw(5, 4), torch.tensor([4, 0, 2])

    def as_complex(x):
        pairs = x.view(3, -1, 2, 4).mT if is_neox else x.view(3, -1, 4, 2)
        return torch.complex(pairs[..., 0], pairs[..., 1])

    expected = [as_complex(x) * (1j * angles[positions, None]).exp() for x in (query, key)]
    table = {"cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1), "head_size": 8}
    tensors = {"positions": positions, "query": query, "key": key}
    call("atb._npu_rotary_embedding", **tensors, **table, is_neox_style=is_neox)
    assert_close([as_complex(query), as_complex(key)], expected)


def test_routing_there_and_back_weights_each_token():
    x, logits, gains = draw(5, 8), draw(5, 6), draw(6)
    shares, chosen = logits.softmax(-1).topk(2)
    expected = x * (shares * gains[chosen]).sum(1, keepdim=True)
    gated = call("npu.npu_moe_gating_top_k_softmax", shares, chosen.flip(1), x=logits, k=2)
    assert_close(gated[:2], [shares, chosen.int()])
    choices = {"row_idx": gated[2], "expert_idx": gated[1], "active_num": 5}
    rows, places, experts = call("npu.npu_moe_init_routing", x=x, **choices)
    routed = {"expanded_permuted_rows": rows * gains[experts, None], "scales": shares}
    others = {"skip1": x, "skip2": None, "bias": None, "drop_pad_mode": 0}
    found = call("npu.npu_moe_finalize_routing", expanded_src_to_dst_row=places, **routed, **others)
    assert_close(found, expected + x)
    permuted, places = call("npu.npu_moe_token_permute", rows, tokens=x, indices=chosen)
    back = {"permuted_tokens": permuted * gains[experts, None], "sorted_indices": places}
    assert_close(call("npu.npu_moe_token_unpermute", **back, probs=shares), expected)


def test_a_tie_between_experts_may_go_either_way():
    logits = torch.tensor([[1.0, 3.0, 3.0, 0.0]], dtype=torch.float64)
    for theirs, right in ((1, [1]), (2, [2]), (0, [1, 2])):
        outputs = logits[:, :1], torch.tensor([[theirs]])
        assert call("npu.npu_moe_gating_top_k_softmax", *outputs, x=logits, k=1)[1].item() in right


def test_grouped_matmul_of_codes():
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((5, 8), (2, 8, 3)))
    scale, per_token, bias, experts = draw(2, 3), draw(5), draw(2, 3), [0, 0, 1, 1, 1]
    product = torch.einsum("tk,tkn->tn", x.double(), weight[experts].double())
    expected = product * scale[experts] * per_token[:, None] + bias[experts]
    factors = {"x": [x], "weight": [weight], "scale": [scale], "per_token_scale": [per_token]}
    groups = {"group_list": torch.tensor([2, 5]), "group_list_type": 0, "split_item": 2}
    others = {"bias": [bias], "antiquant_scale": None, "antiquant_offset": None}
    found = call("npu.npu_grouped_matmul", expected * 0, **factors, **groups, **others)
    assert_close(found, [expected])
