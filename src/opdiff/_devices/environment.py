"""The versions and settings that change a run's numbers."""

import contextlib
import os
import platform
import sys
from typing import Any

import torch

from opdiff._devices.switches import SWITCHES, read_setting
from opdiff._version import __version__

# A fixed list: traces get shared, and the rest of the environment may hold secrets.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "HCCL_DETERMINISTIC",
    "INF_NAN_MODE_ENABLE",
    "MKL_CBWR",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_NPU_USE_COMPATIBLE_IMPL",
    "TORCH_TRANSFER_TO_NPU",
)
_SETTINGS = (
    "torch.version.cuda",
    "torch.version.hip",
    "torch.version.cann",
    "torch.backends.cudnn.benchmark",
    "torch.backends.cudnn.deterministic",
    "torch.backends.mkldnn.enabled",
    *(switch.setting for switch in SWITCHES.values()),
)


def saturation_key(device_type: str) -> str:
    return f"{device_type} saturates"


def describe_environment() -> dict[str, Any]:
    described = {
        "opdiff": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    settings = {path: read_setting(path) for path in _SETTINGS}
    described |= {path: setting for path, setting in settings.items() if setting is not None}
    described |= _describe_npu()
    return described | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _describe_npu() -> dict[str, Any]:
    """From what the program has loaded. A device named npu need not be torch_npu's."""
    described: dict[str, Any] = {}
    if version := getattr(sys.modules.get("torch_npu"), "__version__", None):
        described["torch_npu"] = str(version)
    if "torch_npu.contrib.transfer_to_npu" in sys.modules:
        described["transfer_to_npu"] = True
    npu: Any = getattr(torch, "npu", None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if npu.is_initialized():  # asking would otherwise start the device
            described[saturation_key("npu")] = not npu.utils.is_support_inf_nan()
    return described
