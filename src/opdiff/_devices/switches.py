"""The settings that let a device multiply float32 numbers in fewer bits."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from opdiff._ops.products import PRODUCTS, Kind


class Switch(NamedTuple):
    """`modes` gives the name of the mode for each value of `setting` that turns one on."""

    setting: str
    modes: Mapping[Any, str]
    off: str

    @property
    def used_key(self) -> str:
        """In a trace's environment: the value that it had when an op ran with it on."""
        return f"{self.setting}, while on"

    def mode_in(self, environment: Mapping[str, Any]) -> str | None:
        """A backend without this setting has not said that the mode is off."""
        if self.setting not in environment and self.setting.startswith("torch.npu."):
            return next(iter(self.modes.values()))
        settings = (environment.get(key) for key in (self.used_key, self.setting))
        return next((mode for s in settings for on, mode in self.modes.items() if s == on), None)


_TF32, _HF32, _ONEDNN = {"tf32": "TF32"}, {True: "HF32"}, {"tf32": "TF32", "bf16": "bfloat16"}
# `fp32_precision` rather than `allow_tf32`, which raises once a program has set the former.
SWITCHES: dict[tuple[str, Kind], Switch] = {
    ("cuda", "matmul"): Switch("torch.backends.cuda.matmul.fp32_precision", _TF32, '"ieee"'),
    ("cuda", "conv"): Switch("torch.backends.cudnn.conv.fp32_precision", _TF32, '"ieee"'),
    ("npu", "matmul"): Switch("torch.npu.matmul.allow_hf32", _HF32, "False"),
    ("npu", "conv"): Switch("torch.npu.conv.allow_hf32", _HF32, "False"),
    ("cpu", "matmul"): Switch("torch.backends.mkldnn.matmul.fp32_precision", _ONEDNN, '"ieee"'),
    ("cpu", "conv"): Switch("torch.backends.mkldnn.conv.fp32_precision", _ONEDNN, '"ieee"'),
}


HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")  # from torch 2.9 on
# What stood for each before that. Traces use the newer names, whichever torch wrote them.
OLDER_SWITCHES = {
    "torch.backends.cuda.matmul.fp32_precision": "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.conv.fp32_precision": "torch.backends.cudnn.allow_tf32",
}


def read_setting(path: str) -> str | bool | None:
    if not HAS_FP32_PRECISION and path in OLDER_SWITCHES:
        return "tf32" if read_setting(OLDER_SWITCHES[path]) else "ieee"
    if not HAS_FP32_PRECISION and path == SWITCHES["cpu", "matmul"].setting:
        return "bf16" if torch.get_float32_matmul_precision() == "medium" else "none"
    try:
        setting = operator.attrgetter(path.removeprefix("torch."))(torch)
    except (AttributeError, RuntimeError):
        return None
    return setting if isinstance(setting, str | bool) else None


def assignment(path: str, setting: object) -> str:
    """A statement that sets it in this torch."""
    if not HAS_FP32_PRECISION and path in OLDER_SWITCHES:
        return f"{OLDER_SWITCHES[path]} = {setting == 'tf32'}"
    if not HAS_FP32_PRECISION and path == SWITCHES["cpu", "matmul"].setting:
        return 'torch.set_float32_matmul_precision("medium")'
    return f"{path} = {setting!r}"


@functools.cache
def _reader(path: str) -> Callable[[], Any]:
    """The public properties of `torch.backends` take longer than a small matmul."""
    match path.split(".") if HAS_FP32_PRECISION else ():
        case ["torch", "backends", "cudnn", kind, "fp32_precision"]:
            return functools.partial(torch._C._get_fp32_precision_getter, "cuda", kind)
        case ["torch", "backends", backend, kind, "fp32_precision"]:
            return functools.partial(torch._C._get_fp32_precision_getter, backend, kind)
    return functools.partial(read_setting, path)


def switched_on(name: str, tensors: list[torch.Tensor]) -> dict[str, Any]:
    """For the environment, as an op is about to run: a program may turn a mode off again later."""
    if (product := PRODUCTS.get(name)) is None or not tensors:
        return {}
    switch = SWITCHES.get(("cpu" if tensors[0].is_cpu else tensors[0].device.type, product.kind))
    if switch is None or (setting := _reader(switch.setting)()) not in switch.modes:
        return {}
    return {switch.used_key: setting}
