"""Facts about ops that their schemas do not give.

Tables are keyed by an op's functional name: `aten.add` stands for `aten.add_` and every overload.
"""


def names(text: str, namespace: str = "aten") -> frozenset[str]:
    return frozenset(name if "." in name else f"{namespace}.{name}" for name in text.split())


def _each(text: str, *facts: str | int) -> dict[str, tuple]:  # type: ignore[type-arg]
    return dict.fromkeys(names(text), facts)


# Return memory without writing it.
ALLOCATIONS = names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as
    prims.empty prims.empty_strided prims.empty_permuted npu.empty_with_format
    _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized
    _sparse_compressed_tensor_with_dims
""")

# Casts and copies: the same numbers in another dtype, place or order.
MOVES = names("""
    _to_copy to type_as clone contiguous copy _copy_from lift_fresh_copy reshape flatten _pin_memory
    prims.convert_element_type prims.clone prims.device_put prims.copy_to prims.reshape
    view_copy _unsafe_view
    opdiff.graph_outputs npu.npu_dtype_cast npu._npu_dtype_cast npu.npu_dtype_cast_backward
    npu._npu_dtype_cast_backward npu.npu_format_cast npu._npu_format_cast
""")

_INFERENCE = "npu.npu_fused_infer_attention_score npu.npu_fused_infer_attention_score_v2"

# Arguments whose elements the op does not read: it takes their shape, or overwrites them.
UNREAD: dict[str, tuple[str, ...]] = {
    **_each(
        """
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty
        new_empty_strided new_zeros new_ones new_full copy fill zero uniform random exponential
        cauchy geometric log_normal _foreach_zero _foreach_copy resize
        """,
        "self",
    ),
    **_each("resize_as", "self", "the_template"),
    **_each("type_as to", "other"),
    **_each("rrelu_with_noise", "noise"),
    **_each(f"{_INFERENCE} atb._npu_paged_attention", "workspace", "attention_out", "softmax_lse"),
}
# The same for in-place forms only: `bernoulli(p)` reads its argument, `bernoulli_` does not.
UNREAD_IN_PLACE = names("bernoulli normal")

# Write only some elements of `self`, chosen by the other arguments.
SCATTERS = names("""
    index_put _index_put_impl index_copy index_add index_fill index_reduce scatter scatter_add
    scatter_reduce masked_scatter masked_fill put embedding_renorm fill_diagonal
""")
# Those that always compute with the elements that they replace.
COMBINING = names("index_add scatter_add embedding_renorm")

# Arguments written in training mode although the schema does not say so.
UNDECLARED_WRITES: dict[str, tuple[str, ...]] = _each(
    """
    native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm _batch_norm_impl_index
    instance_norm batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts
    """,
    "running_mean",
    "running_var",
)
# And always, by Ascend's.
UNDECLARED_WRITES["npu.npu_apply_rotary_pos_emb"] = "query", "key"
UNDECLARED_WRITES["npu.npu_kv_rmsnorm_rope_cache"] = "k_cache", "ckv_cache"

_ATTENTION = """
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable
    _flash_attention_forward _efficient_attention_forward
    npu.npu_fusion_attention npu.npu_fusion_attention_v3
"""
_ATTENTION_BACKWARD = """
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward
    npu.npu_fusion_attention_grad npu.npu_fusion_attention_grad_v3
"""

# Returned values, by position, that are workspace or differ by device. Never compared.
SCRATCH: dict[str, tuple[int, ...]] = {
    **_each(f"{_ATTENTION} {_INFERENCE}", *range(1, 9)),
    **_each("npu.npu_moe_init_routing_v2", 3),
    # Gradients of position encodings, which may be left unwritten when nothing asks for them.
    **_each("npu.npu_fusion_attention_grad npu.npu_fusion_attention_grad_v3", 3),
    **_each("npu.npu_rotary_mul_backward", 1, 2),
    **_each("log_sigmoid_forward _ctc_loss _cudnn_ctc_loss nll_loss_forward nll_loss2d_forward", 1),
    **_each("_embedding_bag _embedding_bag_forward_only linalg_lstsq", 1, 2, 3),
    **_each("_linalg_det _linalg_solve_ex", 1, 2),
    **_each("_linalg_slogdet", 2, 3),
    **_each("_thnn_fused_lstm_cell", 2),
    **_each("_thnn_fused_gru_cell", 1),
    **_each("mkldnn_rnn_layer cudnn_batch_norm _batch_norm_with_update _batch_norm_no_update", 3),
    **_each("_cudnn_rnn miopen_rnn", 3, 4),
}
# Those that are left unwritten unless this argument asks for them.
ON_REQUEST: dict[str, tuple[str, tuple[int, ...]]] = {
    "npu.npu_kv_rmsnorm_rope_cache": ("is_output_kv", (2, 3)),
    "npu.npu_kv_rmsnorm_rope_cache_v2": ("is_output_kv", (0, 1)),
    "npu.npu_moe_gating_top_k": ("out_flag", (2,)),
    "npu.npu_moe_init_routing_v2": ("expert_tokens_num_flag", (2,)),
}

# Ops that compute the same thing as another, and return it in the same order.
EQUIVALENTS: dict[str, str] = {
    **dict.fromkeys(names(_ATTENTION), "aten.scaled_dot_product_attention"),
    **dict.fromkeys(
        names(_ATTENTION_BACKWARD), "aten._scaled_dot_product_flash_attention_backward"
    ),
    **dict.fromkeys(names("_fused_rms_norm npu.npu_rms_norm"), "aten.rms_norm"),
    **dict.fromkeys(names("_safe_softmax softmax"), "aten._softmax"),
    **dict.fromkeys(
        names("""
            batch_norm miopen_batch_norm cudnn_batch_norm _native_batch_norm_legit
            _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
        """),
        "aten.native_batch_norm",
    ),
    "aten.log_softmax": "aten._log_softmax",
    "aten.layer_norm": "aten.native_layer_norm",
    "aten.group_norm": "aten.native_group_norm",
    "aten.cudnn_batch_norm_backward": "aten.native_batch_norm_backward",
    "npu.npu_rms_norm_backward": "aten._fused_rms_norm_backward",
    "npu.npu_gelu": "aten.gelu",
    "npu.npu_gelu_backward": "aten.gelu_backward",
    "npu._npu_dropout": "aten.native_dropout",
    "npu.npu_dropout_backward": "aten.native_dropout_backward",
}
# Other names that equivalent ops give to one scalar argument.
SYNONYMS = {"epsilon": "eps", "exponential_average_factor": "momentum", "scale_value": "scale"}
# Arguments that list which of the returned gradients are wanted.
OUTPUT_MASKS = ("output_mask", "grad_input_mask", "mask")

# Arguments that say how or where to compute, not what.
INCIDENTAL_ARGUMENTS = frozenset({
    "dtype", "out_dtype", "input_dtype", "half_to_float", "device", "layout", "pin_memory",
    "memory_format", "non_blocking", "generator", "output_mask", "cudnn_enable", "cudnn_enabled",
    "bias_sizes", "sparse_grad", "out_int32", "return_debug_mask", "compute_log_sumexp", "unsafe",
    "grad_input_mask", "max_q", "max_k", "acl_format", "customize_dtype", "gen_mask_parallel",
    "sync", "softmax_layout", "numels", "exchange", "dumped statistics",
})  # fmt: skip

# The argument of a backward op that says which side of a kink the forward pass took.
KINKS: dict[str, tuple[str, ...]] = {
    **_each("threshold_backward leaky_relu_backward hardtanh_backward", "self"),
    **_each(
        """
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward
        """,
        "indices",
    ),
}

COLLECTIVE_NAMESPACES = frozenset({"c10d", "_c10d_functional", "c10d_functional"})
# Questions about a tensor's metadata, and profiler marks: not worth a record.
UNRECORDED_NAMESPACES = frozenset({"prim", "profiler"})
UNRECORDED = names("sym_is_contiguous _propagate_xla_data npu.get_npu_format npu.get_storage_size")
