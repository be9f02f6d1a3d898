"""The ops that a trace may make opdiff run. All are pure: no file, output, network or global state.

Beside these lists, aten ops that torch itself tags as pointwise or as reductions are allowed.
"""

from typing import Any

from opdiff._ops.tables import MOVES, names

# Select, copy or compare without arithmetic: the result is exact in any dtype.
REARRANGEMENTS = (MOVES - names("_pin_memory _copy_from prims.device_put")) | names("""
    cat stack concat _chunk_cat repeat repeat_interleave tile roll flip rot90 tril triu block_diag
    diag_embed embedding gather take index index_select masked_select where masked_fill
    masked_scatter masked_scatter_backward index_copy index_fill select_scatter slice_scatter
    diagonal_scatter select_backward slice_backward diagonal_backward constant_pad_nd pad im2col
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d alias_copy diagonal_copy expand_copy narrow_copy permute_copy
    split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy
    select_copy slice_copy split_copy opdiff.received
""")
EXACT = REARRANGEMENTS | names("""
    zeros ones full eye zeros_like ones_like full_like new_zeros new_ones new_full
    scalar_tensor fill zero tril_indices triu_indices one_hot
    relu threshold threshold_backward hardtanh hardtanh_backward hardshrink hardshrink_backward
    softshrink_backward clamp clamp_min clamp_max maximum minimum fmax fmin neg sign signbit
    copysign heaviside ceil floor trunc eq ne lt le gt ge isnan isinf isposinf isneginf isfinite
    isin logical_and logical_or logical_not logical_xor all any count_nonzero nonzero
    nonzero_static max min amax amin aminmax argmax argmin topk sort argsort kthvalue median
    nanmedian mode cummax cummin searchsorted bucketize _unique _unique2 unique_consecutive
    unique_dim max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d nextafter frexp nan_to_num histc complex
    _is_all_true _is_any_true _pack_padded_sequence max_unpool2d max_unpool3d
    _foreach_zero _foreach_copy _foreach_max
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale
""")

# Exact ops that take a few elements of one tensor, in whatever dtype it has.
LOOKUPS = names("embedding index index_select")
# What makes an exact op's result depend on its dtype: the op itself, or a scalar cast to it.
DTYPE_BOUND = names("""
    nextafter frexp nan_to_num histc complex scalar_tensor _amp_update_scale
    _amp_foreach_non_finite_check_and_unscale
""")
ROUNDED_SCALARS = (
    "self", "other", "min", "max", "min_val", "max_val", "threshold", "lambd", "value",
    "fill_value", "element", "test_element",
)  # fmt: skip

# torch's CPU kernels for these keep 16-bit sums or coordinates in 16 bits.
NARROW_THROUGHOUT = names("""
    native_layer_norm_backward native_group_norm_backward convolution_backward
    embedding_dense_backward index_add index_put scatter_add scatter_reduce index_reduce put
    nll_loss_forward nll_loss2d_forward col2im unfold_backward
    grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward
""")
# An argument that holds coordinates in [-1, 1], whose rounding is absolute rather than relative.
COORDINATES = "grid"

# The share of the largest singular value under which one is zero. Its default follows the dtype.
CUTOFFS = {"aten.linalg_pinv": "rtol", "aten.linalg_lstsq": "rcond"}

# One rounding of one operation, with no cancellation hidden inside.
ELEMENTARY = names("add sub rsub mul div sqrt rsqrt reciprocal abs pow exp")

MATMULS = names("mm bmm addmm baddbmm addbmm _addmm_activation mv addmv dot vdot matmul linear")

# The two arguments that are multiplied. Any other tensor is added to the product.
FACTORS = {
    **dict.fromkeys(names("mm bmm"), ("self", "mat2")),
    "aten.addmm": ("mat1", "mat2"),
    "aten.baddbmm": ("batch1", "batch2"),
}
# Each element comes from the same place in the inputs, although torch has no pointwise tag on them.
SAME_PLACE = names("""
    _to_copy copy gelu gelu_backward silu_backward hardswish hardswish_backward leaky_relu_backward
    elu_backward softplus_backward mish_backward hardtanh_backward masked_fill
""")
# Treat each row alone. It starts at `dim`, or has the `normalized_shape`.
ROW_WISE = names("""
    softmax log_softmax _softmax _log_softmax _safe_softmax _softmax_backward_data
    _log_softmax_backward_data native_layer_norm layer_norm cumsum
""")

# Ops with a formula that add up no more than a few terms for an element, as pointwise ops do.
ELEMENTWISE = names("""
    native_dropout native_dropout_backward npu._npu_dropout npu.npu_dropout_backward
    npu.npu_fast_gelu npu.npu_fast_gelu_backward npu.npu_gelu npu.npu_gelu_backward npu.npu_swiglu
    npu.npu_swiglu_backward npu.npu_rotary_mul npu.npu_rotary_mul_backward npu.npu_apply_adam_w
    _transform_bias_rescale_qkv
""")

ARITHMETIC = (
    MATMULS
    | names("""
    addr outer einsum tensordot bilinear _trilinear linalg_cross trace dist renorm rsub
    floor_divide polar arange linspace logspace cumsum cumprod logcumsumexp bincount
    convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d col2im unfold_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit batch_norm_backward
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
    layer_norm group_norm batch_norm instance_norm rms_norm _fused_rms_norm
    _weight_norm_interface _weight_norm_interface_backward
    softmax log_softmax _softmax _log_softmax _safe_softmax _masked_softmax
    _softmax_backward_data _log_softmax_backward_data
    _native_multi_head_attention _transformer_encoder_layer_fwd lstm gru
    glu glu_backward elu_backward hardswish hardswish_backward hardsigmoid_backward prelu
    leaky_relu_backward log_sigmoid log_sigmoid_forward mish_backward softplus_backward
    _prelu_kernel _prelu_kernel_backward rrelu_with_noise_backward
    avg_pool1d avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward adaptive_avg_pool1d
    adaptive_avg_pool2d _adaptive_avg_pool2d _adaptive_avg_pool3d _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward upsample_nearest1d_backward
    upsample_nearest2d_backward upsample_nearest3d_backward _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
    grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward
    affine_grid_generator
    embedding_dense_backward embedding_renorm _embedding_bag _embedding_bag_forward_only
    index_add index_put index_reduce put scatter scatter_add scatter_reduce
    cross_entropy_loss nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    mse_loss mse_loss_backward l1_loss smooth_l1_loss smooth_l1_loss_backward huber_loss
    huber_loss_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    _cdist_forward _cdist_backward _pdist_forward _pdist_backward _euclidean_dist
    _fft_c2c _fft_c2r _fft_r2c fft_fftfreq fft_rfftfreq
    hann_window hamming_window blackman_window bartlett_window kaiser_window
    _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd linalg_eig linalg_qr
    _linalg_solve_ex linalg_inv_ex linalg_pinv
    linalg_cholesky_ex cholesky cholesky_inverse cholesky_solve linalg_solve_triangular
    triangular_solve linalg_matrix_exp linalg_householder_product ormqr
    linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve geqrf _ctc_loss
    _fused_sgd _fused_adam _fused_adamw _fused_adagrad
    """)
    | names(
        """
        abs add sub mul div neg reciprocal sqrt rsqrt pow exp exp2 expm1 log log1p log2 erf erfc
        sin cos tan tanh maximum minimum where eq ne lt le gt ge sum prod var amax amin cat iota
        """,
        "prims",
    )
)

FOREACH_PREFIX = "aten._foreach_"
# Ops over lists of tensors that treat each member on its own.
PER_MEMBER = names("""
    _fused_sgd _fused_adam _fused_adamw _fused_adagrad _amp_foreach_non_finite_check_and_unscale
    opdiff.graph_outputs
""")

# Control tensors that the kernels insist on having in float32.
NEVER_WIDENED = frozenset({"grad_scale", "found_inf", "inv_scale", "state_steps"})

# torch 2.7 has no tag for reductions, and leaves these without the one for pointwise ops.
_BY_NAME = {
    "reduction": names("""
        linalg_vector_norm logsumexp mean nansum norm prod std std_mean sum var var_mean
        amax amin aminmax all any argmax argmin count_nonzero
    """),
    "pointwise": names("_conj_physical celu elu hardsigmoid ldexp leaky_relu selu"),
}


def is_tagged(kernel: Any, tag: str) -> bool:
    name = str(kernel.overloadpacket).removesuffix("_")
    return name in _BY_NAME[tag] or any(each.name == tag for each in kernel.tags)
