"""`npu_fusion_attention` in both versions, and the SDPA that calls it.

Every layout but TND, and sparse modes 0 to 5.
"""

import math
from types import SimpleNamespace

import torch

from simulated_npu.dispatch import ATEN, by_name, define, differentiable, kernel

_ALL_TOKENS = 2147483647
_MASK_SIZE = 2048
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = """Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,
    Tensor? attention_in=None"""
_WINDOW = f"""float keep_prob=1., int pre_tockens={_ALL_TOKENS}, int next_tockens={_ALL_TOKENS},
    int inner_precise=0"""
_LISTS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_TENSORS = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODES = """int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="",
    Tensor? sink=None"""
_FORWARD = f"""Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS},
    float scale=1., {_WINDOW}"""
_BACKWARD = f"""Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout,
    *, {_MASKS}, {_SAVED}, float scale_value=1., {_WINDOW}"""
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"

V1 = define(f"""npu_fusion_attention({_FORWARD}, {_LISTS}, {_MODES}, Tensor? dropout_mask=None,
    int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)""")
V1_GRAD = define(f"""npu_fusion_attention_grad({_BACKWARD}, int seed=0, int offset=0, int numels=0,
    {_LISTS}, {_MODES}) -> {_GRADIENTS}""")
V3 = define(f"""npu_fusion_attention_v3({_FORWARD}, {_TENSORS}, {_MODES})
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""")
V3_GRAD = define(f"""npu_fusion_attention_grad_v3({_BACKWARD}, Tensor? seed=None,
    Tensor? offset=None, {_TENSORS}, {_MODES}) -> {_GRADIENTS}""")


def _heads(call, tensor, count):
    if call.input_layout.endswith("H"):
        tensor = tensor.unflatten(-1, (count, -1))
    return tensor.permute(_TO_BNSD[call.input_layout]).float()


def _laid_out(call, tensor):
    tensor = tensor.movedim((0, 1, 2, 3), _TO_BNSD[call.input_layout])
    tensor = tensor.flatten(-2) if call.input_layout.endswith("H") else tensor
    return tensor.to(call.query.dtype).contiguous()


def _operands(call):
    """Query, key and value with as many heads each, and how many query heads share a key."""
    shared = call.head_num * call.key.shape[-1] // call.query.shape[-1]
    query = _heads(call, call.query, call.head_num)
    key, value = (_heads(call, tensor, shared) for tensor in (call.key, call.value))
    group = query.shape[1] // key.shape[1]
    return query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), group


def _scores(call, query, key, scale):
    scores = (query @ key.mT + (0 if call.pse is None else call.pse)) * scale
    if call.atten_mask is None:
        return scores
    hidden, every = call.atten_mask.bool(), torch.ones(scores.shape[-2:], dtype=torch.bool)
    shift = 0 if call.sparse_mode == 2 else key.shape[2] - query.shape[2]
    if call.sparse_mode in (2, 3):
        hidden = every.triu(shift + 1)
    elif call.sparse_mode == 4:
        hidden = every.triu(shift + call.next_tockens + 1) | every.tril(
            shift - call.pre_tockens - 1
        )
    return scores.masked_fill(hidden, -math.inf)


def _survivors(call, shape, seed):
    if call.keep_prob == 1:
        return 1.0
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws < call.keep_prob) / call.keep_prob


def _attend(call):
    """The four tensors that both versions return, and the seed."""
    if call.input_layout not in _TO_BNSD or call.sparse_mode > 5:
        raise NotImplementedError("The simulated NPU has no TND layout, or sparse mode above 5.")
    query, key, value, _ = _operands(call)
    scores = _scores(call, query, key, call.scale)
    sink = torch.tensor(-math.inf) if call.sink is None else call.sink.view(-1, 1, 1)
    peak = scores.amax(-1, keepdim=True).maximum(sink).clamp_min(torch.finfo(torch.float32).min)
    weights = (scores - peak).exp()
    total = (weights.sum(-1, keepdim=True) + (sink - peak).exp()).clamp_min(1e-30)
    seed = getattr(call, "seed", 0) or (call.keep_prob < 1 and int(torch.randint(1, 1 << 62, ())))
    weights = (weights * _survivors(call, scores.shape, seed)).to(call.query.dtype).float()
    statistics = (tensor.repeat(1, 1, 1, 8) for tensor in (peak, total))
    return _laid_out(call, weights @ value / total), *statistics, call.query.new_empty(0), int(seed)


def _v1(*args, **kwargs):
    call = SimpleNamespace(**by_name(V1, args, kwargs))
    *tensors, seed = _attend(call)
    return *tensors, seed, 0, tensors[1][..., 0].numel() * _operands(call)[1].shape[2]


def _v3(*args, **kwargs):
    *tensors, seed = _attend(SimpleNamespace(**by_name(V3, args, kwargs)))
    state = [torch.empty(1, dtype=torch.int64) for _ in range(2)]  # unwritten without dropout
    return *tensors, *((state[0].fill_(seed), state[1].zero_()) if seed else state)


def _backward(op):
    def compute(*args, **kwargs):
        call = SimpleNamespace(**by_name(op, args, kwargs))
        query, key, value, group = _operands(call)
        dy, out = (_heads(call, t, call.head_num) for t in (call.dy, call.attention_in))
        peak, total = call.softmax_max[..., :1], call.softmax_sum[..., :1]
        weights = (_scores(call, query, key, call.scale_value) - peak).exp() / total
        survivors, mean = _survivors(call, weights.shape, call.seed), (dy * out).sum(-1, True)
        ds = weights * (dy @ value.mT * survivors - mean) * call.scale_value
        dk, dv = ds.mT @ query, (weights * survivors).mT @ dy
        found = ds @ key, *(g.unflatten(1, (-1, group)).sum(2) for g in (dk, dv))
        dpse, dsink = None, torch.empty(0)
        if call.pse is not None:
            dpse = ds.sum_to_size(call.pse.shape).to(call.pse.dtype)
        if call.sink is not None:
            dsink = -((call.sink.view(-1, 1, 1) - peak).exp() / total * mean).sum((0, 2, 3))
        return *(_laid_out(call, gradient) for gradient in found), dpse, dsink

    return compute


def _gradients(op, *state_names):
    accepted = {argument.name for argument in op._schema.arguments}
    saved = ("attention_in", "softmax_max", "softmax_sum", "softmax_in", *state_names)

    def gradients(call, outputs, grad):
        arguments = {name: item for name, item in vars(call).items() if name in accepted}
        arguments |= dict(zip(saved, outputs, strict=True), dy=grad, scale_value=call.scale)
        return dict(zip(("query", "key", "value", "pse", "sink"), op(**arguments), strict=True))

    return gradients


def _sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    is_boolean = attn_mask is None or attn_mask.dtype == torch.bool
    is_unaligned = q.dtype == torch.float32 and (q.shape[-1] % 4 or v.shape[-1] % 4)
    if is_unaligned or not is_boolean or q.dim() != 4 or q.dtype == torch.float64:
        if attn_mask is not None and is_boolean:
            additive = torch.zeros_like(attn_mask, dtype=q.dtype)
            attn_mask = additive.masked_fill_(attn_mask.logical_not(), -math.inf)
        return torch.ops.aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    options = {}
    if is_causal:
        ones = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=q.device)
        options = {"atten_mask": ones.triu(1), "next_tockens": 0, "sparse_mode": 2}
    elif attn_mask is not None:
        if attn_mask.shape[-2:] != (q.shape[2], k.shape[2]):
            attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
        options = {"atten_mask": attn_mask.logical_not(), "inner_precise": 2}
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return V3(q, k, v, q.shape[1], "BNSD", scale=scale, keep_prob=1 - dropout_p, **options)[0]


kernel(V1, _v1, draws=True)
kernel(V3, _v3, draws=True, on_host=(4, 5))
kernel(V1_GRAD, _backward(V1_GRAD))
kernel(V3_GRAD, _backward(V3_GRAD))
differentiable(V1, _gradients(V1_GRAD, "seed", "offset", "numels"))
differentiable(V3, _gradients(V3_GRAD, "seed", "offset"))
for _key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference mode skips the first
    ATEN.impl("scaled_dot_product_attention", _sdpa, _key)
