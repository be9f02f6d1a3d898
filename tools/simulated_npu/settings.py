"""The simulated device's switches, with torch_npu's names and defaults."""

import os
from types import SimpleNamespace

import torch

MATMUL = SimpleNamespace(allow_hf32=False)
CONV = SimpleNamespace(allow_hf32=True)
IS_COMPATIBLE = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
SEED_OFFSET = 0xA5CE  # one seed gives other numbers here than on the CPU
GENERATOR = torch.Generator().manual_seed(SEED_OFFSET)


def is_support_inf_nan():
    return os.environ.get("INF_NAN_MODE_ENABLE") != "0"


def is_aclnn_only():
    """As Ascend 950 is. Older chips fall back on kernels that cast a view's whole storage."""
    return os.environ.get("SIMULATED_ASCEND") == "950"
