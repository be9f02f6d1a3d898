"""The smaller ops of `torch.ops.npu`. They compute in float32 and round once."""

import torch
from torch.nn import functional as F

from simulated_npu import memory
from simulated_npu.dispatch import NPU, by_name, define, differentiable, kernel

aten, npu = torch.ops.aten, torch.ops.npu


def fused(schema, gradients=None, *, float32=()):
    """Defines an op. Its outputs take its first tensor's dtype, but for those in `float32`."""
    op = define(schema)

    def register(compute):
        def in_float32(*args, **kwargs):
            arguments = list(by_name(op, args, kwargs).values())
            is_float = [torch.is_tensor(a) and a.is_floating_point() for a in arguments]
            dtype = arguments[is_float.index(True)].dtype
            result = compute(
                *(a.float() if f else a for a, f in zip(arguments, is_float, strict=True))
            )
            if torch.is_tensor(result):
                return result.to(dtype)
            return tuple(t if at in float32 else t.to(dtype) for at, t in enumerate(result))

        kernel(op, in_float32)
        if gradients:
            differentiable(op, gradients)
        return compute

    return register


def _rms_gradients(call, outputs, grad):
    found = npu.npu_rms_norm_backward(grad, call.self, call.gamma, outputs[1])
    return dict(zip(("self", "gamma"), found, strict=True))


@fused(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    _rms_gradients,
    float32=(1,),
)
def _rms_norm(x, gamma, epsilon):
    squares = x.square().sum(tuple(range(-gamma.dim(), 0)), keepdim=True)
    rstd = 1 / (squares / gamma.numel() + epsilon).sqrt()
    return x * (rstd * gamma), rstd


@fused(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    float32=(1,),
)
def _rms_norm_backward(dy, x, gamma, rstd):
    shared = (dy * gamma * x).sum(tuple(range(-gamma.dim(), 0)), keepdim=True) / gamma.numel()
    return dy * gamma * rstd - x * rstd**3 * shared, (dy * x * rstd).view(-1, *gamma.shape).sum(0)


@fused(
    """npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""",
    float32=(1,),
)
def _add_rms_norm(x1, x2, gamma, epsilon):
    return *_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def _rotation(size, mode):
    """The matrix that turns each pair of features by a quarter."""
    turn, pairs = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), torch.eye(size // 2)
    return torch.kron(turn, pairs) if mode == "half" else torch.kron(pairs, turn)


def _rotary_gradients(call, outputs, grad):
    found = npu.npu_rotary_mul_backward(grad, call.self, call.r1, call.r2, call.rotary_mode)
    return dict(zip(("self", "r1", "r2"), found, strict=True))


@fused(
    """npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None) -> Tensor""",
    _rotary_gradients,
)
def _rotary_mul(x, cos, sin, mode, matrix):
    matrix = _rotation(x.shape[-1], mode) if matrix is None else matrix
    return torch.addcmul(x * cos, x @ matrix, sin)


@fused(
    """npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2,
    str rotary_mode='half') -> (Tensor, Tensor, Tensor)"""
)
def _rotary_mul_backward(grad, x, cos, sin, mode):
    matrix = _rotation(x.shape[-1], mode)
    tables = (grad * x).sum_to_size(cos.shape), (grad * (x @ matrix)).sum_to_size(sin.shape)
    return grad * cos + (grad * sin) @ matrix.T, *tables


@fused(
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    lambda call, _, grad: {"self": npu.npu_swiglu_backward(grad, call.self, call.dim)},
)
def _swiglu(x, dim):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


@fused("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def _swiglu_backward(grad, x, dim):
    gate, up = x.chunk(2, dim)
    return torch.cat([aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim)


@fused(
    "npu_fast_gelu(Tensor self) -> Tensor",
    lambda call, _, grad: {"self": npu.npu_fast_gelu_backward(grad, call.self)},
)
def _fast_gelu(x):
    return x / (1 + (-1.702 * x).exp())


@fused("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
def _fast_gelu_backward(grad, x):
    return aten.silu_backward(grad, 1.702 * x)


def _gelu_gradients(call, outputs, grad):
    return {"self": npu.npu_gelu_backward(grad, call.self, approximate=call.approximate)}


@fused("npu_gelu(Tensor self, *, str approximate='none') -> Tensor", _gelu_gradients)
def _gelu(x, approximate):
    return F.gelu(x, approximate=approximate)


@fused("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def _gelu_backward(grad, x, approximate):
    return aten.gelu_backward(grad, x, approximate=approximate)


def _softmax_gradients(call, outputs, grad):
    options = call.mask, call.scale, call.fixed_triu_mask
    return {"x": npu.npu_scaled_masked_softmax_backward(grad, outputs[0], *options)}


@fused(
    """npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False)
    -> Tensor""",
    _softmax_gradients,
)
def _masked_softmax(x, mask, scale, fixed_triu_mask):
    if fixed_triu_mask:
        raise NotImplementedError("fixed_triu_mask is reserved.")
    return torch.where(mask, -10000.0, x * scale).softmax(-1)


@fused(
    """npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,
    bool fixed_triu_mask) -> Tensor"""
)
def _masked_softmax_backward(grad, y, mask, scale, fixed_triu_mask):
    return aten._softmax_backward_data(grad, y, -1, y.dtype) * scale * ~mask


def _adamw(*args, var, m, v):
    *scalars, grad, largest, amsgrad, maximize = args
    power1, power2, lr, decay, beta1, beta2, eps = (torch.tensor(s).to(grad.dtype) for s in scalars)
    grad = -grad if maximize else grad
    m.mul_(beta1).add_((1 - beta1) * grad)
    v.mul_(beta2).add_((1 - beta2) * grad.square())
    spread = ((v.maximum(largest) if amsgrad else v) / (1 - power2 * beta2)).sqrt() + eps
    return var.mul_(1 - lr * decay).sub_(lr * m / (1 - power1 * beta1) / spread), m, v


kernel(
    define("""npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr,
    Scalar weight_decay, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad,
    Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor(a!) var, Tensor(b!) m,
    Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"""),
    _adamw,
)
kernel(
    define("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor"),
    lambda x, d: x.to(d, copy=True),
)

_FORMAT_CAST = define("""npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None,
    int? input_dtype=None) -> Tensor""")
NPU.impl(_FORMAT_CAST, memory.format_cast, "PrivateUse1")
differentiable(_FORMAT_CAST, lambda call, _, grad: {"self": grad})
NPU.impl(
    define("get_npu_format(Tensor self) -> int"),
    lambda tensor: memory.allocation_of(tensor).format,
    "PrivateUse1",
)
