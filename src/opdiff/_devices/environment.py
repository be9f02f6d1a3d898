"""The versions and settings that change a run's numbers."""

import operator
import os
import platform
from typing import Any

import torch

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
)
# `fp32_precision` rather than `allow_tf32`, which raises once a program has set the former.
_SETTINGS = (
    "version.cuda",
    "version.hip",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.mkldnn.matmul.fp32_precision",
    "npu.matmul.allow_hf32",
    "npu.conv.allow_hf32",
)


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
    for path in _SETTINGS:
        try:
            setting = operator.attrgetter(path)(torch)
        except (AttributeError, RuntimeError):
            continue
        if isinstance(setting, str | bool):
            described[f"torch.{path}"] = setting
    return described | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
