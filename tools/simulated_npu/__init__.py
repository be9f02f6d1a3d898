"""A simulation of an Ascend NPU. Importing it registers a device `npu` that computes on the CPU.

It has torch_npu's op schemas and documented habits, but not its arithmetic: see docs/devices.md.
A process has room for one such device, and cannot unload it. Import it before the process's
first backward pass, which is when autograd counts the devices.
"""

import contextlib

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated_npu import settings


class Backend:
    """What `torch.npu` offers."""

    matmul, conv, utils = settings.MATMUL, settings.CONV, settings

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    def get_device_name(self, device=None):
        return "simulated NPU"

    def synchronize(self, device=None):
        aten.finish_copies()

    def is_current_stream_capturing(self):
        return False

    def manual_seed_all(self, seed):
        settings.GENERATOR.manual_seed(seed ^ settings.SEED_OFFSET)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return settings.GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        settings.GENERATOR.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("npu", backend_module=Backend())

# These register kernels, which needs the device to exist.
from simulated_npu import aten, attention, autocast, fused, inference  # noqa: E402, F401
