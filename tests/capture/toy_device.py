"""Registers a device named "toy" that computes on host memory. Import it only in a subprocess."""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Backend:
    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def current_device(self):
        return 0


_setup_privateuseone_for_python_backend("toy", backend_module=Backend())
library = torch.library.Library("aten", "IMPL")


def on_device(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("toy", 0), memory.nbytes()
    )
    storage.host = memory
    shell = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, shell, storage, *layout)


def on_host(tensor):
    if tensor.is_cpu:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def empty_strided(size, stride, dtype=None, **_):
    return on_device(torch.empty_strided(size, stride, dtype=dtype))


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def fill(tensor, number):
    on_host(tensor).fill_(number)
    return tensor


def multiply(*operands):
    return on_device(torch.mul(*tree_map_only(torch.Tensor, on_host, operands)))


def as_strided(*arguments):
    return aten.as_strided.default.redispatch(CPU, *arguments)


library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")
library.impl("fill_.Scalar", fill, "PrivateUse1")
library.impl("mul.Tensor", multiply, "PrivateUse1")
library.impl("as_strided", as_strided, "PrivateUse1")
# Above the dispatch mode, so that this file is on the stack of a recorded op.
library.impl("square", lambda tensor: tensor * tensor, "AutogradPrivateUse1")
