"""The ways in which an op's tensors can be cut, so that their sizes still agree."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdiff._ops import replayable, traits
from opdiff._ops.tables import names
from opdiff._report.reproducer.values import narrowed
from opdiff._trace import Op, Value
from opdiff._trace.arguments import positions

Dims = Mapping[int, tuple[int, ...]]  # by the position of a tensor

_ELEMENTWISE = names("_to_copy clone copy prims.convert_element_type where masked_fill")
_ALONG_DIM = names("""
    _softmax _log_softmax _safe_softmax softmax log_softmax _softmax_backward_data
    _log_softmax_backward_data cumsum cumprod sort topk sum mean prod amax amin max min argmax
    argmin var std var_mean logsumexp linalg_vector_norm
""")
_MATMUL_OPERANDS = {
    "aten.mm": ("self", "mat2"),
    "aten.bmm": ("self", "mat2"),
    "aten.addmm": ("mat1", "mat2"),
    "aten.baddbmm": ("batch1", "batch2"),
}
# Treat each sample and each channel, or each head, on its own.
_PER_CHANNEL = names("""
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices
    max_pool3d_with_indices avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward upsample_nearest2d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
""")
_PER_SAMPLE = names("convolution native_group_norm")

# Most backward kernels trust their shapes, indices and saved results. Given others, they crash, or
# fail in a way that is not their fault. These do neither.
_CHECKED = names("""
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _softmax_backward_data _log_softmax_backward_data embedding embedding_dense_backward gather
    index index_select index_add index_put scatter scatter_add scatter_reduce nll_loss_forward
    nll_loss_backward nll_loss2d_forward mse_loss_backward
""")
_UNCHECKED = names("mkldnn_rnn_layer lstm gru _fft_c2r")
_SHAPE_ARGUMENTS = ("normalized_shape", "size")


@dataclass(frozen=True, slots=True)
class Axis:
    """Dimensions of one size that are cut together.

    `outputs` is given where a slice of the inputs decides the same slice of the outputs, so that
    recorded outputs can be cut too.
    """

    size: int
    inputs: Dims
    outputs: Dims | None = None

    def fits(self, op: Op) -> bool:
        """It need not, where the op's fault is the shape of its result."""
        sides = (op.input_values, self.inputs), (op.output_values, self.outputs or {})
        return all(
            -len(values[at].shape) <= dim < len(values[at].shape)
            and values[at].shape[dim] >= self.size
            for values, dims in sides
            for at in dims
            for dim in dims[at]
        )


def cut(op: Op, axis: Axis, start: int, length: int) -> Op:
    """Where the axis has no `outputs`, those of the result are stale until the op is run again."""

    def along(values: tuple[Value, ...], dims: Dims) -> tuple[Value, ...]:
        return tuple(narrowed(v, dims.get(at, ()), start, length) for at, v in enumerate(values))

    inputs = along(op.input_values, axis.inputs)
    arguments: dict[str, Any] = dict(op.arguments)
    for name in _SHAPE_ARGUMENTS:
        if axis.outputs is None and isinstance(arguments.get(name), list):
            arguments[name] = [length if size == axis.size else size for size in arguments[name]]
    if "HxW" in arguments:  # group norm is told its input's shape
        samples, channels, *rest = inputs[arguments["input"].position].shape
        arguments |= {"N": samples, "C": channels, "HxW": math.prod(rest)}
    outputs = along(op.output_values, axis.outputs or {})
    return dataclasses.replace(op, arguments=arguments, input_values=inputs, output_values=outputs)


def separable_axes(op: Op) -> list[Axis]:
    """Those along which the recorded outputs stay the op's answer to the inputs."""
    name = traits.functional_name(op.name)
    if not (op.input_values and op.output_values):
        return []
    if traits.is_pointwise(op) or name in _ELEMENTWISE or _is_per_member(name):
        return list(_broadcast_axes(op))
    if name in _MATMUL_OPERANDS:
        return list(_matmul_axes(op, *_MATMUL_OPERANDS[name]))
    if name in _ALONG_DIM or name == "aten.native_layer_norm":
        return list(_row_axes(op))
    if name in _PER_CHANNEL:
        return list(_leading_axes(op, dict(enumerate(op.input_values)), 2))
    if name in _PER_SAMPLE:
        return list(_leading_axes(op, {0: op.input_values[0]}, 1))
    return []


def all_axes(op: Op) -> list[Axis]:
    """Also those that change the result, for an op that can be run again."""
    axes = separable_axes(op)
    others = [*_inner_axes(op), *(_same_size_axes(op) if _takes_any_inputs(op) else ())]
    return axes + [new for new in others if all(new.inputs != old.inputs for old in axes)]


def _is_per_member(name: str) -> bool:
    return name.startswith(replayable.FOREACH_PREFIX) or name in replayable.PER_MEMBER


def _broadcast(values: tuple[Value, ...], dim: int, size: int) -> dict[int, tuple[int, ...]]:
    """The tensors that have `size` at `dim`, which counts from the end."""
    return {
        at: (len(value.shape) + dim,)
        for at, value in enumerate(values)
        if len(value.shape) >= -dim and value.shape[dim] == size
    }


def _broadcast_axes(op: Op) -> Iterator[Axis]:
    shape = max(op.output_values, key=lambda value: value.numel).shape
    for dim in range(-len(shape), 0):
        sides = (_broadcast(v, dim, shape[dim]) for v in (op.input_values, op.output_values))
        yield Axis(shape[dim], *sides)


def _matmul_axes(op: Op, left_name: str, right_name: str) -> Iterator[Axis]:
    left, right = (op.arguments[name].position for name in (left_name, right_name))
    for axis in _broadcast_axes(op):
        assert axis.outputs is not None
        dim = axis.outputs[0][0] - len(op.output_values[0].shape)
        unrelated = {-2: right, -1: left}.get(dim)
        inputs = {at: dims for at, dims in axis.inputs.items() if at != unrelated}
        yield Axis(axis.size, inputs, axis.outputs)


def _row_axes(op: Op) -> Iterator[Axis]:
    shape = op.input_values[0].shape
    along = op.arguments.get("dim")
    if "normalized_shape" in op.arguments:
        along = list(range(-len(op.arguments["normalized_shape"]), 0))
    if along is None or along == [] or not shape:
        return
    mixed = {dim % len(shape) for dim in (along if isinstance(along, list) else [along])}
    for rank, dim in enumerate(dim for dim in range(len(shape)) if dim not in mixed):
        outputs = {
            at: (dim if len(value.shape) == len(shape) else rank,)
            for at, value in enumerate(op.output_values)
        }
        inputs = {at: (dim,) for at, value in enumerate(op.input_values) if value.shape == shape}
        yield Axis(shape[dim], inputs, outputs)


def _leading_axes(op: Op, inputs: dict[int, Value], count: int) -> Iterator[Axis]:
    shape = op.input_values[0].shape
    if len(shape) < count + (3 if "3d" in op.name else count):  # it has no batch dimension
        return
    masks = positions(op.arguments.get("attn_mask"))
    for dim in range(count):
        found = _broadcast(op.input_values, dim - len(shape), shape[dim])
        dims = {at: found[at] for at in masks if at in found}
        dims |= {at: (dim,) for at in inputs if at not in masks}
        # Query heads that share a key do not line up with the keys.
        if all(inputs[at].shape[dim] == shape[dim] for at in inputs if at not in masks):
            yield Axis(shape[dim], dims, dict.fromkeys(range(len(op.output_values)), (dim,)))


def _inner_axes(op: Op) -> Iterator[Axis]:
    """Dimensions that are summed over."""
    name = traits.functional_name(op.name)
    if name in _MATMUL_OPERANDS:
        left, right = (op.arguments[operand].position for operand in _MATMUL_OPERANDS[name])
        *leading, size = op.input_values[left].shape
        yield Axis(size, {left: (len(leading),), right: (len(leading) - 1,)})
    elif name == "aten.convolution_backward":
        gradient, image, weight = op.input_values[:3]
        yield Axis(gradient.shape[0], {0: (0,), 1: (0,)})
        if weight.shape[1] == image.shape[1] and not op.arguments["transposed"]:
            yield Axis(image.shape[1], {1: (1,), 2: (1,)})


def _takes_any_inputs(op: Op) -> bool:
    name = traits.functional_name(op.name)
    if name in _CHECKED or traits.is_pointwise(op):
        return True
    dtypes = [value.dtype for value in op.input_values]
    has_indices = any(
        not d.is_floating_point and not d.is_complex and d.itemsize > 1 for d in dtypes
    )
    is_backward = "backward" in name or (op.phase == "backward" and not name.startswith("aten."))
    return not (has_indices or is_backward or name in _UNCHECKED)


def _same_size_axes(op: Op) -> Iterator[Axis]:
    """Sizes that must agree are equal, so cutting all equal ones together keeps them agreeing."""
    for size in sorted({size for value in op.input_values for size in value.shape}):
        found = {
            at: tuple(dim for dim, length in enumerate(value.shape) if length == size)
            for at, value in enumerate(op.input_values)
        }
        yield Axis(size, {at: dims for at, dims in found.items() if dims})
