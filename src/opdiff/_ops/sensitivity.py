"""How ops pass on the error of their inputs, for judging where the elements are not at hand.

Keyed by canonical name, with `_foreach_` left out. Any other op is taken to keep errors in
proportion to the larger of its first input and its output.
"""

from opdiff._ops.tables import names

# The output's absolute error is that of the inputs together, however much their values cancel.
ADDITIVE = names("add sub rsub")
# The same, with a factor or a share of the elements that the sizes do not show.
BLENDING = names("""
    lerp addcmul cat stack where masked_fill index_put index_add scatter_add index_copy scatter
    slice_scatter select_scatter maximum minimum
""")
# The output's relative error is that of the inputs.
SCALING = names("mul div pow neg abs sqrt")
# An input's absolute error is the output's relative error, so large inputs amplify.
EXPONENTIAL = names("exp exp2 expm1 sinh cosh _softmax sigmoid softplus")
# An input's absolute error is the output's absolute error.
SHIFTING = names("_log_softmax logsumexp sin cos tanh erf logcumsumexp")
# They divide by a spread, which is their last output's reciprocal, after taking out the mean.
NORMALISING = names("native_layer_norm native_group_norm native_batch_norm")
CONVOLUTIONS = names("convolution _convolution conv1d conv2d conv3d")
AVERAGING = names("mean nanmean avg_pool2d avg_pool3d _adaptive_avg_pool2d nll_loss_forward")
# A gradient times the forward output, less a sum that cancels most of it.
WEIGHTED = names("_softmax_backward_data")

# A rounding can move an input across a step or a pole, which changes a few elements wholly.
ABRUPT = names("""
    threshold_backward leaky_relu_backward hardtanh_backward hardsigmoid_backward
    hardswish_backward hardshrink hardshrink_backward softshrink_backward _prelu_kernel_backward
    elu_backward threshold grid_sampler_2d_backward grid_sampler_3d_backward
    floor ceil round trunc frac sign sgn heaviside remainder fmod floor_divide histc
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _fused_moving_avg_obs_fq_helper atan2 angle
""")
# Add a step of about the size of this argument, whose direction is noise where a gradient is.
NORMALISED_STEPS = {
    "aten.addcdiv": ("value", "scalars"),
    **dict.fromkeys(names("_fused_adam _fused_adamw _fused_adagrad"), ("lr",)),
}
# The same, but only where an input comes near a pole: the divisor, or else the first.
SINGULAR = names("""
    div reciprocal rsqrt sqrt pow log log2 log10 log1p xlogy logit tan acos asin atanh
""")
# The sizes say nothing of their condition, and their factors may have either sign.
UNBOUNDED_PREFIXES = ("aten.linalg_", "aten._linalg_", "aten.cholesky", "aten.triangular_solve")
BOUNDED = names("linalg_vector_norm linalg_cross")
