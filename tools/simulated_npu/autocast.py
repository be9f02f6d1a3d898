"""`torch.autocast("npu")`, for the commonest ops. The rest run in the dtype that they are given."""

import torch
from torch.utils._pytree import tree_map_only

from simulated_npu.dispatch import ATEN

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_NARROW = "linear matmul mm bmm addmm baddbmm conv1d conv2d conv3d scaled_dot_product_attention"
_FLOAT32 = "layer_norm group_norm cross_entropy_loss nll_loss mse_loss exp log rsqrt"
_EVERY_NAMESPACE = torch.library.Library("_", "IMPL")


def _register(name, dtype):
    op = getattr(torch.ops.aten, name).default

    def cast(tensor):
        return (
            tensor.to(dtype or torch.get_autocast_dtype("npu"))
            if tensor.is_floating_point()
            else tensor
        )

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
            return op(*args, **kwargs)

    ATEN.impl(op, run, "AutocastPrivateUse1")


_EVERY_NAMESPACE.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _names, _dtype in ((_NARROW, None), (_FLOAT32, torch.float32)):
    for _name in _names.split():
        _register(_name, _dtype)
